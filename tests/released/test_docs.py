"""What follows the released manual works on today's code."""

import json
import re

import pytest

from beam_jobs.__main__ import JOBS
from docs.generate_flags import parser_of
from tests.docs.pages import ROOT, blocks_of
from tests.docs.programs import run_blocks
from tests.released.breaks import BREAKS, unexplained, upgraded
from tests.released.release import changed_pages, run_script

# The Chinese README has the programs of the English one.
PAGES = [page for page in changed_pages() if page != "README.zh.md"]
# MindSpore crashes if it is imported after Beam or TensorFlow.
MODULES = {
    "core": "beam_jobs beam_jobs.options transforms trainshards trainshards.errors",
    "pytorch": "trainshards.loaders.pytorch trainshards.loaders.lightning",
    "mindspore": "trainshards.loaders.mindspore",
    "tensorflow": "trainshards.loaders.tensorflow",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_released_programs_run(release, tmp_path, request, page):
    blocks = [
        block._replace(code=upgraded(block.code), printed="") for block in blocks_of(release / page)
    ]
    if {block.code for block in blocks} <= {block.code for block in blocks_of(ROOT / page)}:
        pytest.skip("today's page has all its programs, and tests/docs runs them")
    run_blocks(release / page, blocks, tmp_path, request)


def documented_flags(page):
    """Yields each command with a flag of its table, and the values that the table offers."""
    for section in page.read_text().split("\n## ")[1:]:
        title = section.partition("\n")[0]
        for flags, values in re.findall(r"(?m)^\| (`--.*?) \| (.*?) \|", section):
            for command in JOBS if title == "Shared flags" else [title]:
                for flag in re.findall(r"`(.*?)`", flags):
                    yield command, flag, re.findall(r"`([a-z0-9_]+)`", values)


def test_the_commands_take_the_released_flags(release):
    documented, lost = list(documented_flags(release / "docs/flags.md")), []
    assert ("verify", "--vocab_size", []) in documented
    parsers = {command: parser_of(command) for command in {one[0] for one in documented}}
    for command, flag, values in documented:
        action = parsers[command]._option_string_actions.get(flag)
        if action is None:
            lost.append(f"{command} {flag}")
        elif action.choices:
            offered = list(map(str, action.choices))
            lost += [f"{command} {flag} {value}" for value in values if value not in offered]
    assert unexplained(lost) == []


@pytest.mark.slow
@pytest.mark.parametrize("group", MODULES)
def test_the_released_names_take_the_released_arguments(release, group):
    printed = run_script(ROOT, "names.py", release, *MODULES[group].split())
    assert unexplained(json.loads(printed.splitlines()[-1])) == []


@pytest.mark.parametrize("one", BREAKS, ids=lambda one: one.old)
def test_a_break_has_its_upgrade_step_in_the_changelog(one):
    assert one.changelog in " ".join((ROOT / "CHANGELOG.md").read_text().split())
