"""Input files are known by their content, wherever they lie and whatever their times say."""

import gzip
import io
import json
import lzma
import os
import random
import shutil
import tarfile

import apache_beam as beam
import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.corpora import corpus, documents, write_ids
from tests.support.examples import write_by_hand
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import run, run_pipeline
from tests.support.outputs import contents_of, ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2
from trainshards import storage
from trainshards.catalog.digests import Digester, Share
from trainshards.errors import JobError
from trainshards.sink.provenance import file_lists
from trainshards.storage.files import InputFile
from trainshards.storage.locations import locate
from transforms import FilterRows, ReadDocuments, WriteToParquet, two_pass

pytestmark = pytest.mark.usefixtures("many_portions")


def pages(name, count=40, size=10):
    return "".join(
        json.dumps({"text": f"{name} {n:0{size}}"}) + "\n" for n in range(count)
    ).encode()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def swap(path, content):
    """Keeps the file's size, modification time and inode."""
    status = path.stat()
    assert len(content) == status.st_size
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def job(tmp_path):
    def run_on(input="in", **flags):
        source = input if "://" in input else tmp_path / input
        return run_pipeline(
            lambda p: p | ReadDocuments(source) | WriteToParquet(tmp_path / "out"), **flags
        )[0]

    return run_on


def names_in(tmp_path):
    """The name in each 40 rows, after checking that no row is there twice."""
    texts = [row["text"] for row in rows_of(tmp_path / "out")]
    assert len(set(texts)) == len(texts)
    return "".join(text.split()[0] for text in texts[::40])


def refused(job, tmp_path, message, *arguments, **flags):
    before = contents_of(tmp_path / "out")
    with pytest.raises(JobError, match=message):
        job(*arguments, **flags)
    assert contents_of(tmp_path / "out") == before


def write_input(kind, folder):
    """Gives the job and its flags."""
    rows = [{"ids": [n] * 30, "unused": str(n) * 200} for n in range(200)]
    plain = write_jsonl(folder.with_name("plain") / "a.jsonl", rows).read_bytes()
    folder.mkdir()
    if kind == "jsonl":
        put(folder / "a.jsonl", plain)
    elif kind == "gzip":
        put(folder / "a.jsonl.gz", gzip.compress(plain))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=20)
    elif kind == "tar":
        with tarfile.open(folder / "a.tar", "w") as archive:
            archive.add(write_ids(folder.with_name("ids.jsonl"), documents(200)), "a.jsonl")
        return "lm_corpus", {}
    elif kind == "tfrecord":
        write_by_hand(folder / "a.tfrecord", [{"ids": row["ids"]} for row in rows])
    elif kind == "lmdb":
        database = codegeex_lmdb(folder / "db", documents(200))
        os.truncate(database / "data.mdb", 2**22)  # ends in a hole, as a writable map leaves it
        return "codegeex", {"seq_length": 7}
    else:
        shutil.copytree(corpus(folder.with_name("own"), documents(200), format=kind), folder / "o")
        return "convert", {"format": "parquet"}
    return "convert", {"format": "parquet", "columns": "ids"}


@pytest.mark.parametrize(
    "kind", ["jsonl", "gzip", "parquet", "tar", "tfrecord", "lmdb", "megatron", "mindrecord"]
)
def test_each_source_is_digested_and_recognized(tmp_path, kind):
    name, flags = write_input(kind, tmp_path / "in")
    flags["output"] = tmp_path / "out"
    entries = run(name, input=tmp_path / "in", **flags).manifest["input"]["files"]
    assert entries
    for entry in entries:
        assert int(entry["crc32c"], 16) == google_crc32c.value(locate(entry["path"]).read_bytes())
    before = contents_of(tmp_path / "out")
    shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "in")
    for more in ({}, {"append": True}):
        assert not run(name, input=tmp_path / "copy", **flags, **more).is_new
    assert contents_of(tmp_path / "out") == before


@pytest.mark.parametrize("seed", range(20))
def test_a_share_is_digested_from_reads_in_any_order(tmp_path, seed):
    chance = random.Random(seed)
    content = chance.randbytes(1000)
    file = InputFile.at(put(tmp_path / "file", content))
    start, stop = sorted(chance.sample(range(1001), 2))
    digester = Digester(Share(file, start, stop, 1000))
    with digester.tap(file.open()) as stream:
        for _ in range(seed):
            stream.seek(chance.randrange(1000))
            stream.read(chance.randrange(200))
    assert digester.piece()[1:4] == (start, stop, google_crc32c.value(content[start:stop]))


def test_text_is_not_read_again_for_its_digest(tmp_path, job, monkeypatch):
    size = len(
        put(tmp_path / "in/a.jsonl.gz", gzip.compress(pages("a", 800, 9000), 0)).read_bytes()
    )
    read = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            read.append(len(content := super().read(size)))
            return content

    usual = storage.open_binary
    monkeypatch.setattr(
        storage, "open_binary", lambda p, *_: Counted(p) if str(p).endswith(".gz") else usual(p)
    )
    assert "crc32c" in job().manifest["input"]["files"][0]
    assert size <= sum(read) < 1.5 * size


def test_a_copy_is_not_appended_under_any_name_or_packing(tmp_path, job):
    put(tmp_path / "in/a.jsonl", pages("a"))
    job(append=True)
    put(tmp_path / "in/copy.jsonl", pages("a"))
    put(tmp_path / "in/b.jsonl", pages("b"))
    assert "Skipped 1 (a copy" in job(append=True).manifest["notices"][0]
    (line,) = (tmp_path / "out/copies-added-0001.jsonl").read_text().splitlines()
    assert json.loads(line)["copy_of"] == str(tmp_path / "in/a.jsonl")
    put(tmp_path / "packed/other.jsonl.xz", lzma.compress(pages("a")))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for input in ("in", "packed", "link"):
        assert not job(input, append=True).is_new
    assert names_in(tmp_path) == "ab"


@pytest.mark.parametrize("count", [40, 2000])
def test_a_file_that_was_compressed_cannot_come_back(tmp_path, job, count):
    put(tmp_path / "in/a.jsonl.gz", gzip.compress(pages("a", count)))
    job()
    put(tmp_path / "plain/b.jsonl", pages("a", count))
    put(tmp_path / "packed/c.jsonl.gz", gzip.compress(pages("a", count), 1, mtime=1))
    for input in ("plain", "packed"):
        refused(job, tmp_path, "seems to be that file in another packing", input, append=True)


@pytest.mark.parametrize("how", ["moved", "copied", "touched"])
def test_a_corpus_that_lies_elsewhere_goes_on(tmp_path, job, how, monkeypatch):
    for name in "ab":
        put(tmp_path / f"in/{name}.jsonl", pages(name))
    job()
    place = "in" if how == "touched" else "new"
    if how == "touched":
        os.utime(tmp_path / "in/a.jsonl", (1, 1))
    else:
        (shutil.move if how == "moved" else shutil.copytree)(tmp_path / "in", tmp_path / "new")
    assert not job(place).is_new
    put(tmp_path / place / "c.jsonl", pages("c"))
    assert job(place, append=True).is_new
    assert names_in(tmp_path) == "abc"
    with monkeypatch.context() as patch:  # the output now knows where they lie
        patch.setattr(file_lists, "crc_of", None)
        assert not job(place, append=True).is_new
    swap(tmp_path / place / "a.jsonl", pages("x"))
    refused(job, tmp_path, "in the output already and was modified", place, append=True)


@pytest.mark.parametrize("count", [40, 2000])
def test_a_file_that_changed_on_its_way_is_refused(tmp_path, job, count):
    for name in "ab":
        put(tmp_path / f"in/{name}.jsonl", pages(name, count))
    job()
    shutil.copytree(tmp_path / "in", tmp_path / "new")
    put(tmp_path / "new/b.jsonl", pages("x", 1) + pages("b", count))
    refused(job, tmp_path, r"is a changed form of .*in/b\.jsonl", "new", append=True)
    refused(job, tmp_path, r"b\.jsonl was modified", "new")
    put(tmp_path / "alone/b.jsonl", pages("b", count + 1))
    refused(job, tmp_path, "which the output holds, and more", "alone", append=True)


@pytest.mark.parametrize("place", [0, -5])
def test_a_swapped_file_is_not_up_to_date(tmp_path, job, place):
    content = bytearray(pages("a", 2000))
    path = put(tmp_path / "in/a.jsonl", content)
    job()
    content[place or 10] = ord("x")
    swap(path, content)
    refused(job, tmp_path, r"a\.jsonl was modified")
    refused(job, tmp_path, "in the output already and was modified", append=True)


@pytest.mark.parametrize("how", ["in place", "by a link"])
def test_a_resume_does_not_blend_two_inputs(tmp_path, job, how, monkeypatch):
    first, second = (put(tmp_path / f"{name}/data.jsonl", pages(name, 80)) for name in "ab")
    shutil.copystat(first, second)
    (tmp_path / "in").symlink_to("a")
    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(two_pass, "lay_out", lambda *_: (_ for _ in ()).throw(JobError("stopped")))
        job()
    sorted(tmp_path.glob("out/.beam-jobs/*/chunks/*/*"))[-1].unlink()
    if how == "in place":
        swap(first, pages("b", 80))
    else:
        (tmp_path / "in").unlink()
        (tmp_path / "in").symlink_to("b")
    job()
    assert {row["text"][0] for row in rows_of(tmp_path / "out")} == {"b"}


def test_equal_files_in_one_input_are_read_once(tmp_path, job):
    for name, content in {"a": "a", "b": "b", "c": "a"}.items():
        put(tmp_path / f"in/{name}.jsonl", pages(content))
    job()
    assert names_in(tmp_path) == "ab"
    assert not job().is_new
    packed = put(tmp_path / "packed.jsonl.gz", gzip.compress(pages("b")))
    both = ReadDocuments([tmp_path / "in", packed])
    run_pipeline(lambda p: p | both | WriteToParquet(tmp_path / "out"), overwrite=True)
    assert names_in(tmp_path) == "ab"


def test_equal_documents_stay_like_equal_lines(tmp_path, job):
    for name in "ab":
        put(tmp_path / f"in/{name}.txt", b"The same.")
    assert job().manifest["counts"]["rows_written"] == 2


def test_a_copy_cannot_be_the_validation_data(tmp_path):
    for name in "ab":
        put(tmp_path / f"{name}.jsonl", pages("a"))

    def pipeline(p):
        train = p | ReadDocuments(tmp_path / "a.jsonl")
        validation = p | ReadDocuments(tmp_path / "b.jsonl", split="validation")
        return (train, validation) | beam.Flatten() | WriteToParquet(tmp_path / "out")

    with pytest.raises(JobError, match="is a copy, is in the input of both train and validation"):
        run_pipeline(pipeline)


def test_shards_may_share_an_index_or_repeat_within_an_output(tmp_path):
    flags = {"output": tmp_path / "out", "format": "parquet", "append": True}
    for week, rows in enumerate(([[1, 2]], [[3, 4]], [[1, 2]])):
        made = corpus(tmp_path / f"made{week}", rows, format="megatron")
        shutil.copytree(made / "train", tmp_path / f"in/{week}")
        run("convert", input=tmp_path / "in", **flags)
    assert ids_of(tmp_path / "out") == [[1, 2], [3, 4]]
    repeats = corpus(tmp_path / "repeats", [[5, 6]] * 2, format="megatron", num_shards=2)
    run("convert", input=repeats, **flags | {"output": tmp_path / "both"})
    assert ids_of(tmp_path / "both") == [[5, 6]] * 2


def test_more_files_than_the_manifest_lists(tmp_path, job):
    for number in range(110):
        put(tmp_path / f"in/m{number}x.jsonl", pages(number, 1))
    job()
    shutil.copytree(tmp_path / "in", tmp_path / "new")
    assert not job("new").is_new
    swap(tmp_path / "new/m109x.jsonl", pages(999, 1))
    refused(job, tmp_path, r"m109x\.jsonl was modified", "new")


def test_from_a_disk_to_an_object_store(tmp_path, job, gcs):
    put(tmp_path / "in/a.jsonl", pages("a"))
    job()
    for name in "ab":
        locate(f"{gcs}/in/{name}.jsonl").upload(put(tmp_path / "upload", pages(name)))
    entry = job(f"{gcs}/in", append=True).manifest["input"]["files"][1]
    assert int(entry["crc32c"], 16) == google_crc32c.value(pages("b"))
    put(tmp_path / "back/c.jsonl", pages("b"))
    assert not job("back", append=True).is_new
    assert names_in(tmp_path) == "ab"


@pytest.fixture
def older(tmp_path, job):
    put(tmp_path / "in/a.jsonl", pages("a"))
    job()
    make_older(tmp_path)


def make_older(tmp_path):
    """Leaves the output as releases wrote it before there were digests."""
    manifest = manifest_of(tmp_path / "out") | {"fingerprint": "0" * 32}
    for input in (manifest["input"], manifest["parts"][0]["input"]):
        input["files"] = [{n: f[n] for n in ("path", "bytes", "version")} for f in input["files"]]
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.usefixtures("older")
def test_an_older_output_is_never_replaced_unasked(tmp_path, job):
    refused(job, tmp_path, "an earlier release made it")
    next(tmp_path.glob("out/train/*")).unlink()
    refused(job, tmp_path, "an earlier release made it")
    refused(job, tmp_path, "is missing, so nothing was appended", append=True)
    assert job(overwrite=True).is_new


@pytest.mark.usefixtures("older")
def test_an_older_output_grows_only_by_what_is_surely_new(tmp_path, job):
    put(tmp_path / "in/copy.jsonl", pages("a"))
    put(tmp_path / "in/b.jsonl", pages("b"))
    job(append=True)
    assert names_in(tmp_path) == "ab"
    swap(tmp_path / "in/a.jsonl", pages("x"))
    refused(job, tmp_path, "was modified or touched", "in/a.jsonl", append=True)
    put(tmp_path / "new/c.jsonl", pages("a"))
    put(tmp_path / "packed/a.jsonl.gz", gzip.compress(pages("a")))
    for input in ("new", "packed"):
        refused(job, tmp_path, "the output has no digest of it", input, append=True)


def test_an_older_output_does_not_tell_what_its_step_read(tmp_path):
    def job(**flags):
        step = FilterRows(lambda row: row["text"] not in (tmp_path / "block").read_text())
        source, sink = ReadDocuments(tmp_path / "in"), WriteToParquet(tmp_path / "out")
        return run_pipeline(lambda p: p | source | step | sink, **flags)

    put(tmp_path / "block", b"")
    put(tmp_path / "in/a.jsonl", pages("a"))
    job()
    make_older(tmp_path)
    refused(job, tmp_path, "may be out of date", append=True)
    put(tmp_path / "in/b.jsonl", pages("b"))
    with pytest.raises(JobError, match="does not record what that file held"):
        job(append=True)
    assert names_in(tmp_path) == "a"


def test_an_option_that_changes_how_the_files_are_taken(tmp_path):
    flags = {"input": tmp_path / "in", "output": tmp_path / "out", "tokenizer": GPT2}
    put(tmp_path / "in/a.jsonl", pages("a"))
    run("lm_corpus", **flags)
    with pytest.raises(JobError, match="--documents was auto, and is now files"):
        run("lm_corpus", **flags, documents="files", append=True)


def test_a_flag_whose_default_changed_is_not_blamed(tmp_path):
    flags = {"input": put(tmp_path / "a.jsonl", pages("a")), "output": tmp_path / "out"}
    flags |= {"tokenizer": GPT2, "validation_fraction": 0.2}
    manifest = run("lm_corpus", **flags, split_by="place").manifest
    manifest["settings"] |= {"add_special_tokens": False}
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(JobError, match=r"otherwise:\n  --split_by was place.*\nUse the same"):
        run("lm_corpus", **flags, append=True)
