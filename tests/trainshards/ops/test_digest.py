"""A step's digest changes with whatever can change its rows, and with nothing else."""

import os
import subprocess
import sys
import threading

import pytest

from trainshards.ops.user.digest import NoDigestError, digest_of

HELPERS = """
import re
WORDS = {"one", "two", "three", "four"}
def strip(text): return re.sub("old", "", text)
"""
PROGRAM = """
import dataclasses, enum, functools, logging, re
import numpy as np
import helpers
from helpers import WORDS
from trainshards.ops.user.digest import digest_of

LOG, LIMIT, PATTERN, TABLE = logging.getLogger("mine"), 10, re.compile("a+"), np.array([1, 2])
UNUSED = 1

class Mode(enum.Enum):
    FAST = "fast"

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
        import late
        LOG.debug("seen")  # a comment
        words = [w for w in row if w in {"x", "y", "z"} or w in WORDS]
        values = LIMIT, PATTERN, TABLE, rule, captured, Mode.FAST
        return helpers.strip(row), values, cached, late, words
    return functools.partial(step, default=40)

rule = Rule(least=4)
print(digest_of(make([50.5])))
"""
CHANGES = [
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
    folder.mkdir()
    files = {"main": PROGRAM, "helpers": HELPERS, "late": "LATE = 1"}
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
    assert digest_of(one) != digest_of(other)


def test_what_cannot_be_told_is_not_guessed():
    lock = threading.Lock()
    for function in (lambda: lock, lambda name: globals()[name]):
        with pytest.raises(NoDigestError):
            digest_of(function)
