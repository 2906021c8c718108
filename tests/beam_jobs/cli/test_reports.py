"""The report says only what is true of the rows that it shows."""

import html
import os
import re

import pytest

from beam_jobs.cli.reports.html_page import as_html
from beam_jobs.cli.reports.tables import tables_of
from beam_jobs.cli.reports.terminal import as_text
from tests.support.every_job import flags_for
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run
from tests.support.tokenizers import GPT2
from trainshards.audit.description import describe
from trainshards.core.chunk import UNUSED_FIELD

PROMPT = '[{"role": "user", "content": "' + "Is 1 < 2? " * 200 + '"}]'


def described(path):
    return describe(str(path), samples=3, rows=100, tokenizer=None)


def test_a_column_of_lists_shows_the_lengths_that_occur(tmp_path):
    rows = [{"same": [1, 2, 3], "ragged": [0] * n, "number": n} for n in (2, 5)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    run("convert", input=source, output=tmp_path / "out", format="parquet")
    schema = tables_of(described(tmp_path / "out"))["Schema"]
    assert schema == {"same": "int64[3]", "ragged": "int64[2 to 5]", "number": "int64"}
    assert tables_of(described(source))["Schema"]["ragged"] == "int64[any]"


@pytest.mark.parametrize(
    ("job", "legend"),
    [
        ("codegeex", []),
        pytest.param("chat", ["not trained"], marks=pytest.mark.slow),
        pytest.param("squad", ["cannot be the answer", "the answer"], marks=pytest.mark.slow),
    ],
)
def test_the_legend_has_only_the_marks_that_occur(tmp_path, job, legend):
    run(job, **flags_for(job, tmp_path / "in"), output=tmp_path / "out")
    description = described(tmp_path / "out")
    meanings = "(not trained|cannot be the answer|the answer)"
    assert re.findall(f">{meanings}<", as_html(description)) == legend
    assert re.findall(f"[‹⟦]{meanings}[›⟧]", as_text(description).plain) == legend


@pytest.mark.slow
def test_a_terminal_dims_what_is_not_trained_and_gets_no_control_from_the_data(tmp_path):
    pair = {"prompt": "[red]\x1b[31mWhy?", "completion": "So."}
    flags = flags_for("chat", tmp_path / "in") | {"output": tmp_path / "out"}
    run("chat", **flags | {"input": write_jsonl(tmp_path / "pair.jsonl", [pair])})
    terminal = {"env": os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}}
    coloured = command("describe", tmp_path / "out", options=terminal).stdout
    dimmed = re.findall("\x1b\\[2m(.*?)\x1b\\[0m", coloured)
    assert "[red]\\x1b[31mWhy?" in dimmed[0]
    assert "So." not in "".join(dimmed)
    plain = command("describe", tmp_path / "out").stdout
    assert "\x1b" not in plain
    assert plain == re.sub("\x1b\\[[\\d;]+m", "", coloured)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    source = write_jsonl(folder / "in.jsonl", [{"prompt": PROMPT, "level": 3}])
    return described(run("convert", input=source, output=folder / "out", format="parquet").output)


def test_a_row_without_tokens_shows_its_strings_whole(prompts):
    assert f"  prompt  {PROMPT}\n  level   3" in as_text(prompts).plain
    assert f'<span class="string">{html.escape(PROMPT)}</span>' in as_html(prompts)


def test_problems_lead_the_page_and_end_the_terminals_view(prompts):
    counts = {"records_read": 8, "records_rejected": 2, "tokens_unknown": 1, "tokens_encoded": 4}
    description = prompts | {
        "counts": counts,
        "notices": ["Warning: <b>odd", "Routine <i>."],
        "reject_reasons": [{"records": 2, "reason": "no <u>", "first": "line 1"}],
    }
    page = as_html(description)
    order = ["&lt;b&gt;odd", "25% of the tokens are [UNK]", "2 x no &lt;u&gt;", "Row 0 of train"]
    order += ["Schema", "Routine &lt;i&gt;.", '<h2 id="Settings">']
    assert sorted(order, key=page.index) == order
    text = as_text(description).plain
    assert text.index("Note: Routine <i>.") < text.index("Row 0 of train")
    assert text.splitlines()[-5:-1] == [
        "Rejects: 2 of 8 records (25.0%)",
        "  2 x no <u> (first: line 1)",
        "",
        "Warning: <b>odd",
    ]
    assert text.splitlines()[-1].startswith("Warning: 25% of the tokens are [UNK]")


def test_unused_fields_have_their_own_table(prompts):
    counts = {"records_read": 2, UNUSED_FIELD + "turns[].sent_at": 4000, "texts_with <|a_b|>": 1}
    tables = tables_of(prompts | {"counts": counts})
    assert tables["Counts"] == {"records read": "2", "texts with <|a_b|>": "1"}
    assert tables["Unused fields"] == {"turns[].sent_at": "4,000 values"}


@pytest.mark.slow
def test_only_a_real_special_token_is_boxed_and_only_a_mask_marks_training(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a<|endoftext|>\nb"}])
    run("lm_corpus", input=source, output=tmp_path / "text", tokenizer=GPT2, append_eod=True)
    end, newline = "&lt;|endoftext|&gt;", '<span class="newline"></span>\n'
    page = as_html(described(tmp_path / "text"))
    assert f'<span class="plain">a{end}{newline}b<kbd>{end}</kbd></span>' in page
    assert 'class="trained"' not in page
    pairs = write_jsonl(tmp_path / "pairs", [{"context": "Say hi", "completion": "hi there"}])
    run("finetune", input=pairs, output=tmp_path / "pair", tokenizer=GPT2, max_seq_length=9)
    page = as_html(described(tmp_path / "pair"))
    assert '<span class="masked">Say hi</span><span class="trained"> hi there' in page
