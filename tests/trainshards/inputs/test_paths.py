"""A field flag takes a path."""

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.records import rejects, texts
from tests.support.tokenizers import GPT2
from trainshards.errors import JobError

RECORDS = [
    {"Input": [{"Content": "a"}, {"Content": "b"}], "x.y": "c", "x": {"y": "d", "repo": n // 2}}
    | {"ids": [n]}
    for n in range(20)
]


@pytest.fixture(params=["a.jsonl", "a.parquet", "a.arrow"])
def path(tmp_path, request):
    path = tmp_path / request.param
    if path.suffix == ".jsonl":
        return write_jsonl(path, RECORDS)
    write = pq.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather
    write(pa.Table.from_pylist(RECORDS), path)
    return path


def test_a_text_at_a_path(path):
    for field, text in {"input.0.content": "a", "INPUT.-1.Content": "b", "x.y": "c"}.items():
        assert texts(path, text_field=field) == [text] * 20


@pytest.mark.parametrize(
    ("field", "detail"),
    [
        ("input.2.content", "the list 'input' is too short"),
        ("input.content", "'input' is a list, so a number must follow it"),
        ("input.0.text", "the fields of 'input.0' are: Content"),
        ("x.repo.name", "'x.repo' is neither an object nor a list"),
        ("other.0", "set `text_field` to one of: x.y"),
    ],
)
def test_a_path_that_leads_nowhere(path, field, detail):
    assert rejects(path, text_field=field)[1] == f"the record has no field {field!r}; {detail}"


def test_the_sides_of_a_pair(path, tmp_path):
    fields = {"context_field": "input.0.content", "completion_field": "input.1.content"}
    out = run("finetune", input=path, tokenizer=GPT2, output=tmp_path / "out", **fields).output
    assert rows_of(out) == [{"context": [64], "completion": [275]}] * 20


def test_convert_splits_by_a_path(path, tmp_path):
    flags = {"columns": "ids", "format": "jsonl", "validation_fraction": 0.5, "split_by": "x.repo"}
    out = run("convert", input=path, output=tmp_path / "out", **flags).output
    held = [row["ids"][0] for row in rows_of(out, split="validation")]
    assert 0 < len(held) < 20
    assert {n ^ 1 for n in held} == set(held)


def test_ids_at_a_path_that_leads_nowhere(tmp_path):
    source = write_lmdb(tmp_path / "db", {0: {"x": {"ids": [1]}}})
    with pytest.raises(JobError, match="the fields of 'x' are: ids"):
        run("codegeex", input=source, ids_field="x.id", output=tmp_path / "out")
