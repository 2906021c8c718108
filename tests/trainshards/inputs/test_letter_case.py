"""A field matches in any letter case, unless two differ only in that."""

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.records import chunks, rejects, texts
from trainshards.inputs.records import json_lines

WRITERS = {
    "a.jsonl": lambda table, path: write_jsonl(path, table.to_pylist()),
    "a.csv": pa.csv.write_csv,
    "a.parquet": pq.write_table,
    "a.arrow": pa.feather.write_feather,
}


def written(path, columns):
    WRITERS[path.name](pa.table(columns), path)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_rows(tmp_path, name):
    columns = {"text": ["a", "b"], "id": ["x", "y"], "größe": [1, 2], "site": ["p", "q"]}
    results = []
    for spell in (str.lower, str.title, str.upper):
        path = written(tmp_path / name, {spell(key): cells for key, cells in columns.items()})
        (plain,), (chunk,) = chunks(path), chunks(path, keep=["größe"], split_field="site")
        assert plain.table.to_pydict() == {"text": ["a", "b"]}
        assert plain.places.record_ids.tolist() == ["x", "y"]
        assert chunk.table.to_pydict() == {"text": ["a", "b"], "größe": [1, 2]}
        results.append(chunk.places.split_hashes.tolist())
    assert results[0] == results[1] == results[2]
    assert len(set(results[0])) == 2


@pytest.mark.parametrize("name", WRITERS)
def test_of_two_that_differ_only_in_case_neither_stands_for_a_third(tmp_path, name):
    path = written(tmp_path / name, {"Text": ["a"], "TEXT": ["b"]})
    assert (texts(path, text_field="Text"), texts(path, text_field="TEXT")) == (["a"], ["b"])
    (reason,) = rejects(path).values()
    assert reason.endswith("to one of: Text, TEXT")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_each_step_of_a_dotted_name_matches(tmp_path, name):
    path = written(tmp_path / name, {"Text": ["a"], "Meta": [{"URL": "u"}]})
    assert chunks(path, keep=["meta.url"])[0].table["meta.url"].to_pylist() == ["u"]


def test_lines_may_differ_and_the_exact_name_wins(tmp_path):
    lines = [{"Text": "a"}, {"Text": "other", "text": "b"}, {"TEXT": "c"}]
    assert texts(write_jsonl(tmp_path / "a.jsonl", lines[:2])) == ["a", "b"]
    assert texts(write_jsonl(tmp_path / "a.jsonl", lines)) == ["a", "b", "c"]


def test_another_case_takes_the_fast_path(tmp_path, monkeypatch):
    monkeypatch.delattr(json_lines, "json_records")
    assert texts(written(tmp_path / "a.jsonl", {"Text": ["a", "b"]})) == ["a", "b"]


@pytest.mark.parametrize("name", WRITERS)
def test_convert_selects_columns(tmp_path, name):
    path = written(tmp_path / name, {"Text": ["a"], "N": [1], "other": [2]})
    run("convert", input=path, columns="text,n", format="jsonl", output=tmp_path / "out")
    assert rows_of(tmp_path / "out") == [{"text": "a", "n": 1}]


def test_convert_splits_by_a_column(tmp_path):
    path = written(tmp_path / "a.parquet", {"Site": [n % 20 for n in range(60)]})
    flags = {"input": path, "format": "jsonl", "validation_fraction": 0.5}
    one, other = (
        rows_of(run("convert", split_by=name, output=tmp_path / name, **flags).output)
        for name in ("Site", "SITE")
    )
    assert one == other
