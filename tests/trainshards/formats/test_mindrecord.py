import numpy as np
import pytest

from tests.support.inputs import codegeex_lmdb, padded, token_rows
from tests.support.jobs import run
from tests.support.outputs import shard_paths
from tests.support.tables import plain, random_rows, random_schema, read_rows, write_rows
from trainshards.audit import verification
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Ragged
from trainshards.errors import DamagedFileError, JobError
from trainshards.formats import mindrecord
from trainshards.formats.mindrecord import MindRecord
from trainshards.formats.mindrecord.reader import MindRecordFile
from trainshards.kernels.packing import pack

IDS = {"input_ids": {"type": "int64", "shape": [-1]}}


def random_case(seed):
    random = np.random.default_rng(seed)
    schema = random_schema(random)
    count, longest = [(1, 5), (7, 3000), (300, 200), (4000, 6)][seed % 4]
    return schema, random_rows(random, schema, count, longest)


def test_integers_are_packed_at_their_narrowest():
    row = np.array([1, -1, 127, 128, -128, -129, 32767, 32768, 2147483648, 0])
    assert pack(Ragged.from_rows([row]), "<u8").values[8:].tobytes() == bytes.fromhex(
        "0000000a 0116c0 01 ff 7f 8000 80 7fff ff7f 00800000 0000008000000000 00"
    )


@pytest.mark.parametrize("seed", range(24))
def test_mindspore_reads_what_we_write(mindspore, tmp_path, seed):
    schema, rows = random_case(seed)
    read = mindspore.read([write_rows(MindRecord(), tmp_path, rows)])
    assert plain(read) == plain(rows)
    for name, field in schema.items():
        if field["type"] not in ("string", "bytes"):
            assert read[0][name].dtype == field["type"]
            assert read[0][name].shape == rows[0][name].shape


@pytest.mark.parametrize("seed", range(100, 116))
def test_we_read_what_mindspore_writes(mindspore, tmp_path, seed):
    schema, rows = random_case(seed)
    scalars = [
        {k: v.item() if isinstance(v, np.generic) else v for k, v in r.items()} for r in rows
    ]
    mindspore.write(
        tmp_path / "theirs", schema, scalars, page_size=2**19 >> seed % 4 * (seed % 4 > 1), batch=97
    )
    assert plain(read_rows(MindRecord(), tmp_path / "theirs")) == plain(rows)


@pytest.mark.parametrize("seed", range(200, 216))
def test_bytes_do_not_depend_on_batches_and_read_back(tmp_path, seed):
    _, rows = random_case(seed)
    whole = write_rows(MindRecord(), tmp_path / "whole", rows)
    pieces = write_rows(MindRecord(), tmp_path / "pieces", rows, batch=37)
    assert whole.read_bytes() == pieces.read_bytes()
    assert plain(read_rows(MindRecord(), whole)) == plain(rows)


@pytest.mark.parametrize("pad", [0, -100, 300, 50256, 2**40])
def test_padded_rows(mindspore, tmp_path, pad):
    ids = [*token_rows(200, longest=400), [pad], [pad, 1, pad, 2]]
    rows = [{"input_ids": np.array(row)} for row in padded(ids, 301, pad)]
    assert plain(mindspore.read([write_rows(MindRecord(), tmp_path, rows)])) == plain(rows)


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_rows_that_end_at_a_page_boundary(mindspore, tmp_path, extra):
    # With its length prefix a record takes 1,024 bytes, and 32 of them fill a page.
    rows = [{"data": bytes([number]) * (1016 + extra * (number == 31))} for number in range(96)]
    path = write_rows(MindRecord(), tmp_path, rows)
    assert MindRecordFile(path).groups[0].rows == (31 if extra > 0 else 32)
    assert plain(mindspore.read([path])) == plain(rows)


def test_raw_records_over_many_pages(mindspore, tmp_path):
    rows = [{"text": f"{number:0900d}", "ids": np.array([number])} for number in range(300)]
    path = write_rows(MindRecord(), tmp_path, rows)
    assert len({group.raw.stop for group in MindRecordFile(path).groups}) > 5
    assert plain(mindspore.read([path])) == plain(rows)


def test_a_split_is_one_family(mindspore, tmp_path):
    rows = token_rows(500)
    database = codegeex_lmdb(tmp_path / "db", rows)
    run("codegeex", input=database, output=tmp_path / "out", seq_length=15, num_shards=4)
    paths = shard_paths(tmp_path / "out")
    assert len(paths) == 4
    for files in (paths, paths[0], paths[2]):
        assert [row["input_ids"].tolist() for row in mindspore.read(files)] == padded(rows, 16)


def test_our_files_are_no_larger_than_filewriters(mindspore, tmp_path):
    rows = [{"input_ids": np.array(row)} for row in padded(token_rows(3000, longest=600), 513)]
    write_rows(MindRecord(), tmp_path / "ours", rows)
    (tmp_path / "theirs").mkdir()
    mindspore.write(tmp_path / "theirs/part", IDS, rows, batch=len(rows))
    ours, theirs = (sorted((tmp_path / side).iterdir()) for side in ("ours", "theirs"))
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.stat().st_size <= other.stat().st_size
    # Their empty header and page space aside, too.
    used = [sum(len(group.blob) for group in MindRecordFile(f[0]).groups) for f in (ours, theirs)]
    assert used[0] == used[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"a b": 1}, "ASCII letters"),
        ({"words": ["a"]}, "only numbers"),
        ({"n": 2**63}, "cannot hold"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, row, message):
    with pytest.raises(JobError, match=message):
        write_rows(MindRecord(), tmp_path, [row])


@pytest.mark.parametrize("seed", range(6))
def test_damage_gives_an_error_and_never_a_crash(tmp_path, seed):
    random = np.random.default_rng(seed)
    schema = IDS | {"text": {"type": "string"}, "weights": {"type": "float32", "shape": [-1]}}
    path = write_rows(MindRecord(), tmp_path, random_rows(random, schema, 20, 4))
    sound, group = path.read_bytes(), MindRecordFile(path).groups[0]
    places = [*range(8 + int.from_bytes(sound[:8], "little")), *group.blob, *group.raw]
    noticed = 0
    for place in random.choice(places, 150):
        path.write_bytes(sound[:place] + random.bytes(1) + sound[place + 1 :])
        try:
            assert len(read_rows(MindRecord(), path)) == 20
        except DamagedFileError:
            noticed += 1
    assert noticed > 40  # the format has no checksum, so a changed value passes
    path.write_bytes(sound[: random.integers(len(sound))])
    with pytest.raises(DamagedFileError):
        read_rows(MindRecord(), path)


def test_very_many_shards_are_several_families(mindspore, tmp_path, monkeypatch):
    rows, out = token_rows(14), tmp_path / "out"
    database = codegeex_lmdb(tmp_path / "db", rows)
    flags = {"input": database, "seq_length": 3, "num_shards": 7}
    large = Output(tmp_path / "old", run("codegeex", **flags, output=tmp_path / "old").manifest)
    for owner, name in [(mindrecord, "LARGEST_FAMILY"), (verification, "LARGEST_FAMILY")]:
        monkeypatch.setattr(owner, name, 3)
    monkeypatch.setattr(MindRecord, "most_shards", 3)
    manifest = run("codegeex", **flags, output=out).manifest
    paths, expected = shard_paths(out), padded(rows, 4)
    for files, own in [(paths, expected), (paths[4], expected[6:12]), (paths[6], expected[12:])]:
        assert [row["input_ids"].tolist() for row in mindspore.read(files)] == own
    assert any("families of up to 3" in notice for notice in manifest["notices"])
    assert "are 3 families of up to 3" in next(verification.family_remarks(Output(out, manifest)))
    assert "one MindRecord family of 7" in next(verification.family_remarks(large))

    monkeypatch.setattr("trainshards.core.stretches._SHARD_BYTES", 1)
    run("codegeex", input=database, output=tmp_path / "default", format="mindrecord,parquet")
    counts = [len(shard_paths(tmp_path / "default", one)) for one in ("mindrecord", "parquet")]
    assert counts == [3, 14]
