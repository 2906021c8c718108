"""LLaMA-Factory and axolotl, without the trainers themselves, which tests/trainers runs."""

import numpy as np
import pytest

from tests.beam_jobs.chat.test_input import PAIRS
from tests.beam_jobs.chat.test_trainers import CHATS, checked, faults
from tests.support.chats import chat
from tests.support.corpora import write_ids
from tests.support.jobs import run, written
from tests.support.outputs import manifest_of, rows_of
from trainshards.errors import JobError
from transforms import MapRows, ReadShards

FEW = CHATS[:8]
IDS = [[1, 2, 3, 4, 5, 6, 7], [8]]


def corpus(folder, documents=IDS, **flags):
    source = write_ids(folder / "in.jsonl", documents)
    run("lm_corpus", input=source, output=folder / "text", eod_id=9, seq_length=6, **flags)
    return folder / "text"


def test_packed_text_for_llamafactory(tmp_path):
    output = corpus(tmp_path, trainer="llamafactory")
    assert not faults(output, "llamafactory")
    assert sorted(rows_of(output), key=lambda row: row["input_ids"])[1] == {
        "input_ids": [7, 9, 8, 9, 9, 9, 9, 9],
        "labels": [-100, 9, -100, 9, -100, -100, -100, -100],
        "attention_mask": [1, 1, 2, 2, 0, 0, 0, 0],
        "position_ids": [0, 1, 0, 1, 0, 0, 0, 0],
    }


@pytest.mark.parametrize("flags", [{}, {"with_labels": True}])
def test_text_for_axolotl_has_a_row_for_each_piece(tmp_path, flags):
    rows = rows_of(corpus(tmp_path, trainer="axolotl", **flags))
    assert sorted(row["labels"] for row in rows) == [[-100, 2, 3, 4, 5, 6], [-100, 9], [-100, 9]]


def test_a_piece_of_one_token_is_left_out_and_counted(tmp_path):
    output = corpus(tmp_path, [[1, 2, 3, 4, 5, 6]], trainer="axolotl")
    assert [row["input_ids"] for row in rows_of(output)] == [[1, 2, 3, 4, 5, 6]]
    assert manifest_of(output)["counts"]["rows_untrained"] == 1


@pytest.mark.parametrize("trainer", ["llamafactory", "axolotl"])
def test_rows_with_seq_lengths_are_a_fault(tmp_path, trainer):
    output = chat(tmp_path, FEW, fit="pack", max_length=256, format="arrow,parquet")
    assert "would see each other" in faults(output, trainer)
    assert f"convert --for {trainer}" in faults(output, trainer)


def test_mindspeeds_rows_lack_the_positions_and_are_packed(tmp_path):
    flags = {"fit": "pack", "max_length": 256, "format": "megatron,arrow,parquet"}
    output = chat(tmp_path, FEW, trainer="mindspeed", **flags)
    assert "without 'position_ids'" in faults(output, "llamafactory")
    assert "padding or a second sequence" in faults(output, "axolotl")


@pytest.mark.parametrize(
    ("trainer", "fit", "change", "words"),
    [
        ("llamafactory", "pack", lambda row: {"position_ids": np.arange(256)}, "count from 0"),
        ("llamafactory", "none", lambda row: {"source": "a"}, "also source"),
        ("axolotl", "none", lambda row: {"labels": row["input_ids"]}, "first token is trained"),
    ],
)
def test_verify_finds_a_spoiled_row(tmp_path, trainer, fit, change, words):
    source = chat(tmp_path, FEW, trainer=trainer, fit=fit, max_length=256)
    spoil = MapRows(lambda row: row | change(row), version=1)
    output = written(
        lambda p: p | ReadShards(source) | spoil, tmp_path / "bad", ["arrow", "parquet"]
    )
    assert words in faults(output, trainer)


def test_pairs(tmp_path):
    assert (
        'stage: "dpo"'
        in checked(chat(tmp_path, PAIRS, trainer="llamafactory"), "llamafactory").text
    )
    output = chat(tmp_path, PAIRS, format="arrow,parquet")
    assert "lacks chosen_attention_mask" in faults(output, "llamafactory")
    assert "only as text" in faults(output, "axolotl")
    with pytest.raises(JobError, match="axolotl reads no preference pairs"):
        chat(tmp_path, PAIRS, trainer="axolotl")


def test_a_kept_field_is_refused(tmp_path):
    records = [{"messages": one, "topic": "sea"} for one in FEW]
    with pytest.raises(JobError, match="would fail on 'topic'"):
        chat(tmp_path, records, trainer="llamafactory", keep="topic")


def test_a_mixture_does_not_count_their_padding_as_tokens(tmp_path):
    output = corpus(tmp_path, trainer="llamafactory")
    run("mix", input=output, weights=1, rows=2, format="arrow", output=tmp_path / "mixed")
    (counts,) = manifest_of(tmp_path / "mixed")["counts_by_source"].values()
    assert counts["tokens"] == sum(len(ids) + 1 for ids in IDS)


def test_the_remedy_for_their_text_works(tmp_path):
    output = corpus(tmp_path, IDS[1:], trainer="axolotl", format="parquet,megatron")
    assert "convert --columns input_ids --for mindspeed" in faults(output, "mindspeed")
    run("convert", input=output, columns="input_ids", trainer="mindspeed", output=tmp_path / "out")
    assert not faults(tmp_path / "out", "mindspeed")
