"""Packing and padding go by the columns' roles."""

import itertools

import numpy as np
import pytest

import trainshards
from tests.support.inputs import token_rows, write_jsonl
from tests.support.jobs import run, written
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from trainshards import JobError
from trainshards.audit.description import describe
from transforms import DeclareColumn, FitToSeqLen, MapRows, PadToSeqLen, ReadShards, SplitValidation

EOD = 0


def annotated(ids):
    """Each aligned value can be told from its id."""
    return {
        "input_ids": ids,
        "labels": [id if id % 2 else -100 for id in ids],
        "attention_mask": [1] * len(ids),
        "position_ids": list(range(len(ids))),
        "weights": [id / 4 for id in ids],
    }


@pytest.fixture
def read(tmp_path):
    def read(records):
        return ReadShards(write_jsonl(tmp_path / "in.jsonl", records))

    return read


@pytest.mark.parametrize("method", ["pad", "window", "concat", "pack"])
@pytest.mark.parametrize("seed", range(3))
def test_aligned_columns_stay_aligned(tmp_path, read, method, seed):
    documents = [(1 + row).tolist() for row in token_rows(60, seed, longest=30)]
    fit = FitToSeqLen(16, eod_id=EOD, method=method, stride=5, with_seq_lengths=True)
    weights = DeclareColumn("weights", aligned_with="input_ids", pad=-1)
    source = read([{"input_ids": ids} for ids in documents])
    annotate = MapRows(lambda row: annotated(row["input_ids"]))
    rows = rows_of(written(lambda p: p | source | annotate | weights | fit, tmp_path / "out"))
    for row in rows:
        ids, real = row["input_ids"], sum(row["seq_lengths"])
        assert row["labels"] == [id if id % 2 else -100 for id in ids]
        assert row["weights"] == [id / 4 if id else -1 for id in ids]
        assert row["attention_mask"] == [1] * real + [0] * (16 - real)
        for start, stop in itertools.pairwise(np.cumsum([0, *row["seq_lengths"]])):
            assert EOD not in ids[start : stop - 1]
            assert set(np.diff(row["position_ids"][start:stop])) <= {1}
    if method in ("concat", "pack"):
        assert sum(sum(row["seq_lengths"]) for row in rows) == sum(map(len, documents)) + 60


def test_the_manifest_records_roles_and_a_conversion_keeps_them(tmp_path, read):
    source = read([{"ids": [5, 6], "train": [0, 1], "name": "x"}])

    def chunks(p):
        return (
            p
            | source
            | DeclareColumn("ids", role="tokens")
            | DeclareColumn("train", role="mask", aligned_with="ids")
            | PadToSeqLen(4, pad_id=9, column="ids")
        )

    out = written(chunks, tmp_path / "out")
    copy = run("convert", input=out, output=tmp_path / "copy", format="mindrecord").output
    for folder in (out, copy):
        assert [
            (c["role"], c["aligned_with"], c["pad"]) for c in manifest_of(folder)["schema"]
        ] == [
            ("tokens", None, 9),
            ("mask", "ids", 0),
            ("plain", None, None),
        ]
        assert trainshards.open(folder)[0]["train"].tolist() == [0, 1, 0, 0]
        (sample,) = describe(str(folder), samples=1, rows=1, tokenizer=None)["splits"]["train"][
            "samples"
        ]
        assert [span["role"] for span in sample["texts"]["ids"]] == ["masked", "plain", "padding"]


def test_labels_that_are_a_text_of_their_own_are_not_padded(tmp_path, read):
    records = [{"input_ids": [1, 2], "labels": [7]}] * 3
    out = written(lambda p: p | read(records) | PadToSeqLen(3, pad_id=0), tmp_path / "a")
    assert rows_of(out)[0] == {"input_ids": [1, 2, 0], "labels": [7]}
    out = written(
        lambda p: p | read(records) | FitToSeqLen(3, eod_id=0, method="pack"), tmp_path / "b"
    )
    assert "Column 'labels' is left out" in manifest_of(out)["notices"][0]


@pytest.mark.parametrize("step", [PadToSeqLen(3, pad_id=0), FitToSeqLen(3, eod_id=0, method="pad")])
def test_a_misaligned_record_is_rejected(tmp_path, read, step):
    source = read([{"input_ids": [1, 2], "labels": [2] * n} for n in (2, 1, 2)])
    out = written(lambda p: p | source | step, tmp_path / "out", max_reject_fraction=1)
    assert rows_of(out) == [{"input_ids": [1, 2, 0], "labels": [2, 2, -100]}] * 2
    assert reasons_by_position(out) == {2: "'labels' and 'input_ids' differ in length"}


def test_with_labels_keeps_what_is_masked_already(tmp_path, read):
    source = read([{"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "loss_mask": [1, 1, 0]}])
    fit = FitToSeqLen(4, eod_id=0, method="pad", with_labels=True)
    assert rows_of(written(lambda p: p | source | fit, tmp_path / "out")) == [
        {"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, 2, -100, -100]}
    ]


def test_a_column_that_is_not_padded_is_named(tmp_path, read):
    source = read([{"input_ids": [1, 2], "labels": [2]}])
    out = written(lambda p: p | source | PadToSeqLen(3, pad_id=0), tmp_path / "out")
    assert "Column 'labels' is not padded" in manifest_of(out)["notices"][0]


@pytest.mark.parametrize(
    ("step", "column", "labels"),
    [
        (MapRows(lambda r: {"tokens": r["input_ids"], "labels": r["labels"]}), "tokens", [1, -100]),
        (DeclareColumn("labels", pad=-1), "input_ids", [1, -1]),
        (DeclareColumn("labels", role="plain"), "input_ids", [1]),
    ],
)
def test_alignment_follows_what_a_step_changes(tmp_path, read, step, column, labels):
    source, pad = read([{"input_ids": [1], "labels": [1]}]), PadToSeqLen(2, pad_id=0, column=column)
    assert (
        rows_of(written(lambda p: p | source | step | pad, tmp_path / "out"))[0]["labels"] == labels
    )


def test_padding_that_came_with_the_rows_is_not_trained_on(tmp_path, read):
    source = read([{"input_ids": [7, 0], "attention_mask": [1, 0]}])
    fit = FitToSeqLen(3, eod_id=0, method="pad", with_labels=True)
    (row,) = rows_of(written(lambda p: p | source | fit, tmp_path / "out"))
    assert (row["attention_mask"], row["labels"]) == ([1, 0, 0], [7, -100, -100])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (PadToSeqLen(3, pad_id=0), "sequence lengths false"),
        (SplitValidation(0.5), "must come before"),
    ],
)
def test_what_would_spoil_packed_rows_is_refused(tmp_path, read, step, message):
    source = read([{"input_ids": [1]}] * 4)
    pack = FitToSeqLen(4, eod_id=0, method="pack", with_seq_lengths=True)
    with pytest.raises(JobError, match=message):
        written(lambda p: p | source | pack | step, tmp_path / "out")
