import gzip

import numpy as np
import pytest

from tests.support.examples import read_tfrecord, serialized, write_tfrecord
from tests.support.jobs import command, new_pipeline, run
from tests.support.outputs import (
    contents_of,
    ids_of,
    manifest_of,
    reasons_by_position,
    rows_of,
    shard_paths,
)
from tests.support.tables import plain
from trainshards.errors import JobError, UsageError
from trainshards.formats.tfrecord import framing
from trainshards.inputs import plan
from transforms import ReadFromTFRecord, WriteToTFRecord

pytestmark = pytest.mark.slow


def records(count, first=0, width=4):
    return [{"input_ids": [n] * width, "weight": [n / 2]} for n in range(first, first + count)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def convert(**flags):
        run("tfrecord", **{"input": tmp_path / "in", "output": out} | flags)
        return rows_of(out)

    return convert


@pytest.fixture
def small_portions(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 100)


def test_real_bert_records_give_the_originals_rows(real_data, mindspore, out):
    check_bert_records(real_data / "bert", 1268, mindspore, out)


def test_bert_records_give_the_originals_rows(tmp_path, mindspore, out):
    def record(n):
        return {
            "input_ids": [101, 103, 102, 2000 + n, 102, 0],
            "input_mask": [1, 1, 1, 1, 1, 0],
            "segment_ids": [0, 0, 0, 1, 1, 0],
            "masked_lm_positions": [1, 0],
            "masked_lm_ids": [3000 + n, 0],
            "masked_lm_weights": [1.0, 0.0],
            "next_sentence_labels": [n % 2],
        }

    write_tfrecord(tmp_path / "in/a.tfrecord", map(record, range(3)))
    write_tfrecord(tmp_path / "in/b.tfrecord", map(record, range(3, 5)))
    check_bert_records(tmp_path / "in", 5, mindspore, out)


def check_bert_records(folder, count, mindspore, out):
    flags = {"input_tfrecord_dir": folder, "output_mindrecord_dir": out, "pool_nums": 2}
    assert f"{count:,} read, 0 rejected" in command("tfrecord", **flags).stdout
    rows = mindspore.read(shard_paths(out)[0])
    assert plain(rows) == read_tfrecord(sorted(folder.iterdir()))
    kinds = {name: (value.dtype.name, value.ndim) for name, value in rows[0].items()}
    assert kinds.pop("masked_lm_weights") == ("float32", 1)
    assert list(kinds.values()) == [("int64", 1)] * 6


@pytest.mark.parametrize("per_file", [{}, {"per_file": True}])
def test_every_row_once_whatever_the_names(tmp_path, out, convert, per_file):
    names = ["a.tfrecord", "b", "sub/b", "x.tfrecord-00000-of-00001", "x.tfrecord_00001"]
    for number, name in enumerate(names):
        write_tfrecord(tmp_path / "in" / name, records(3, 3 * number))
    (tmp_path / "in/notes.txt").write_text("x^ is how zlib starts, and this is text")
    (tmp_path / "in/empty.tfrecord").touch()
    assert convert(**per_file) == records(15)
    assert len(manifest_of(out)["notices"]) == 2
    if per_file:
        stems = ["a", "b", "b-2", *names[3:]]
        assert [path.name for path in shard_paths(out)] == [f"{s}.mindrecord" for s in stems]


def test_mindspore_reads_per_file_shards_alone_and_together(tmp_path, out, convert, mindspore):
    write_tfrecord(tmp_path / "in/large.tfrecord", records(3000, width=300))
    write_tfrecord(tmp_path / "in/small.tfrecord", records(1, width=300))
    convert(per_file=True)
    assert [len(mindspore.read(path)) for path in shard_paths(out)] == [3000, 1]
    assert len(mindspore.read(shard_paths(out))) == 3001


@pytest.mark.parametrize("flag", [{"num_shards": 2}, {"shuffle": True}])
def test_per_file_excludes(convert, flag):
    with pytest.raises(UsageError, match="--per_file excludes"):
        convert(per_file=True, **flag)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_compressed_files(tmp_path, convert, compression):
    path = write_tfrecord(tmp_path / "in/deep/data", records(2000), compression)
    assert convert() == records(2000)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(JobError, match="data is damaged"):
        convert(overwrite=True)


def test_a_length_that_looks_like_gzip(tmp_path, convert):
    overhead = len(serialized({"b": bytes(0x080000)})) - 0x080000
    path = write_tfrecord(tmp_path / "in/data", [{"b": bytes(0x088B1F - overhead)}])
    assert path.read_bytes()[:3] == gzip.compress(b"")[:3]
    assert len(convert()) == 1


@pytest.mark.parametrize("record", [0, 1, 37, 59])
@pytest.mark.parametrize("place", [0, 5, 9, 20, -1])
def test_a_flipped_byte_is_an_error_with_its_offset(
    tmp_path, out, convert, small_portions, record, place
):
    path = write_tfrecord(tmp_path / "in/data", records(60))
    content = bytearray(path.read_bytes())
    size = len(content) // 60
    content[record * size + place % size] ^= 4
    path.write_bytes(content)
    with pytest.raises(JobError, match=f"data is damaged at byte {record * size:,}:"):
        convert()
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize("damage", ["flip", "cut", "junk"])
def test_damage_far_into_a_file_that_is_split(tmp_path, convert, damage):
    path = write_tfrecord(tmp_path / "in/data", [{"b": bytes(1000)}] * 4000)
    content = bytearray(path.read_bytes())
    size = len(content) // 4000
    record = {"flip": 3000, "cut": 3999, "junk": 4000}[damage]
    content[3000 * size + 1] ^= damage == "flip"
    path.write_bytes(content[:-2] if damage == "cut" else content + b"x" * (damage == "junk"))
    with pytest.raises(JobError, match=f"data is damaged at byte {record * size:,}:"):
        convert()


def test_a_large_file_is_split_and_rejects_keep_their_numbers(
    tmp_path, out, convert, small_portions
):
    inner = write_tfrecord(tmp_path / "inner", records(9)).read_bytes()
    good = [{"n": [n], "file": inner} for n in range(40)]
    write_tfrecord(tmp_path / "in/data", [*good[:33], {"n": [0]}, *good[33:]])
    assert convert(max_reject_fraction=0.1) == good
    assert reasons_by_position(out) == {34: "the record has no feature 'file'; --columns selects"}
    assert convert(limit=20, overwrite=True) == good[:20]


def test_bad_records_are_rejected(tmp_path, out, convert, monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD_BYTES", 2**23)  # no less than a batch
    bad = {
        "no feature 'weight'": {"input_ids": [1]},
        "most lack, 'extra'": records(1)[0] | {"extra": [1]},
        "'weight' is not float32": {"input_ids": [1], "weight": [1]},
        "empty list, which MindRecord": {"input_ids": [], "weight": [0.5]},
        "not a tf.train.Example": b"\xff\xff",
        "larger than 8 MiB": bytes(20 * 2**20),
    }
    write_tfrecord(tmp_path / "in/data", [*records(10), *bad.values(), *records(1, 10)], "GZIP")
    assert convert(max_reject_fraction=0.5) == records(11)
    reasons = reasons_by_position(out)
    assert list(reasons) == list(range(11, 17))
    assert all(part in reason for part, reason in zip(bad, reasons.values(), strict=True))


def test_any_schema(tmp_path, out, convert):
    rows = [
        {"image/encoded": bytes([n]) * n, "ragged": [-(2**63), n][: 1 + n % 2], "score": [0.5, 2.0]}
        for n in range(9)
    ]
    write_tfrecord(tmp_path / "in/data", rows)
    assert convert(format="parquet") == rows
    assert [row["image_encoded"] for row in convert(overwrite=True)] == [
        r["image/encoded"] for r in rows
    ]
    assert "'image/encoded' is named 'image_encoded'" in manifest_of(out)["notices"][0]
    assert convert(columns="score", overwrite=True) == [{"score": [0.5, 2.0]}] * 9
    with pytest.raises(JobError, match=r"no feature 'scor'.*ragged, score"):
        convert(columns="scor", overwrite=True)


def test_lists_of_strings_need_a_format_that_holds_them(tmp_path, convert):
    write_tfrecord(tmp_path / "in/data", [{"words": ["a", "b"]}, {"words": ["c"]}])
    with pytest.raises(JobError, match="MindRecord cannot hold column 'words'"):
        convert()
    assert convert(format="parquet") == [{"words": [b"a", b"b"]}, {"words": [b"c"]}]


def test_widths_that_differ_between_files_are_written_with_a_warning(tmp_path, out, convert):
    for width in (128, 512):
        write_tfrecord(tmp_path / f"in/{width}.tfrecord", records(3, width=width))
    assert [len(row["input_ids"]) for row in convert()] == [128] * 3 + [512] * 3
    (warning,) = manifest_of(out)["notices"]
    assert f"128 in {tmp_path}/in/128.tfrecord; 512 in {tmp_path}/in/512.tfrecord" in warning


def test_one_worker_and_two_give_the_same_bytes(tmp_path):
    ids = np.random.default_rng(0).integers(0, 30_000, (4000, 128))
    path = write_tfrecord(tmp_path / "in", [{"input_ids": row} for row in ids])
    for workers in (1, 2):
        command("tfrecord", input=path, output=tmp_path / str(workers), pool_nums=workers)
    assert contents_of(tmp_path / "1") == contents_of(tmp_path / "2")
    assert ids_of(tmp_path / "1") == ids.tolist()


def test_the_transforms(tmp_path, out):
    path = write_tfrecord(tmp_path / "in", records(5))
    with new_pipeline() as pipeline:
        pipeline | ReadFromTFRecord(path, columns=["weight"]) | WriteToTFRecord(out)
    assert read_tfrecord(shard_paths(out)) == [{"weight": [n / 2]} for n in range(5)]


def test_a_file_with_a_ruined_start_is_not_skipped(tmp_path, convert):
    write_tfrecord(tmp_path / "in/data-0", records(9))
    path = write_tfrecord(tmp_path / "in/data-1", records(9))
    path.write_bytes(bytes(16) + path.read_bytes()[16:])
    with pytest.raises(JobError, match="data-1 is damaged at byte 0"):
        convert()
