"""The pages that restate the code are in step with it, and no link is broken."""

import re
import shlex

import pytest

import beam_jobs
import trainshards
import transforms
from beam_jobs.__main__ import COMMANDS, JOBS
from beam_jobs.cli.beam_flags import beam_parser
from docs import generate_api, generate_flags, generate_pictures, generate_trainers
from tests.docs.pages import PAGES, ROOT, name_of
from tests.support.chats import chat_tokenizer, said
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import manifest_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.formats import FORMATS
from trainshards.sink.options import format_option
from trainshards.trainers import check_for_trainer

TRAINERS = re.findall(
    r"`beam-jobs (\w+) (--for .*?)` \| `(\w+)`", (ROOT / "docs/trainers.md").read_text()
)


def test_the_page_of_flags_is_current():
    assert generate_flags.PAGE.read_text() == generate_flags.page(), "run docs/generate_flags.py"


def test_the_chart_is_current():
    chart = (ROOT / "docs/pictures/speed.svg").read_text()
    assert chart == generate_pictures.speed_chart(), "run docs/generate_pictures.py"


def test_every_command_format_and_transform_is_in_the_manual():
    readme, formats, pipelines = (
        (ROOT / name).read_text() for name in ("README.md", "docs/formats.md", "docs/pipelines.md")
    )
    assert [job for job in JOBS if f"| [{job}](docs/" not in readme] == []
    assert [name for name in FORMATS if f"`{name}`" not in formats] == []
    assert [name for name in transforms.__all__ if f"`{name}" not in pipelines] == []
    offered = format_option().metadata["option"].help.partition(": ")[2].split(", ")
    assert sorted(offered) == sorted(FORMATS)


def test_the_api_reference_is_current_and_has_every_public_name():
    page = generate_api.PAGE.read_text()
    assert page == generate_api.page(), "run docs/generate_api.py"
    modules = beam_jobs, transforms, trainshards
    public = {f"{one.__name__}.{name}" for one in modules for name in one.__all__}
    assert public - set(re.findall(r"^### `(.+)`", page, re.MULTILINE)) == set()


def test_the_modules_that_the_developers_pages_name_exist():
    modules = [path.as_posix() for path in ROOT.glob("[a-z]*/**/*.py")] + [f"{ROOT}/setup.py"]
    for page in ("docs/architecture.md", "CONTRIBUTING.md"):
        named = re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text())
        assert [name for name in named if not any(m.endswith(f"/{name}") for m in modules)] == []


def test_every_flag_with_an_underscore_that_a_page_names_exists():
    parsers = [*map(generate_flags.parser_of, COMMANDS), beam_parser()]
    known = {flag for parser in parsers for flag in parser._option_string_actions}
    known |= {"--dask_client_address", "--dask_npartitions", "--nodo_lower_case"}
    named = {flag for page in PAGES for flag in re.findall(r"--[a-z0-9]+_\w+", page.read_text())}
    assert named - known == set()


def test_the_table_of_trainers_is_current():
    assert generate_trainers.table() in generate_trainers.PAGE.read_text(), (
        "run docs/generate_trainers.py"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("job", "flags", "format"), TRAINERS)
def test_a_trainers_command_writes_what_it_reads(tmp_path, job, flags, format):
    def record(n):
        return {
            "lm_corpus": {"text": f"Page {n}."},
            "chat": {"messages": said("Why?", "Because."), "label": True},
            "finetune": {"context": "a", "completion": "b"},
        }[job]

    source, output = write_jsonl(tmp_path / "in.jsonl", map(record, range(100))), tmp_path / "out"
    words = [shlex.split(flag) for flag in flags.split("--")[1:]]
    given = {name: values or True for name, *values in words}
    run(job, input=source, output=output, tokenizer=chat_tokenizer(), **given)
    assert manifest_of(output)["formats"] == [format]
    assert check_for_trainer(*given["for"], Output(output, read_manifest(output))).faults == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    """As a forge shows the pages. `make docs` checks the links of the site."""
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ], f"{path}#{anchor}"
