import gzip
import os
import pickle
import random

import lmdb
import numpy as np
import pytest

from tests.support.inputs import codegeex_lmdb, padded, token_rows, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import ids_of, reasons_by_position, rejects_of, rows_of
from trainshards.errors import DamagedFileError, JobError
from trainshards.inputs.lmdb import portion
from trainshards.inputs.lmdb.source import LMDBSource


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(out):
    def convert(path, **flags):
        flags = {"seq_length": 3, "eod_id": 0, "max_reject_fraction": 1} | flags
        return run("codegeex", input=path, output=out, **flags).manifest

    return convert


def firsts(out):
    return [row[0] for row in ids_of(out)]


def test_a_gap_is_rejected_and_the_rest_is_written(tmp_path, out, convert):
    database = write_lmdb(tmp_path / "db", {0: ([1],), 1: ([2],), 3: ([4],), "length": b"4"})
    counts = convert(database)["counts"]
    assert firsts(out) == [1, 2, 4]
    assert rejects_of(out) == [
        {"source": str(database), "unit": "key", "position": 2, "reason": "the key is missing"}
    ]
    assert (counts["records_read"], counts["records_rejected"], counts["rows_written"]) == (4, 1, 3)


@pytest.mark.parametrize(
    ("spelling", "first"), [("{}", 0), ("{}", 1), ("{:08d}", 0), ("{:02d}", 1)]
)
def test_keys_are_read_in_numeric_order(tmp_path, out, convert, spelling, first):
    values = {spelling.format(first + n): ([n],) for n in range(120)}
    convert(write_lmdb(tmp_path / "db", values | {"length": b"120"}), max_reject_fraction=0)
    assert firsts(out) == list(range(120))


@pytest.mark.parametrize("length", [None, b"2", b"9", b"many"])
def test_keys_are_counted_whatever_length_says(tmp_path, out, convert, length):
    values = {n: ([n],) for n in range(3)} | ({"length": length} if length else {})
    notices = convert(write_lmdb(tmp_path / "db", values))["notices"]
    assert firsts(out) == [0, 1, 2]
    assert any("has 3 records, but its 'length' key says" in n for n in notices) == bool(length)


def test_a_key_that_is_no_number_is_rejected(tmp_path, out, convert):
    convert(write_lmdb(tmp_path / "db", {0: ([1],), "extra": ([2],)}))
    assert reasons_by_position(out) == {"extra": "the key is not a row number"}


def test_a_folder_of_databases_in_natural_order(tmp_path, out, convert):
    folder = tmp_path / "dbs"
    folder.mkdir()
    codegeex_lmdb(folder / "part10", [[10]])
    codegeex_lmdb(folder / "part2.lmdb", [[2]], subdir=False)
    codegeex_lmdb(folder / "part1", [[1]])
    for name in ("README.md", "_SUCCESS", ".hidden", "notes.txt"):
        (folder / name).write_text("words")
    notices = "\n".join(convert(folder)["notices"])
    assert firsts(out) == [1, 2, 10]
    assert all(name in notices for name in ("README.md", "_SUCCESS", ".hidden", "notes.txt"))


@pytest.mark.parametrize("name", ["with space", "代码", "d[1]", "a&b", "it's"])
def test_awkward_paths_are_taken_literally(tmp_path, name):
    codegeex_lmdb(tmp_path / "d1", [[9]])
    database = codegeex_lmdb(tmp_path / name, [[1]])
    for number, pattern in enumerate([database, database / "*.mdb"]):
        run("codegeex", input=pattern, output=tmp_path / f"{name}-{number}", seq_length=1)
        assert ids_of(tmp_path / f"{name}-{number}") == [[1, 50256]]


def test_every_shape_of_record(tmp_path, out, convert):
    ids = np.array([5, 6, 70000])
    shapes = [
        *((ids,), [ids], ids[np.newaxis], (ids[np.newaxis],), ids, ids.tolist(), (ids.tolist(),)),
        *({"input_ids": ids, "path": "a.py"}, ids.astype(float), ids.astype(">u4"), list(ids)),
        np.array([5, 0, 6, 0, 70000])[::2],
    ]
    convert(write_lmdb(tmp_path / "db", dict(enumerate(shapes))), max_reject_fraction=0)
    assert ids_of(out) == [[5, 6, 70000, 0]] * len(shapes)


@pytest.mark.slow
def test_torch_tensors(tmp_path, out, convert):
    import torch

    ids = torch.tensor([5, 6, 7])
    view = torch.tensor([[9, 9], [5, 9], [6, 9], [7, 9]])[1:, 0]
    shapes = [ids, (ids,), ids[None], ids.int(), {"input_ids": ids}, view]
    convert(write_lmdb(tmp_path / "db", dict(enumerate(shapes))), max_reject_fraction=0)
    assert ids_of(out) == [[5, 6, 7, 0]] * len(shapes)


def test_a_flag_picks_the_field(tmp_path, out, convert):
    database = write_lmdb(tmp_path / "db", {0: {"tokens": [1, 2], "path": "a.py"}})
    with pytest.raises(JobError, match="set --ids_field to one of: tokens, path"):
        convert(database)
    convert(database, ids_field="tokens")
    assert ids_of(out) == [[1, 2, 0, 0]]


def test_a_loss_mask_is_kept_on_request(tmp_path, out, convert):
    values = {0: ([1, 2], [0, 1]), 1: (np.arange(6), np.ones(6)), 2: ([1, 2], [1]), 3: ([1],)}
    database = write_lmdb(tmp_path / "db", values)
    assert "--keep_loss_mask" in convert(database)["notices"][0]
    convert(database, keep_loss_mask=True, overwrite=True, eod_id=9)
    assert rows_of(out) == [
        {"input_ids": [1, 2, 9, 9], "loss_mask": [0, 1, 0, 0]},
        {"input_ids": [0, 1, 2, 3], "loss_mask": [1, 1, 1, 1]},
    ]
    assert list(reasons_by_position(out)) == [2, 3]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (([],), "empty"),
        ((np.array([], int),), "empty"),
        (([1.5],), "fraction"),
        ((np.array([np.nan]),), "NaN"),
        (([3, -1],), "negative"),
        (([2**70],), "64 bits"),
        ((np.array([2**63], np.uint64),), "64 bits"),
        ("text", "not a sequence"),
        (([1, "a"],), "other than numbers"),
        (np.ones((2, 2)), "several rows"),
        (b"not a pickle", "not a readable pickle"),
        (b"", "not a readable pickle"),
    ],
)
def test_bad_values_are_rejected(tmp_path, out, convert, value, reason):
    convert(write_lmdb(tmp_path / "db", {0: ([1],), 1: value, 2: ([3],)}))
    assert firsts(out) == [1, 3]
    assert reason in reasons_by_position(out)[1]


def test_a_pickle_runs_no_code(tmp_path, out, convert):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    values = {n: pickle.dumps((MakesAFolder(),), n) for n in range(6)} | {6: ([1],)}
    convert(write_lmdb(tmp_path / "db", values))
    assert not (tmp_path / "ran").exists()
    assert ["could run code" in reason for reason in reasons_by_position(out).values()] == [
        True
    ] * 6


def test_a_huge_value_is_rejected(tmp_path, out, convert, monkeypatch):
    monkeypatch.setattr(portion, "MAX_VALUE_BYTES", 2**20)
    convert(write_lmdb(tmp_path / "db", {0: (np.ones(2**18, int),), 1: ([1],)}))
    assert reasons_by_position(out) == {0: "the value is larger than 1 MiB"}


@pytest.mark.parametrize("share", [0.0, 0.001, 0.5, 0.99])
def test_a_truncated_database_is_an_error(tmp_path, out, convert, share):
    data = codegeex_lmdb(tmp_path / "db", token_rows(3000)) / "data.mdb"
    os.truncate(data, int(data.stat().st_size * share))
    with pytest.raises(DamagedFileError, match=r"data\.mdb is damaged"):
        convert(data.parent)
    assert not out.exists()


def test_a_database_that_had_deletes_is_not_taken_for_truncated(tmp_path, out, convert):
    database = codegeex_lmdb(tmp_path / "db", [[1], [2]])
    with lmdb.open(str(database), map_size=2**30) as env, env.begin(write=True) as writer:
        for key in range(100, 400):
            writer.put(b"%d" % key, bytes(20000))
        for key in range(100, 400):
            writer.delete(b"%d" % key)
    convert(database)
    assert firsts(out) == [1, 2]


def test_a_sparse_file_with_a_huge_map(tmp_path, out, convert):
    database = codegeex_lmdb(tmp_path / "db", [[1], [2]], map_size=2**40, writemap=True)
    assert (database / "data.mdb").stat().st_size == 2**40
    convert(database)
    assert firsts(out) == [1, 2]


def test_no_input_or_no_usable_record_is_an_error(tmp_path, out, convert):
    (tmp_path / "empty").mkdir()
    (tmp_path / "data.mdb.gz").write_bytes(gzip.compress(b"anything"))
    cases = {
        tmp_path / "missing": "No file matches",
        tmp_path / "empty": "No file to read",
        tmp_path / "data.mdb.gz": "Unpack it first",
        write_lmdb(tmp_path / "none", {"length": b"0"}): "holds no record",
        write_lmdb(tmp_path / "bad", {0: ([],)}): "No record is usable",
        write_lmdb(tmp_path / "words", {"a": ([1],)}): "not row numbers",
    }
    for path, message in cases.items():
        with pytest.raises(JobError, match=message):
            convert(path)
        assert not (out / "manifest.json").exists()


def test_limit_stops_the_plan(tmp_path, out, convert):
    rows = token_rows(30)
    paths = [codegeex_lmdb(tmp_path / f"db{n}", rows[n * 10 : n * 10 + 10]) for n in range(3)]
    assert convert(paths, limit=13)["counts"]["records_read"] == 13
    assert ids_of(out) == padded(rows[:13], 4, 0)


def test_large_databases_are_cut_and_small_ones_grouped(tmp_path):
    paths = [
        codegeex_lmdb(tmp_path / f"db{n}", [[1]] * size) for n, size in enumerate([25, 2, 2, 2])
    ]
    portions = list(LMDBSource(paths, records_per_chunk=10).plan().portions())
    assert [sum(c.table.num_rows for c in portion.read()) for portion in portions] == [10, 10, 9, 2]


def test_a_database_among_source_files_does_not_take_over(tmp_path, out):
    (tmp_path / "repo").mkdir()
    codegeex_lmdb(tmp_path / "repo/fixture", [[1]])
    for name in "abc":
        (tmp_path / f"repo/{name}.py").write_text("pass")
    with pytest.raises(JobError, match=r"(?s)LMDB: 2 files.*other files: 3 files"):
        run("codegeex", input=tmp_path / "repo", output=out)


def test_a_name_need_not_be_utf8(tmp_path, out):
    codegeex_lmdb(tmp_path / "rows", [[1, 2]])
    (tmp_path / "rows").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    run("convert", input=tmp_path, format="jsonl", output=out)
    assert ids_of(out) == [[1, 2]]


@pytest.mark.parametrize("name", [b"extra", b"#first", b"7"])
@pytest.mark.parametrize("rows", [0, 2000])
def test_a_sub_database_is_not_taken_for_one_bad_record(tmp_path, out, name, rows):
    path = tmp_path / "rows.lmdb"
    with lmdb.open(str(path), max_dbs=1, sync=False) as database:
        inner = database.open_db(name)
        with database.begin(write=True) as writer:
            for key in range(5000):
                writer.put(b"%d" % key, pickle.dumps([key]), db=inner)
            for key in range(rows):
                writer.put(b"%04d" % key, pickle.dumps([key]).ljust(48))
    said = f"sub-database '{name.decode()}', with 5,000 records"
    for job in ("codegeex", "convert"):
        with pytest.raises(JobError, match=said):
            run(job, input=path, format="jsonl", output=out)


@pytest.mark.parametrize("seed", range(30))
def test_records_are_the_same_in_batches_as_one_by_one(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    kinds = [
        *(
            lambda ids, t=t: (np.array(ids).astype(t),)
            for t in ("i8", "u2", ">i4", "u8", "f4", "?")
        ),
        *(lambda ids: ids, lambda ids: (ids,), lambda ids: (np.array(ids), 1)),
        *(lambda ids: {"input_ids": np.array(ids)}, lambda ids: b"no pickle"),
    ]
    usual, values = kinds[seed % len(kinds)], {}
    for key in range(200):
        ids = chance.choices([5, 300, 70_000, -1], [60, 30, 9, 1], k=chance.randrange(5))
        if chance.random() < 0.99:
            values[key] = (usual if chance.random() < 0.97 else chance.choice(kinds))(ids)
    database = write_lmdb(tmp_path / "db", values)
    monkeypatch.setattr(portion, "_MOST_KEYS_PER_BATCH", 8)
    monkeypatch.setattr(portion, "_FULL_BYTES", 3000)

    def read():
        chunks = (chunk for one in LMDBSource(database).plan().portions() for chunk in one.read())
        return [
            (c.table.to_pydict(), c.places.positions.tolist(), c.rejects, c.counts, c.notices)
            for c in chunks
        ]

    in_batches = read()
    monkeypatch.setattr(portion._IdsBuilder, "add_alike", lambda *_: False)
    assert in_batches == read()
