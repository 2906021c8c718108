"""Arrow's files and streams, and the folders of `save_to_disk`, as documents and as shards."""

import gzip
import itertools
import json
import random

import pyarrow as pa
import pytest

import trainshards
from tests.support.corpora import write_ids
from tests.support.jobs import run
from tests.support.outputs import rejects_of, rows_of
from tests.support.records import saved, texts
from trainshards.errors import JobError
from trainshards.formats.arrow import ArrowReader

ROWS = [{"text": f"text {n}", "input_ids": list(range(n + 1))} for n in range(7)]
TEXTS = [row["text"] for row in ROWS]


def as_arrow(rows=ROWS, new=pa.ipc.new_stream, compression=None):
    table, file = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=3)
    return file.getvalue().to_pybytes()


def converted(path, out, **flags):
    return rows_of(run("convert", input=path, format="jsonl", output=out, **flags).output)


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_every_layout_is_read_everywhere(tmp_path, new, compression):
    path = saved(tmp_path / "data", as_arrow(ROWS, new, compression))
    assert texts(path) == TEXTS
    assert converted(path, tmp_path / "out") == ROWS
    batch = trainshards.open(path)[[6, 0, 3, 6]]
    assert [ids.tolist() for ids in batch["input_ids"]] == [[*range(n + 1)] for n in (6, 0, 3, 6)]
    assert texts(saved(tmp_path / "a.arrow.gz", gzip.compress(path.read_bytes()))) == TEXTS


@pytest.mark.parametrize("seed", range(12))
def test_lists_of_numbers_are_the_same_in_any_batches_and_order(tmp_path, seed):
    chance = random.Random(seed)
    kinds = {"a": pa.list_(pa.int8()), "b": pa.large_list(pa.int64()), "c": pa.list_(pa.float32())}
    rows = [
        {name: chance.choices(range(100), k=chance.choice([0, 0, 1, 5])) for name in kinds}
        for _ in range(40)
    ]
    whole = pa.RecordBatch.from_pylist(rows, pa.schema(kinds))
    new = [pa.ipc.new_stream, pa.ipc.new_file][seed % 2]
    layout = [{}, {"compression": "zstd"}, {"use_legacy_format": True}][seed % 3]
    with new(tmp_path / "a.arrow", whole.schema, options=pa.ipc.IpcWriteOptions(**layout)) as file:
        for start, stop in itertools.pairwise([0, *sorted(chance.choices(range(41), k=20)), 40]):
            file.write_batch(whole[start:stop])
    reader = ArrowReader(tmp_path / "a.arrow")
    for _ in range(20):
        indices = chance.choices(range(40), k=chance.randint(1, 9))
        for name, cells in reader.cells(indices).items():
            assert [cell.tolist() for cell in cells] == [rows[index][name] for index in indices]


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_file_that_is_cut_anywhere_is_an_error(tmp_path, new):
    whole = as_arrow(new=new)
    for size in range(16, len(whole), 8):
        path = saved(tmp_path / f"{size}/a.arrow", whole[:size])
        for read in (texts, lambda path: trainshards.open(path)[0]):
            with pytest.raises(JobError, match=r"is damaged|may be cut short"):
                read(path)


@pytest.mark.parametrize("rows", [ROWS, [{"input_ids": [1, 2]}]])
def test_a_damaged_name_of_a_column_is_an_error(tmp_path, rows):
    path = saved(tmp_path / "a.arrow", as_arrow(rows).replace(b"input_ids", b"\xffnput_ids"))
    with pytest.raises(JobError, match="damaged"):
        trainshards.open(path)
    with pytest.raises(JobError, match="damaged"):
        converted(path, tmp_path / "out")


def test_a_stream_in_the_layout_before_arrow_0_15(tmp_path):
    def new(file, schema, options):
        options.use_legacy_format = True
        return pa.ipc.new_stream(file, schema, options=options)

    path = saved(tmp_path / "a.arrow", as_arrow(new=new))
    assert (texts(path), converted(path, tmp_path / "out")) == (TEXTS, ROWS)


def test_a_row_with_a_null_is_rejected(tmp_path):
    path = saved(tmp_path / "a.arrow", as_arrow([*ROWS, {"text": "a", "input_ids": [1, None]}]))
    assert converted(path, tmp_path / "out", max_reject_fraction=0.5) == ROWS
    assert [one["position"] for one in rejects_of(tmp_path / "out")] == [8]


def test_a_saved_folder_gives_its_rows_and_not_its_caches(tmp_path):
    folder, names = tmp_path / "saved", [f"data-0000{n}-of-00002.arrow" for n in range(2)]
    saved(folder / names[0], as_arrow(ROWS[:4]))
    saved(folder / names[1], as_arrow(ROWS[4:]))
    saved(folder / "cache-0123456789abcdef.arrow", as_arrow())
    saved(folder / "state.json", json.dumps({"_data_files": [{"filename": n} for n in names]}))
    saved(folder / "dataset_info.json", json.dumps({"features": {"text": {}}}, indent=2))
    assert texts(folder) == TEXTS
    assert converted(folder, tmp_path / "out") == ROWS
    assert len(trainshards.open(folder)) == len(ROWS)
    (folder / names[1]).unlink()
    with pytest.raises(JobError, match=f"{names[1]} is missing"):
        texts(folder)


@pytest.mark.slow
def test_what_the_installed_datasets_saves(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert converted(tmp_path / "saved", tmp_path / "out") == ROWS
    assert texts(tmp_path / "saved") == TEXTS


def test_what_datasets_saved(real_data, tmp_path):
    folder = real_data / "faults/hf_save_to_disk"
    expected = pa.ipc.open_stream(folder / "data-00000-of-00001.arrow").read_all()
    assert converted(folder, tmp_path / "out") == expected.to_pylist()
    assert texts(folder) == expected["text"].to_pylist()


def test_ids_are_int32_where_they_fit_and_parts_agree(tmp_path):
    import datasets

    def part(name, ids, **flags):
        write_ids(tmp_path / f"in/{name}.jsonl", [ids])
        flags |= {"input": tmp_path / "in", "format": "arrow", "append_eod": "false"}
        return run("lm_corpus", **flags).output

    def held(output):
        rows = datasets.load_from_disk(output / "train")
        assert rows.with_format("numpy")[0]["input_ids"].dtype == "int64"
        assert trainshards.open(output)[0]["input_ids"].dtype == "int64"
        return rows.features["input_ids"].feature.dtype, list(rows["input_ids"])

    narrow = part("a", [1, 2**31 - 1], output=tmp_path / "narrow")
    assert held(narrow) == ("int32", [[1, 2**31 - 1]])
    with pytest.raises(JobError, match="the output holds it as int32"):
        part("b", [2**31], output=narrow, append=True)
    wide = part("b", [2**31], output=tmp_path / "wide")
    part("c", [3], output=wide, append=True)
    assert held(wide) == ("int64", [[1, 2**31 - 1], [2**31], [3]])


@pytest.mark.parametrize(
    "values", [pa.array(["en", "de"], pa.string_view()), pa.nulls(2), pa.array([[1], [2, 3]])]
)
def test_a_dictionary_of_any_type_beside_the_text(tmp_path, values):
    kinds = pa.DictionaryArray.from_arrays(pa.array([0, 1], pa.uint32()), values)
    table = pa.table({"text": pa.array(["one", "two"], pa.string_view()), "kind": kinds})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    made = run("clean", input=tmp_path / "a.arrow", format="jsonl", output=tmp_path / "out")
    assert [row["kind"] for row in rows_of_lines(made.output)] == values.to_pylist()


def rows_of_lines(output):
    return list(map(json.loads, next(output.glob("train/*")).read_text().splitlines()))
