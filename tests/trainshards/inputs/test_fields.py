"""A field that is missing is named soon, with advice that works."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of, rejects_of
from tests.support.tokenizers import GPT2
from trainshards.errors import JobError
from trainshards.inputs import plan, read_task


def written(path, records):
    if path.suffix == ".jsonl":
        return write_jsonl(path, records)
    table = pa.Table.from_pylist(records)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


def corpus(path, **flags):
    return run("lm_corpus", input=path, tokenizer=GPT2, output=path.parent / "out", **flags).output


@pytest.fixture(params=["a.jsonl", "a.parquet", "a.arrow"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_tokens_do_not_stand_in_for_a_misspelt_field(path):
    written(path, [{"content": "a", "n": 1, "tokens": [7, 8]}])
    with pytest.raises(
        JobError, match=r"no field 'contnet'; set --text_field to one of: content \("
    ):
        corpus(path, text_field="contnet")
    assert ids_of(corpus(path, text_field="content")) == [[64, 50256]]


def test_tokens_that_are_taken_are_said_to_be(path):
    out = corpus(written(path, [{"book": "b", "tokens": [7, 8]}]))
    assert ids_of(out) == [[7, 8]]
    assert "gave the ids in their field 'tokens'" in manifest_of(out)["notices"][0]


def test_rows_of_ids_are_sent_to_convert(path, tmp_path):
    written(path, [{"input_ids": [1, 2]}])
    with pytest.raises(JobError, match="beam-jobs convert") as raised:
        run("codegeex", input=path, output=tmp_path / "out")
    assert "--text_field" not in str(raised.value)
    run("convert", input=path, format="megatron", output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [[1, 2]]


@pytest.mark.parametrize(("field", "ids"), [("id", [5, 6, 7]), ("uuid", ["a", "b", "c"])])
def test_a_reject_carries_the_records_id(path, field, ids):
    # One is rejected as it is read, and one by a later step.
    records = [{field: id, "text": text} for id, text in zip(ids, [None, "a", ""], strict=True)]
    out = corpus(written(path, records), max_reject_fraction=0.9)
    assert [(one["position"], one["id"]) for one in rejects_of(out)] == [(1, ids[0]), (3, ids[2])]


@pytest.fixture
def small_trial(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 100)
    monkeypatch.setattr(read_task, "_FEWEST_RECORDS", 50)


@pytest.mark.usefixtures("small_trial")
def test_a_wrong_field_fails_before_anything_is_staged(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"content": "a"}] * 5000)
    (tmp_path / "0.txt").write_text("A note, which is usable.")
    with pytest.raises(JobError, match=r"sample of the input is usable(.|\n)*one of: content"):
        run("lm_corpus", input=tmp_path, tokenizer=GPT2, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/**/chunks/*"))


@pytest.mark.usefixtures("small_trial")
def test_a_bad_stretch_alone_stops_nothing(tmp_path):
    good = [{"text": "a"}] * 1500
    path = write_jsonl(tmp_path / "a.jsonl", good + [{"content": "a"}] * 2000 + good)
    assert len(ids_of(corpus(path, max_reject_fraction=0.5))) == 3000
