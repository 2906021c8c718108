"""Today's flags and signatures accept all that the release's did. They may accept more."""

import json
import re

import pytest

from tests.released.inspector import PASSED_ON
from tests.released.snapshot import GROUPS, SURFACE, inspected
from tests.released.versions import TODAY, manifest_of
from tests.support.every_job import flags_for
from tests.support.inputs import write_jsonl

RELEASED = json.loads(SURFACE.read_text())
COMMANDS = list(dict.fromkeys(key.split()[0] for key in RELEASED["flags"]))
# For these, the manifest has the value that the job chose.
CHOSEN = {
    "codegeex": {"eod_id": 50256},
    "squad": {"model_type": "bert"},
    "dialog": {"eos_token_id": 102},
}


def flags_of(command):
    flags = RELEASED["flags"].items()
    return {key.split()[1]: flag for key, flag in flags if key.split()[0] == command}


def help_entries(text):
    """Maps each spelling to its entry: the spellings with their values, and all its text."""
    entries = re.findall(r"^  (-\S.*?)(?:  (.*))?$((?:\n {3,}.*)*)", text, re.MULTILINE)
    return {
        spelling: (entry[0], " ".join(entry))
        for entry in entries
        for spelling in re.findall(r"--[\w-]+", entry[0])
    }


def has_word(text, word):
    return re.search(rf"(?<![\w.]){re.escape(str(word))}(?!\.?\w)", text)


def flag_faults(name, flag, entries):
    if name not in entries:
        yield "is gone"
        return
    usage, text = entries[name]
    for alias in flag.get("aliases", ()):
        if entries.get(alias) != entries[name]:
            yield f"lost the alias {alias}"
    for choice in flag.get("choices", ()):
        if not has_word(text, choice):
            yield f"lost the choice {choice}"
    value = re.sub(r"--[\w-]+,?", "", usage).strip()
    if flag.get("switch") or flag.get("nargs") == "?":
        if value and not value.startswith("["):
            yield "needs a value"
    elif not value:
        yield "takes no value"
    if flag.get("nargs") == "+" and "..." not in value:
        yield "takes only one value"
    # The settings' defaults are checked by a run.
    is_shown = flag.get("default_in_help") and "setting" not in flag
    if is_shown and not has_word(text, flag["default"]):
        yield f"no longer shows the default {flag['default']}"


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_every_released_flag(tmp_path, command):
    entries = help_entries(TODAY.command(command, "--help", cwd=tmp_path).stdout)
    flags = flags_of(command).items()
    assert not [f"{n} {fault}" for n, flag in flags for fault in flag_faults(n, flag, entries)]


def needed_flags(job, folder):
    ids = {"lm_corpus": {"tokens": [1, 2]}, "finetune": {"context": [1], "completion": [2]}}
    if job in ids:  # which need no tokenizer
        return {"input": write_jsonl(folder / "ids.jsonl", [ids[job]])}
    flags = flags_for(job, folder)
    return {name: flags[name] for name in ("input", "tokenizer") if name in flags} | (
        {"format": "jsonl"} if job == "convert" else {}
    )


@pytest.mark.slow
@pytest.mark.parametrize("job", [name for name in COMMANDS if "--input" in flags_of(name)])
def test_a_default_run_has_the_released_defaults(tmp_path, job):
    given, flags = needed_flags(job, tmp_path / "input"), flags_of(job)
    TODAY.command(job, *(f"--{name}={value}" for name, value in given.items()), cwd=tmp_path)
    settings = manifest_of(tmp_path / flags["--output"]["default"])["settings"]
    defaults = {
        flag["setting"]: flag["default"]
        for flag in flags.values()
        if "setting" in flag and flag["setting"] not in given
    } | CHOSEN.get(job, {})
    assert {name: settings.get(name, "absent") for name in defaults} == defaults


def parted(parameters):
    """Those that can be given by position, those by keyword only, and the catch-alls."""
    star = next((n for n, word in enumerate(parameters) if word[0] == "*"), len(parameters))
    keywords = dict(word.partition("=")[::2] for word in parameters[star:] if word[0] != "*")
    catch_alls = {word.count("*") for word in parameters[star:] if re.match(r"\*+\w", word)}
    return parameters[:star], keywords, catch_alls


def accepts(new, old):
    """Whether every call that fits `old` means the same to `new`."""
    old_places, old_keywords, old_catch_alls = parted(old)
    places, keywords, catch_alls = parted(new)

    pairs = zip(old_places, places, strict=False)

    def keeps(name, default):
        if default == PASSED_ON:
            return keywords.get(name) or 2 in catch_alls
        return name in keywords and default in ("", keywords[name])

    return (
        len(places) >= len(old_places)
        and all(was in (now, now.split("=")[0]) for was, now in pairs)
        and all("=" in word for word in places[len(old_places) :])
        and all(keeps(name, default) for name, default in old_keywords.items())
        and all(default or name in old_keywords for name, default in keywords.items())
        and old_catch_alls <= catch_alls
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a b=1 * c=2", "a b=1 x=0 * y=0 c=2", True),
        ("a * b", "a=0 * b=0", True),
        ("* a=...", "* a=None", True),
        ("* a=...", "**options", True),
        ("* a=...", "* b=...", False),
        ("a b", "b a", False),
        ("a b=1", "a", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a * b=1", False),
        ("a", "a b", False),
        ("a", "a * b", False),
        ("* a=1", "* a=2", False),
        ("* a=1", "**options", False),
        ("a **options", "a", False),
    ],
)
def test_what_counts_as_a_compatible_signature(old, new, expected):
    assert accepts(new.split(), old.split()) == expected


def name_faults(old, new):
    if new is None:
        yield "is gone"
        return
    if "parameters" in old and not (
        "parameters" in new and accepts(new["parameters"], old["parameters"])
    ):
        yield f"took {old['parameters']}, and takes {new.get('parameters')}"
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            yield f"is no longer a {base}"


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_every_released_name_takes_the_released_arguments(tmp_path, group):
    old = RELEASED[group]
    new = inspected(TODAY, "describe", *old, cwd=tmp_path)
    assert not [f"{name} {fault}" for name in old for fault in name_faults(old[name], new[name])]
