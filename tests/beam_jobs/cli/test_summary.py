"""What a job prints when it ends."""

import os

import pytest

from beam_jobs.cli.summary import source_summaries, summary_lines
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run
from tests.support.tokenizers import GPT2
from trainshards.core.chunk import UNUSED_FIELD


def test_all_unused_fields_share_one_row(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"n": 1}])
    result = run("convert", input=source, output=tmp_path / "out", format="parquet")
    result.manifest["counts"] |= {UNUSED_FIELD + "id": 200, UNUSED_FIELD + "turns[].a\nb": 4000}
    lines = summary_lines(result.manifest, result.output)
    assert lines[1] == "  Unused   id (200), turns[].a\\nb (4,000)"


def test_a_source_has_its_records_and_trained_tokens_if_they_were_counted():
    plain = {"rows": 1, "tokens": 10, "rows_in_source": 2}
    assert source_summaries({"a": plain}) == {
        "a": "1 row (100.0%), 10 tokens (100.0%), read 0.50 times"
    }
    chats = {
        "a": plain | {"records": 3, "tokens_trained": 2},
        "b": plain | {"records": 1, "tokens_trained": 8},
    }
    assert source_summaries(chats)["a"] == (
        "3 records (75.0%), 1 row (50.0%), 10 tokens (50.0%), 2 trained tokens (20.0%), "
        "read 0.50 times"
    )


@pytest.mark.slow
def test_warnings_come_last_and_have_colour_only_in_a_terminal(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "<|im_start|>user"}])
    flags = {"input": source, "output": tmp_path / "out", "tokenizer": GPT2, "trainer": "trl"}
    printed = command("lm_corpus", **flags).stdout
    summary, settings, warnings = printed.split("\n\n")
    assert "Warning" not in summary and "\x1b" not in printed
    compile(settings.removeprefix("Settings for trl:\n"), "pasted", "exec")
    assert warnings.startswith("Warning: Chat markers or special tokens, such as <|im_start|>,")
    terminal = {"env": os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}}
    coloured = command("lm_corpus", options=terminal, **flags).stdout
    assert f"{settings}\n\n\x1b[1;31mWarning: " in coloured
