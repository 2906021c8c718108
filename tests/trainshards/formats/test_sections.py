"""Shuffled rows from the batches of Arrow and the row groups of Parquet."""

import errno
import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.jobs import run
from tests.support.outputs import shard_paths
from trainshards.core.columns import RAGGED, Column, as_declared
from trainshards.errors import JobError
from trainshards.formats import parquet
from trainshards.formats.base import slices, take_from_sections
from trainshards.formats.parquet.reader import ParquetReader
from trainshards.storage import files


def write(path, table, rows=7):
    if path.suffix == ".parquet":
        pq.write_table(table, path, rows)
        return path
    writer = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
    with writer(path, table.schema) as file:
        for batch in table.to_batches(rows):
            file.write_batch(batch)
            file.write_batch(batch.slice(0, 0))
    return path


def random_table(random, count):
    def lists(make):
        return [make(length).tolist() for length in random.integers(0, 5, count)]

    def integers(length):  # of another width in nearly each row
        return random.integers(-3, 2 ** random.integers(1, 62), length)

    return pa.table(
        {
            "ids": pa.array(lists(integers), pa.list_(pa.int64())),
            "large": pa.array(lists(integers), pa.large_list(pa.int64())),
            "fixed": pa.array(random.integers(0, 9, (count, 2)).tolist(), pa.list_(pa.int8(), 2)),
            "weights": pa.array(lists(random.random), pa.list_(pa.float64())),
            "mask": pa.array(lists(lambda n: random.random(n) < 0.5), pa.list_(pa.bool_())),
            "words": pa.array(lists(lambda n: integers(n).astype(str)), pa.list_(pa.string())),
            "number": integers(count),
            "flag": random.random(count) < 0.5,
            "text": [f"é{n}" for n in range(count)],
        }
    )


@pytest.mark.parametrize("suffix", ["arrow", "feather", "parquet"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_in_any_order_are_those_that_pyarrow_wrote(tmp_path, monkeypatch, suffix, seed):
    monkeypatch.setattr(parquet.reader, "_DECODED_AT_ONCE", 500)
    random = np.random.default_rng(seed)
    table = random_table(random, 40)
    dataset = trainshards.open(write(tmp_path / f"a.{suffix}", table))
    for indices in random.integers(0, 40, (3, 25)):
        rows = dataset.rows(indices)
        found = [{name: np.asarray(cell).tolist() for name, cell in row.items()} for row in rows]
        assert found == table.take(indices).to_pylist()
        assert (rows[0]["ids"].dtype, rows[0]["fixed"].dtype) == (np.int64, np.int8)
        for row in rows:
            row["ids"][:] = 0  # which must not reach the next read


@pytest.mark.parametrize("cells", [[[1], [2, None], [3]], [1, None, 3]])
def test_only_the_row_of_arrow_with_a_null_is_refused(tmp_path, cells):
    dataset = trainshards.open(write(tmp_path / "a.arrow", pa.table({"x": cells})))
    assert dataset[[2, 0]]["x"].tolist() == [cells[2], cells[0]]
    with pytest.raises(JobError, match="holds a null"):
        dataset[1]


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
@pytest.mark.parametrize("value", [1, 0.5, True])
def test_a_missing_list_is_not_taken_for_an_empty_one(tmp_path, suffix, value):
    path = write(tmp_path / f"a.{suffix}", pa.table({"x": [[value], None, []]}))
    with pytest.raises(JobError, match="holds a null"):
        trainshards.open(path)[1]


@pytest.fixture
def decoded(monkeypatch):
    groups, decode = [], ParquetReader._decoded

    def counting(reader, group):
        groups.append(group)
        return decode(reader, group)

    monkeypatch.setattr(ParquetReader, "_decoded", counting)
    return groups


def test_a_batch_decodes_a_row_group_once_and_does_not_hold_it(tmp_path, monkeypatch, decoded):
    monkeypatch.setattr(parquet.reader, "MOST_BYTES", 0)
    reader = ParquetReader(write(tmp_path / "a.parquet", pa.table({"x": [[1, 2]] * 21})))
    cells = reader.cells([20, 0, 8, 1, 19, 9])["x"]
    assert decoded == [0, 1, 2]
    assert all(cell.base is None for cell in cells)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A file of 20 row groups, of which a fresh cache holds three. Row n is four times n."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(parquet.reader, "MOST_BYTES", 13_000)
    monkeypatch.setattr(files, "is_in_memory", lambda _: False)
    for name, value in vars(parquet.reader._Recent()).items():
        monkeypatch.setattr(parquet.reader.row_groups, name, value)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(used=0, free=10**9))
    return write(tmp_path / "a.parquet", pa.table({"x": [[n] * 4 for n in range(6000)]}), 300)


def read_all(rows, order):
    for batch in np.split(order, 300):
        assert (rows[batch]["x"] == batch[:, np.newaxis]).all()


def copies_in(folder):
    return list(folder.glob("beam-jobs-copies-*/*/*"))


def test_more_parquet_than_the_cache_holds_is_shuffled_from_one_copy(tmp_path, large, decoded):
    order = np.random.default_rng(0).permutation(6000)
    rows = trainshards.open(large)
    read_all(rows, order)
    assert len(decoded) < 45 and len(copies_in(tmp_path)) == 1
    decoded.clear()
    read_all(trainshards.open(large), order)
    assert not decoded
    write(large, pa.table({"x": [[7]] * 6000}), 300)
    assert trainshards.open(large)[5]["x"].tolist() == [7]


def test_long_rows_are_shuffled_from_a_copy_too(tmp_path, large, decoded):
    write(large, pa.table({"x": [[n] * 40 for n in range(600)]}), 30)
    read_all(trainshards.open(large), np.random.default_rng(0).permutation(600))
    assert len(decoded) < 60 and len(copies_in(tmp_path)) == 1


def test_a_copy_that_cannot_be_written_costs_no_row_and_no_room(tmp_path, large, monkeypatch):
    def beyond_quota(file):
        raise OSError(errno.EDQUOT, "no room")

    monkeypatch.setattr("trainshards.storage.sync", beyond_quota)
    read_all(trainshards.open(large), np.random.default_rng(0).permutation(6000)[:300])
    assert list(tmp_path.glob("beam-jobs-copies-*/*.lock")) and not copies_in(tmp_path)


def test_the_copy_has_the_rows_that_were_opened(tmp_path, large):
    rows = trainshards.open(large)
    rows[0]
    write(tmp_path / "b.parquet", pa.table({"x": [[7]] * 6000}), 300).replace(large)
    read_all(rows, np.random.default_rng(0).permutation(6000))
    assert copies_in(tmp_path)


def test_no_copy_is_made_for_rows_in_order_a_look_or_a_full_disk(tmp_path, large, monkeypatch):
    looked_at = trainshards.open(large)
    for index in (900, 1900, 2900, 3900, 4900):
        looked_at[index]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(used=10**9, free=10**8))
    for index in range(0, 6000, 500):
        looked_at[index]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(used=0, free=10**9))
    rows = trainshards.open(large)
    for _ in range(2):
        read_all(rows, np.arange(6000))
    assert not copies_in(tmp_path)


def test_no_copy_is_made_in_memory(tmp_path, large, monkeypatch, caplog):
    monkeypatch.setattr(files, "is_in_memory", lambda _: True)
    parquet.unpacked._warn_of_no_room.cache_clear()
    read_all(trainshards.open(large), np.random.default_rng(0).permutation(6000)[:300])
    assert not copies_in(tmp_path) and caplog.text.count("Set TMPDIR") == 1


def test_copies_leave_as_much_room_as_they_take(large, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(used=0, free=1000))
    assert files.has_room_for(499) and not files.has_room_for(500)
    other = files.kept_copy("other", 0, lambda folder: (folder / "a").write_bytes(bytes(600)))
    assert files.has_room_for(100) and not files.has_room_for(200)
    os.utime(other, (0, 0))  # one that nobody has opened for long makes way
    assert files.has_room_for(400) and not other.exists()


def test_padded_parquet_is_sized_as_it_is_decoded_and_mix_decodes_it_once(tmp_path, decoded):
    ids = pa.array([[n] + [0] * 999 for n in range(1, 51)])
    source = write(tmp_path / "in.parquet", pa.table({"input_ids": ids, "seq_lengths": [[1]] * 50}))
    inputs = [tmp_path / "a", tmp_path / "b"]
    for output in inputs:
        run("convert", input=source, output=output, format="parquet")
    (path,) = shard_paths(inputs[0])
    footer = pq.read_metadata(path)
    assert footer.row_group(0).column(0).has_dictionary_page
    assert pq.read_table(path)["input_ids"].combine_chunks().equals(ids)
    assert ParquetReader(path).sizes().min() >= 8000
    run("mix", input=inputs, weights=[1, 1], shares_of="tokens", output=tmp_path / "mixed")
    assert len(decoded) == 2 * footer.num_row_groups


def test_widening_a_slice_widens_only_its_own_elements():
    rows = [[row] * (row % 7) for row in range(200)]
    table = pa.table({"ids": pa.array(rows, pa.list_(pa.uint8())), "n": range(200)})
    wide = [
        as_declared(one, [Column("ids", "int64", RAGGED)])[0].chunk(0) for one in slices(table, 500)
    ]
    assert len(wide) > 3 and [row for one in wide for row in one.to_pylist()] == rows
    assert sum(len(one.values) for one in wide) == sum(map(len, rows))


@pytest.mark.parametrize("seed", range(20))
def test_rows_from_sections_come_in_the_order_asked(seed):
    random = np.random.default_rng(seed)
    starts = np.cumsum([0, *random.integers(0, 4, 5), 1])  # some sections are empty
    indices = random.integers(0, starts[-1], random.integers(1, 12))
    indices = np.sort(indices) if seed % 3 == 0 else indices

    def take(section, rows):
        assert len(rows) and rows.min() >= 0 and starts[section] + rows.max() < starts[section + 1]
        return pa.table({"row": starts[section] + rows})

    assert take_from_sections(starts, indices, take)["row"].to_pylist() == indices.tolist()
