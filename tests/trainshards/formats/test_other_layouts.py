"""Sound files in older or neighbouring layouts are read or named, and never called damaged."""

import gzip
import struct

import numpy as np
import pytest

import trainshards
from tests.support.inputs import write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of
from tests.support.tables import write_rows
from trainshards.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS

IDS = [[5, 6, 7], [8], [9, 70_000]]


def longs(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


SEQUENCES = struct.pack("<3i", 3, 1, 2) + longs(0, 12, 16)
LAZY = longs(0, 1, 2, 3) + longs(0, 3, 4, 6) + longs(3, 1, 2)
DOCUMENTS = longs(0, 1, 2, 3)


def mapped_index(code=4, version=1):
    return b"MMIDIDX\0\0" + longs(version) + bytes([code]) + longs(3, 4) + SEQUENCES + DOCUMENTS


INDEXES = {
    "legacy": b"TNTIDX\0\0" + longs(1, 4, 4, 3, 3, 4) + LAZY + DOCUMENTS,
    "fairseq": b"MMIDIDX\0\0" + longs(1) + b"\4" + longs(3) + SEQUENCES,
    "uint32": mapped_index(9),
    "multimodal": mapped_index() + bytes([0, 1, 0]),
}


def pair(folder, index):
    (folder / "a.bin").write_bytes(np.concatenate(IDS).astype("<i4").tobytes())
    (folder / "a.idx").write_bytes(index)
    return folder / "a"


def named(message, action):
    with pytest.raises(JobError, match=message) as raised:
        action()
    assert "damaged" not in str(raised.value).lower()


@pytest.mark.parametrize("layout", INDEXES)
def test_megatrons_other_indexes_are_read(tmp_path, layout):
    prefix, out = pair(tmp_path, INDEXES[layout]), tmp_path / "out"
    run("convert", input=prefix, output=out, format="jsonl")
    assert ids_of(out) == [row["input_ids"].tolist() for row in trainshards.open(prefix)] == IDS
    assert ("multimodal" in str(manifest_of(out)["notices"])) == (layout == "multimodal")
    with pytest.raises(DamagedFileError):
        trainshards.open(pair(tmp_path, INDEXES[layout][:-1]))


def test_documents_of_several_sequences_get_one_notice(tmp_path, many_portions):
    index = b"MMIDIDX\0\0" + longs(1) + b"\4" + longs(3, 3) + SEQUENCES + longs(0, 2, 3)
    manifest = run(
        "convert", input=pair(tmp_path, index), output=tmp_path / "out", format="jsonl"
    ).manifest
    assert ids_of(tmp_path / "out") == IDS
    assert manifest["notices"] == [
        f"{tmp_path}/a.bin has documents of several sequences. Each sequence is a row."
    ]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"TNTIDX\0\0" + longs(1, 4, 4, 3, 3) + LAZY, "lazy index of fairseq"),
        (mapped_index(code=7), "index of floats"),
        (mapped_index(version=2), "version 2"),
    ],
)
def test_an_index_that_is_not_read_is_named(tmp_path, index, message):
    named(message, lambda: trainshards.open(pair(tmp_path, index)))


def test_other_mindrecords_are_named(tmp_path):
    write_rows(FORMATS["mindrecord"], tmp_path, [{"ids": [1]}])
    (path,) = tmp_path.rglob("*.mindrecord")
    path.write_bytes(path.read_bytes().replace(b'"3.0"', b'"1.0"'))
    named("MindRecord version 1.0", lambda: trainshards.open(path))
    path.write_bytes(np.random.default_rng(0).bytes(999) + b"AES-GCMENCRYPT")
    named("an encrypted MindRecord", lambda: trainshards.open(path))


def test_other_lmdbs_are_named(tmp_path):
    path = write_lmdb(tmp_path / "db", {0: [1]}) / "data.mdb"
    content = path.read_bytes()
    path.write_bytes(content[:20] + b"\x63" + content[21:])
    named("another version of LMDB", lambda: trainshards.open(path))
    path.write_bytes(content[4:] + bytes(4))  # a page number takes four bytes less
    named("a 32-bit build", lambda: trainshards.open(path))


def test_what_only_convert_reads_is_named_when_opened(tmp_path):
    write_rows(FORMATS["tfrecord"], tmp_path, [{"ids": [1]}])
    (plain,) = tmp_path.rglob("*.tfrecord")
    (tmp_path / "packed").write_bytes(gzip.compress(plain.read_bytes()))
    write_lmdb(tmp_path / "dicts", {1: {"a": 1}})
    write_jsonl(tmp_path / "late", [{"a": 1}] * 500 + [{"a": 1.5}])
    for name in ("packed", "dicts", "late"):
        path, out = tmp_path / name, tmp_path / f"{name}.out"
        named("Run beam-jobs convert", lambda path=path: trainshards.open(path)[-1])
        run("convert", input=path, output=out, format="parquet")
        assert len(trainshards.open(out))


def test_json_lines_are_opened_without_cutting_a_fraction(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": 1}\n\n{"a": 1.5}\n\n')
    assert [row["a"] for row in trainshards.open(tmp_path / "in.jsonl")] == [1, 1.5]
