"""MapRows, FilterRows and MapTables, and the account that they keep."""

import json
import random

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import codegeex_lmdb, json_lines, write_jsonl
from tests.support.jobs import written
from tests.support.outputs import ids_of, manifest_of, reasons_by_position, rows_of, shard_files
from trainshards import JobError
from transforms import (
    ChunksToDicts,
    DictsToChunks,
    FilterRows,
    FitToSeqLen,
    MapRows,
    MapTables,
    ReadCorpus,
    ReadDialogs,
    ReadDocuments,
    ReadFromLMDB,
    RejectRecord,
    SelectColumns,
    SplitValidation,
    Tokenize,
)

pytestmark = pytest.mark.usefixtures("many_portions")


@pytest.fixture
def pages(tmp_path):
    """301 lines, each with its number as `n`. Line 151 is broken."""
    lines = [json.dumps({"text": f"page {n}", "n": n}) for n in range(1, 302)]
    lines[150] = "{broken"
    (tmp_path / "pages.jsonl").write_text("\n".join(lines))
    return lambda p: p | ReadDocuments(tmp_path / "pages.jsonl", keep=["n"])


def counts_of(out):
    counts = manifest_of(out)["counts"]
    names = ("records_read", "records_rejected", "records_filtered", "rows_written")
    return tuple(counts[name] for name in names)


def by_rows(decide):
    return [FilterRows(lambda row: decide(row["n"]))]


def by_map(decide):
    return [MapRows(lambda row: row | {"keep": decide(row["n"])}), FilterRows(lambda r: r["keep"])]


def by_tables(decide):
    return [MapTables(lambda t: t.filter(pa.array([decide(n) for n in t["n"].to_pylist()])))]


def through(chunks, steps):
    for step in steps:
        chunks |= step
    return chunks


@pytest.mark.parametrize("steps", [by_rows, by_map, by_tables])
@pytest.mark.parametrize("seed", range(3))
def test_each_record_is_written_filtered_or_rejected_at_its_line(tmp_path, pages, steps, seed):
    fates = dict(enumerate(random.Random(seed).choices("wwfr", k=302)))

    def decide(n):
        if fates[n] == "r":
            raise RejectRecord("unlucky")
        return fates[n] == "w"

    def chunks(p):
        return through(pages(p) | SplitValidation(0.3, seed=seed), steps(decide))

    out = written(chunks, tmp_path / "out", max_reject_fraction=1)
    lines = {fate: [n for n in range(1, 302) if fates[n] == fate and n != 151] for fate in "wfr"}
    rows = [row["n"] for split in ("train", "validation") for row in rows_of(out, split=split)]
    assert sorted(rows) == lines["w"]
    broken = {151: "the line is not valid JSON"}
    assert reasons_by_position(out) == dict.fromkeys(lines["r"], "unlucky") | broken
    assert counts_of(out) == (301, len(lines["r"]) + 1, len(lines["f"]), len(lines["w"]))
    by_step = manifest_of(out)["counts_by_step"].values()
    assert sum(step["records_filtered"] for step in by_step) == len(lines["f"])
    assert sum(step["records_rejected"] for step in by_step) == len(lines["r"])


@pytest.mark.parametrize("steps", [by_rows, by_map, by_tables])
def test_any_other_exception_names_the_step_and_the_line(tmp_path, pages, steps):
    def chunks(p):
        first, *others = steps(lambda n: 1 / (n - 288) != 0)
        return through(pages(p) | "mine" >> first, others)

    with pytest.raises(JobError, match=r"'mine' failed on .*pages.jsonl, line 288:(.|\n)*ZeroDiv"):
        written(chunks, tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


def test_steps_are_named_by_label_or_function(tmp_path, pages):
    def is_even(row):
        return row["n"] % 2 == 0

    def chunks(p):
        twice = [FilterRows(lambda row, k=k: row["n"] > k) for k in (10, 20)]
        return through(
            pages(p), [FilterRows(is_even), *twice, "small" >> FilterRows(lambda r: r["n"] < 100)]
        )

    by_step = manifest_of(written(chunks, tmp_path / "out"))["counts_by_step"]
    filtered = {name: counts["records_filtered"] for name, counts in by_step.items()}
    assert filtered == {"is_even": 150, "FilterRows": 5, "FilterRows 2": 5, "small": 101}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (MapRows(lambda row: None), "line 1: it gave NoneType, not a dict"),
        (
            MapRows(lambda row: row | {"x": 1} if row["n"] == 5 else row),
            "line 5: it gave the columns",
        ),
        (
            MapRows(lambda row: {"x": "a" if row["n"] == 7 else 1}),
            "line 7: it gave 'x' the value 'a'",
        ),
        (MapRows(lambda row: {"x": {"a": 1}}), "line 1: it gave 'x' the value {'a': 1}"),
        (MapRows(lambda row: {"x": 2**70}), "line 1: it gave 'x' the value 118"),
        (FilterRows(lambda row: row), "it gave dict, not True or False"),
        (MapTables(lambda table: table.to_pydict()), "it gave dict, not a pyarrow.Table"),
        (MapTables(lambda table: table.select(["n"])[1:]), "Keep the column '_row'"),
        (FilterRows(lambda row: False), "Of 301 records, 300 were filtered and 1 rejected"),
    ],
)
def test_a_result_that_cannot_be_written_is_explained(tmp_path, pages, step, message):
    with pytest.raises(JobError, match=message):
        written(lambda p: pages(p) | step, tmp_path / "out")


def test_functions_get_wide_values_and_columns_keep_their_types(tmp_path):
    def chunks(p):
        return (
            p
            | beam.Create([{"input_ids": np.array([200, 3], np.int32), "w": np.float32(0.5)}])
            | DictsToChunks()
            | MapRows(lambda row: {"input_ids": row["input_ids"] + [7], "w": row["w"] * 2})
            | MapTables(
                lambda t: t.append_column(
                    "big", pc.multiply(pc.list_element(t["input_ids"], 0), 1000)
                )
            )
        )

    out = written(chunks, tmp_path / "out")
    assert rows_of(out) == [{"input_ids": [200, 3, 7], "w": 1.0, "big": 200_000}]
    schema = [(c["dtype"], c["role"]) for c in manifest_of(out)["schema"]]
    assert schema == [("int32", "tokens"), ("float32", "plain"), ("int64", "plain")]


def test_a_table_may_repeat_and_sort_rows(tmp_path, pages):
    step = MapTables(lambda t: pa.concat_tables([t, t]).sort_by([("n", "descending")]))
    out = written(lambda p: pages(p) | step, tmp_path / "out")
    assert [row["n"] for row in rows_of(out)][:4] == [1, 1, 2, 2]
    assert counts_of(out) == (301, 1, 0, 600)


def test_a_record_of_several_rows(tmp_path):
    def chat(*answers):
        turns = [(("user", "?"), ("assistant", answer)) for answer in answers]
        return {"messages": [{"role": r, "content": text} for pair in turns for r, text in pair]}

    def judge(row):
        if row["target"] == "bad":
            raise RejectRecord("bad")
        return row["target"] == "yes"

    path = write_jsonl(tmp_path / "in", [chat("yes", "no"), chat("no", "no"), chat("yes", "bad")])
    out = written(
        lambda p: p | ReadDialogs(path) | FilterRows(judge), tmp_path / "out", max_reject_fraction=1
    )
    assert counts_of(out) == (3, 1, 1, 1)
    assert manifest_of(out)["counts_by_step"]["judge"]["rows_filtered"] == 3


def test_packed_rows_can_be_filtered_but_not_rejected(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", [[1], [2], [3], [4]])

    def packed(p):
        return p | ReadFromLMDB(database) | FitToSeqLen(4, eod_id=0, method="pack")

    def reject(row):
        raise RejectRecord("no")

    out = written(
        lambda p: packed(p) | FilterRows(lambda row: 1 in row["input_ids"]), tmp_path / "a"
    )
    assert counts_of(out) == (4, 0, 0, 1)
    assert manifest_of(out)["counts_by_step"]["FilterRows"]["rows_filtered"] == 1
    with pytest.raises(JobError, match="no longer whole records"):
        written(lambda p: packed(p) | FilterRows(reject), tmp_path / "b")


def test_a_books_name_passes_a_users_step(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"tokens": [n], "book": f"b{n}"} for n in range(3)])
    steps = [FilterRows(lambda row: row["input_ids"] != [1]), MapRows(dict), Tokenize(None)]
    out = written(lambda p: through(p | ReadCorpus(path), steps), tmp_path / "out", "bin")
    info = shard_files(out)[0][1].read_text().splitlines()
    assert [json.loads(line)["book"] for line in info] == ["b0", "b2"]


def test_a_round_trip_through_dicts_keeps_the_account(tmp_path, pages):
    def chunks(p):
        dicts = pages(p) | ChunksToDicts(on_reject="log")
        return dicts | beam.Filter(lambda row: row["n"] > 27) | DictsToChunks()

    out = written(chunks, tmp_path / "out", max_reject_fraction=0)
    assert counts_of(out) == (301, 1, 27, 273)
    assert list(reasons_by_position(out)) == [151]


def test_rows_that_beam_repeats_are_no_new_records(tmp_path, pages):
    def chunks(p):
        dicts = pages(p) | ChunksToDicts(on_reject="log")
        return dicts | beam.FlatMap(lambda row: [row, row]) | DictsToChunks()

    assert counts_of(written(chunks, tmp_path / "out")) == (301, 1, 0, 600)
    with pytest.raises(Exception, match="Use MapRows"):
        written(lambda p: pages(p) | beam.Map(lambda row: row["text"]), tmp_path / "other")


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_kept_fields(tmp_path, form):
    records = [{"text": "a", "meta": {"score": 1.5}, "tags": ["x"]}, {"text": "b", "tags": []}]
    path = tmp_path / f"in.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text(json_lines(records))

    def read(p):
        return p | ReadDocuments(path, keep=["meta.score", "tags"])

    out = written(read, tmp_path / "out", max_reject_fraction=1)
    assert rows_of(out) == [{"text": "a", "meta.score": 1.5, "tags": ["x"]}]
    assert reasons_by_position(out)[2].startswith("the record has no field 'meta.score' to keep")
    seen = MapRows(lambda row: {"seen": repr(row["meta.score"])})
    assert rows_of(written(lambda p: read(p) | seen, tmp_path / "b")) == [
        {"seen": "1.5"},
        {"seen": "None"},
    ]
    assert len(rows_of(written(lambda p: read(p) | SelectColumns("text"), tmp_path / "c"))) == 2
    with pytest.raises(JobError, match=r"'meta\.NAME' keeps a field"):
        written(lambda p: p | ReadDocuments(path, keep=["meta"]), tmp_path / "d")


@pytest.mark.parametrize("odd", ["N/A", True, [1], 2**63 - 1, {"a": 1}])
def test_a_kept_value_of_another_type_rejects_its_record(tmp_path, odd):
    path = write_jsonl(tmp_path / "in", [{"text": "a", "score": s} for s in (1, odd, 0.5)])
    out = written(
        lambda p: p | ReadDocuments(path, keep=["score"]), tmp_path / "out", max_reject_fraction=1
    )
    assert [row["score"] for row in rows_of(out)] == [1, 0.5]
    assert list(reasons_by_position(out)) == [2]


def test_a_format_of_ids_leaves_kept_fields_out(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"tokens": [1, 2], "url": "a"}, {"tokens": [3]}])
    out = written(
        lambda p: p | ReadCorpus(path, keep=["url"]) | Tokenize(None), tmp_path / "out", "megatron"
    )
    assert ids_of(out) == [[1, 2], [3]]
    assert "these are left out: url." in manifest_of(out)["notices"][-1]
