"""The programs of today's manual run, and print what it says."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, blocks_of, name_of, shows
from tests.docs.programs import run_blocks

# Its programs are the English page's, which a test checks.
WITH_PROGRAMS = [page for page in PAGES if blocks_of(page) and page.name != "README.zh.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PROGRAMS, ids=name_of)
def test_the_programs_run(tmp_path, request, page):
    run_blocks(page, blocks_of(page), tmp_path, request)


def test_the_chinese_readme_has_the_same_programs_and_pictures():
    english, chinese = ROOT / "README.md", ROOT / "README.zh.md"
    assert blocks_of(chinese) == blocks_of(english)
    for pattern in (r"\(docs/(?:guides|pictures)/.*?\)", r"(?m)^## |^- "):
        assert re.findall(pattern, chinese.read_text()) == re.findall(pattern, english.read_text())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_by_its_spelling(page):
    text = page.read_text()
    assert set(re.findall(r"(?m)^ *```(.+)", text)) <= {"sh", "python", "text", "json", "yaml"}
    assert len(re.findall(r"(?m)^It prints", text)) == sum(bool(b.printed) for b in blocks_of(page))


def test_quoted_output_must_have_been_printed():
    assert shows("a 1 b\nc\nd", "a ... b\n...\nd")
    assert not shows("a 1 b\nd", "d\na ... b")
    assert not shows("120 rows", "20 rows")
    assert not shows("3 failed", "3 passed...")
