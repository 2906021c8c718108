"""A step's digest changes with whatever can change its rows, and with nothing else."""

import importlib
import os
import subprocess
import sys
import threading

import pytest

from trainshards.ops.step import Step
from trainshards.ops.user.digest import NoDigestError, Reach

HELPERS = """
import re, time
from random import shuffle
STARTED = time.time()
WORDS = {"one", "two", "three", "four"}
def strip(text): return re.sub("old", "", text)
"""
PROGRAM = """
import dataclasses, enum, functools, importlib.util, logging, re
import numpy as np
import helpers
from helpers import WORDS
from trainshards.ops.user.digest import Reach

LOG, LIMIT, PATTERN, TABLE = logging.getLogger("mine"), 10, re.compile("a+"), np.array([1, 2])
UNUSED = 1

class Mode(enum.Enum):
    FAST = "fast"
    OTHER, THIRD = "other", "third"

class Meta(type):
    def factor(cls): return 60

class Prompt(metaclass=Meta):
    "Be brief."

spec = importlib.util.spec_from_file_location("loaded", __file__.replace("main.py", "by-path.py"))
spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
MODES = set(Mode)

@dataclasses.dataclass
class Rule:
    least: int = 3
    scale = 100
    def holds(self, n): return n > self.least * self.scale
    @property
    def label(self): return "rule"

@functools.lru_cache
def cached(n): return n + 20 if n else cached(1)

def make(captured):
    def step(row, default=30):
        import late, package.inner
        LOG.debug("seen")  # a comment
        words = [w for w in row if w in {"x", "y", "z"} or w in WORDS]
        values = LIMIT, PATTERN, TABLE, rule, captured, MODES, Prompt, loaded.get, package.TOP
        return helpers.strip(row), values, cached, late, words
    return functools.partial(step, default=40)

rule = Rule(least=4)
print(Reach(make([50.5])).digest())
"""
CHANGES = [
    *(("60", "61"), ("brief", "long"), ("70", "71"), ("80", "81")),
    *(('"mine"), 10', '"mine"), 11'), ('"a+"', '"a*"'), ("[1, 2]", "[1, 3]"), ('"fast"', '"slow"')),
    *(("least=4", "least=5"), ("scale = 100", "scale = 101"), ("n > self", "n < self")),
    *(('"rule"', '"law"'), ("n + 20", "n + 21"), ("default=30", "default=31"), ("=40", "=41")),
    *(
        ("50.5", "50.6"),
        ('"z"', '"w"'),
        ('"old"', '"new"'),
        ('"four"', '"five"'),
        ("LATE = 1", "LATE = 2"),
    ),
]


def digest_after(folder, old="", new="", seed=0):
    (folder / "package").mkdir(parents=True)
    files = {
        "main": PROGRAM,
        "helpers": HELPERS,
        "late": "LATE = 1",
        "by-path": "def get(): return 70",
        "package/__init__": "TOP = 80",
        "package/inner": "",
    }
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return subprocess.check_output([sys.executable, folder / "main.py"], env=environment)


@pytest.mark.slow
def test_each_change_of_code_or_value_gives_another_digest(tmp_path):
    changes = [("", ""), *CHANGES]
    digests = {digest_after(tmp_path / str(n), *change) for n, change in enumerate(changes)}
    assert len(digests) == len(changes)


@pytest.mark.slow
def test_comments_lines_folders_and_hash_seeds_do_not(tmp_path):
    changes = [("", ""), ("# a comment", "\n\n"), ("UNUSED = 1", "UNUSED = 2\n\n")]
    assert (
        len({digest_after(tmp_path / str(n), *change, seed=n) for n, change in enumerate(changes)})
        == 1
    )


@pytest.mark.parametrize(
    ("one", "other"), [(1, True), (1, 1.0), ("a", b"a"), ([1], (1,)), ([[1], 2], [1, [2]])]
)
def test_values_that_look_alike_differ(one, other):
    assert Reach(one).digest() != Reach(other).digest()


def test_an_integer_of_any_length_has_a_digest():
    assert Reach([2**20_000]).digest() != Reach([2**20_001]).digest()


def test_what_cannot_be_told_is_not_guessed():
    lock = threading.Lock()
    for function in (
        lambda: lock,
        lambda name: globals()[name],
        lambda: importlib.import_module("a"),
    ):
        with pytest.raises(NoDigestError):
            Reach(function).digest()


INNER = Step()


class Refusing:
    def __init__(self, step):
        self.step = step

    def __reduce__(self):
        raise TypeError("no pickle")


def with_an_empty_cell(step):
    def function():
        return unset, step

    if step is None:
        unset = 1
    return function


def with_a_failing_import():
    import no_such_module

    return no_such_module, INNER


@pytest.mark.parametrize(
    "function",
    [
        [threading.Lock(), INNER],
        lambda text: (eval(text), INNER),
        Refusing(INNER),
        with_an_empty_cell(INNER),
        with_a_failing_import,
    ],
)
def test_a_step_is_found_behind_what_has_no_digest(function):
    reach = Reach(function)
    assert reach.steps == [INNER]
    with pytest.raises(NoDigestError):
        reach.digest()
