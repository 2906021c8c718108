"""A folder search never takes a part for the whole, nor what is not data for data."""

import gzip
import shutil
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.inputs import codegeex_lmdb, json_lines, token_rows, write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of, rows_of, shard_paths
from trainshards.errors import JobError
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.parser import TextParser
from trainshards.inputs.stored.source import StoredSource
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Globs
from trainshards.storage.locations import locate

ROWS = [[n, n + 1, n + 2] for n in range(20)]
FORMATS = ["mindrecord", "megatron", "parquet", "tfrecord", "jsonl", "lmdb", "bin"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 12345\n"


def converted(folder, format, name="out", **flags):
    source = folder.parent / f"{folder.name}-rows.jsonl"
    write_jsonl(source, [{"input_ids": row} for row in ROWS])
    run("convert", input=source, format=format, output=folder / name, **flags)
    return folder / name


def with_files(folder, *names):
    for name in names:
        content = json_lines([{"text": name}]).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def planned(paths):
    return RecordSource(paths, TextParser()).plan()


def names_read(paths):
    return [file.name for file in planned(paths).files]


def remove(paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("lost", [0, 1, 3])
@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_shard_is_an_error_with_and_without_a_manifest(tmp_path, format, lost):
    output = converted(tmp_path, format, num_shards=4)
    remove(list(output.rglob(f"part-{lost:05}-of-00004*")))
    copy = shutil.copytree(output / "train", tmp_path / "copy")
    sources = {"tfrecord": TFRecordSource, "lmdb": LMDBSource}
    for folder in (output, output / "train", copy):
        with pytest.raises(JobError, match=f"part-{lost:05}-of-00004.* is missing"):
            trainshards.open(folder)
        for source in {StoredSource, sources.get(format, StoredSource)}:
            with pytest.raises(JobError, match=f"part-{lost:05}-of-00004.* is missing"):
                source(folder).plan()

    left = [path for path in sorted(copy.iterdir()) if path.suffix not in (".db", ".idx", ".info")]
    left = [path / "data.mdb" if path.is_dir() else path for path in left]
    run("convert", input=left, format="parquet", output=tmp_path / "chosen")
    assert ids_of(tmp_path / "chosen") == ROWS[: 5 * lost] + ROWS[5 * lost + 5 :]


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["c4.00000-of-00003.json.gz", "c4.00002-of-00003.json.gz"], "c4.00001-of-00003.json.gz"),
        (["a-00001-of-00003.jsonl", "a-00003-of-00003.jsonl"], "a-00002-of-00003.jsonl"),
        (["a_1_of_3.jsonl", "a_2_of_3.jsonl"], "a_0_of_3.jsonl is missing, or the last"),
        ([f"t-00000-of-00002-{'a' * 16}.jsonl"], r"t-00001-of-00002-\*.jsonl"),
        (["0-of-2/rows.jsonl"], "1-of-2/rows.jsonl"),
        (["x/a-0-of-2.jsonl", "y/a-1-of-2.jsonl"], "x/a-1-of-2.jsonl"),
        (["part-00000", "part-00002"], "part-00001"),
        (["shard_8.jsonl", "shard_10.jsonl.gz"], "shard_9.jsonl"),
        (["train-001.jsonl", "train-003.jsonl"], "train-002.jsonl"),
        (["part-00000.txt", "part-00002.txt"], "part-00001.txt"),
        (["000_00000.jsonl", "000_00002.jsonl"], "000_00001.jsonl"),
        (["00001.jsonl.gz", "00003.jsonl.gz"], "00002.jsonl.gz"),
    ],
)
def test_a_gap_in_the_numbers_is_an_error_unless_the_files_are_named(tmp_path, names, missing):
    with_files(tmp_path, *names)
    for pattern in (tmp_path, tmp_path / "**"):
        with pytest.raises(JobError, match=f"(?s){missing}.*name the files one by one"):
            planned(pattern)
    assert len(names_read([tmp_path / name for name in names])) == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["a-00001-of-00002.jsonl", "a-00002-of-00002.jsonl.gz"],
        [f"t-00000-of-00002-{'a' * 16}.jsonl", f"t-00001-of-00002-{'b' * 16}.jsonl"],
        ["shard-00003.jsonl", "shard-00004.jsonl"],
        ["128.jsonl", "512.jsonl", "data_2020.jsonl", "data_2022.jsonl"],
        ["part_001.txt", "part_007.txt", "top-10-of-2020.txt", "tutorial-1-of-3.txt"],
        ["part1.json", "part3.json", "doc_0001.json", "doc_0007.json"],
        ["crawl_0423.jsonl", "crawl_0501.jsonl"],
        [f"part-0000{n}-{uuid.UUID(int=7)}-c000.json" for n in (0, 2)],
    ],
)
def test_whole_families_and_documents_are_read_without_a_word(tmp_path, names):
    plan = planned(with_files(tmp_path, *names))
    assert (len(plan.files), plan.notices) == (len(names), ())


def test_a_shard_that_is_excluded_is_no_gap(tmp_path):
    with_files(tmp_path, "a-0-of-3.jsonl", "a-2-of-3.jsonl")
    for globs in (Globs(exclude=("a-1-*",)), Globs(include=("a-[02]-*",))):
        assert len(RecordSource(tmp_path, TextParser(), globs=globs).plan().files) == 2


@pytest.mark.parametrize(
    ("suffix", "content", "beside"),
    [
        ("parquet", b"", []),
        ("jsonl.gz", b"", []),
        ("jsonl", b"\x04\x22\x4d\x18 packed with LZ4", []),
        ("jsonl", b'{"error":"Invalid username or password."}', []),
        ("jsonl", b"<html>403</html>", ["a.py", "b.py", "c.py"]),
    ],
)
def test_a_failed_download_is_no_shard(tmp_path, suffix, content, beside):
    with_files(tmp_path, "a-00000-of-00002.jsonl", *beside)
    (tmp_path / f"a-00001-of-00002.{suffix}").write_bytes(content)
    for plan in (planned, lambda folder: StoredSource(folder).plan()):
        with pytest.raises(JobError, match="a-00001-of-00002"):
            plan(tmp_path)


def test_a_small_table_beside_an_output_does_not_take_its_place(tmp_path):
    converted(tmp_path / "in", "parquet")
    (tmp_path / "in/stats.csv").write_text("rows\n20\n")
    run("convert", input=tmp_path / "in", format="jsonl", output=tmp_path / "again")
    assert ids_of(tmp_path / "again") == ROWS


def test_a_table_is_read_beside_its_metadata_and_its_own_result(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n2\n")
    (tmp_path / "stats.json").write_text('{"rows": 2}')
    for name in ("first", "second"):
        result = run("convert", input=tmp_path, format="jsonl", output=tmp_path / name)
        assert rows_of(result.output) == [{"n": 1}, {"n": 2}]
        assert result.manifest["input"]["files"][0]["path"].endswith("a.csv")


def test_a_glob_may_choose_some_shards_and_an_empty_one_is_no_gap(tmp_path):
    with_files(tmp_path, "a-0-of-9.jsonl", "a-2-of-9.jsonl")
    with pytest.raises(JobError, match=r"a-1-of-9\.jsonl is missing"):
        planned(tmp_path / "a-[0-2]-*")
    (tmp_path / "a-1-of-9.jsonl").touch()
    assert names_read(tmp_path / "a-[0-2]-*") == ["a-0-of-9.jsonl", "a-2-of-9.jsonl"]


def test_a_gap_in_a_store_is_an_error(gcs):
    for name in ("a-0-of-3.jsonl", "a-2-of-3.jsonl"):
        place = locate(f"{gcs}/in/{name}")
        trainshards.storage.write_json(place, {"text": "a"}, scratch=place.parent)
    with pytest.raises(JobError, match=r"a-1-of-3\.jsonl is missing"):
        planned(f"{gcs}/in")


@pytest.mark.parametrize("format", ["megatron", "bin", "mindrecord"])
def test_an_index_without_its_data_is_an_error(tmp_path, format):
    output = converted(tmp_path, format, num_shards=2)
    copy = tmp_path / "copy"
    copy.mkdir()
    for path in (output / "train").iterdir():
        name = path.name.replace("part-00000-of-00002", "a").replace("part-00001-of-00002", "b")
        shutil.copy(path, copy / name)
    assert len(trainshards.open(copy)) == len(ROWS)
    remove([*copy.glob("b*.bin"), *copy.glob("b.mindrecord")])
    with pytest.raises(JobError, match="is missing, and its index"):
        trainshards.open(copy)


def test_the_last_file_of_mindspores_own_family_is_missed(tmp_path, mindspore):
    rows = [{"n": n} for n in range(9)]
    mindspore.write(str(tmp_path / "rows.mindrecord"), {"n": {"type": "int32"}}, rows, shards=3)
    assert len(trainshards.open(tmp_path)) == 9
    remove(list(tmp_path.glob("rows.mindrecord2*")))
    with pytest.raises(JobError, match=r"rows\.mindrecord2 is missing"):
        trainshards.open(tmp_path)


@pytest.mark.parametrize("has_shards", [True, False])
def test_an_unfinished_output_is_an_error_however_it_is_reached(tmp_path, has_shards):
    converted(tmp_path / "all", "jsonl", "whole")
    output = converted(tmp_path / "all", "jsonl")
    (output / "manifest.json").unlink()
    with_files(output, ".beam-jobs/publish.json")
    patterns = [output, output.parent, output.parent / "*"]
    if has_shards:
        patterns += [output / "train", output.parent / "*" / "train" / "*.jsonl"]
    else:
        remove([output / "train", *output.glob("rejects*")])
    for pattern in patterns:
        for read in (planned, trainshards.open, lambda path: StoredSource(path).plan()):
            with pytest.raises(JobError, match=f"{output} is unfinished"):
                read(pattern)


@pytest.mark.parametrize(
    "name", ["_temporary/0/b.jsonl", "beam-temp-b-1a2b/c.jsonl", "b.parquet.crdownload"]
)
def test_another_tools_unfinished_work_is_an_error(tmp_path, name):
    with_files(tmp_path, "a.jsonl", name)
    with pytest.raises(JobError, match="has not finished"):
        planned(tmp_path)
    assert names_read(tmp_path / "a*") == ["a.jsonl"]


@pytest.mark.parametrize("format", ["jsonl", "lmdb"])
def test_outputs_beside_the_data_are_skipped(tmp_path, format):
    (tmp_path / "main.py").write_text("print('hello')\n")
    flags = {"input": tmp_path, "format": format, "seq_length": 32}
    run("codegeex", output=tmp_path / "out" / "a", **flags)
    with_files(tmp_path, "out/stopped/.beam-jobs/run/chunk", "out/stopped/train/rows.jsonl")
    run("codegeex", output=tmp_path / "out" / "b", **flags)
    assert ids_of(tmp_path / "out" / "b") == ids_of(tmp_path / "out" / "a")
    assert manifest_of(tmp_path / "out" / "b")["notices"][0].startswith(
        "Skipped 2 (an output of beam-jobs; name it to read it): a, stopped ("
    )


def test_a_conversion_does_not_read_its_earlier_result_again(tmp_path):
    codegeex_lmdb(tmp_path / "rows.lmdb", rows := token_rows(5))
    for name in "ab":
        run("convert", input=tmp_path, format="parquet", output=tmp_path / name)
    assert len(ids_of(tmp_path / "b")) == len(rows)


def test_of_an_output_that_is_given_only_the_shards_are_read_and_in_one_format(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}, {"text": "b"}])
    output = tmp_path / "out"
    run("convert", input=tmp_path / "in.jsonl", format="jsonl,parquet", output=output)
    assert [file.path for file in planned(output).files] == list(
        map(str, shard_paths(output, "parquet"))
    )
    assert len(rows_of(output, "parquet")) == 2
    with pytest.raises(JobError, match="an output of beam-jobs with no tfrecord shards"):
        TFRecordSource(output).plan()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["a.parquet", "a.txt", "a.jsonl.gz", "a.bin", "data.mdb"])
def test_git_lfs_pointers_are_named_by_every_source(tmp_path, name, newline):
    pq.write_table(pa.table({"text": ["real"]}), tmp_path / "real.parquet")
    (tmp_path / name).write_text(POINTER, newline=newline)
    plans = [lambda p, kind=kind: kind(p).plan() for kind in (StoredSource, LMDBSource)]
    for read in (planned, trainshards.open, lambda p: TFRecordSource(p).plan(), *plans):
        for path in (tmp_path, tmp_path / name):
            with pytest.raises(JobError, match=f"(?s){name}.*git lfs pull"):
                read(path)


def test_a_pointer_in_an_output_is_not_called_damage(tmp_path):
    output = converted(tmp_path, "parquet")
    next((output / "train").iterdir()).write_text(POINTER)
    with pytest.raises(JobError, match="git lfs pull"):
        trainshards.open(output)


def test_a_pointer_to_a_picture_does_not_stop_a_job(tmp_path):
    (with_files(tmp_path, "a.jsonl") / "logo.png").write_text(POINTER)
    assert planned(tmp_path).notices == (
        "Skipped 1 (media that `git lfs pull` has not fetched): logo.png (130 bytes)",
    )


def test_only_real_readmes_and_licences_are_skipped(tmp_path):
    data = ["license-plates.txt", "licensed.txt", "readme_data.txt", "readme_first_novel.txt"]
    others = ["README", "README.zh-CN.md", "readme_en.txt", "LICENSE-MIT", "license-apache-2.0.txt"]
    assert names_read(with_files(tmp_path, *data, *others, "Licence.txt")) == data


def test_a_path_that_is_given_twice_is_read_once_with_a_notice(tmp_path):
    folder = with_files(tmp_path / "in", "a.jsonl")
    for paths in ([folder, folder], [folder, folder / "a.jsonl"], [folder / "a.jsonl"] * 2):
        plan = planned(paths)
        assert len(plan.files) == 1
        assert "given or found twice, and read once" in plan.notices[0]


def test_a_download_from_the_hub_that_broke_off_is_an_error(tmp_path):
    with_files(tmp_path, "a.jsonl", ".cache/huggingface/download/a.jsonl.metadata")
    assert names_read(tmp_path) == ["a.jsonl"]
    with_files(tmp_path, ".cache/huggingface/download/data/Zm9v=.0123.incomplete")
    with pytest.raises(JobError, match="has not finished"):
        planned(tmp_path)
