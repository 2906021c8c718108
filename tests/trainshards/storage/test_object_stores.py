import json
import multiprocessing
import os
import socket
import subprocess
import time
from contextlib import suppress

import pytest

import trainshards
from beam_jobs.__main__ import JOBS
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl
from tests.support.jobs import command, command_line, run
from tests.support.outputs import SHARDED, assert_manifest_describes, ids_of
from tests.support.servers import download, upload
from tests.support.tokenizers import GPT2
from trainshards import storage
from trainshards.errors import JobError
from trainshards.sink.publishing import lock
from trainshards.sink.publishing.lock import locked
from trainshards.storage import locations
from trainshards.storage.files import InputFile
from trainshards.storage.listing import list_files
from trainshards.storage.locations import locate
from trainshards.storage.objects import ObjectPath
from trainshards.storage.s3 import S3

pytestmark = pytest.mark.slow


@pytest.fixture
def s3(moto, monkeypatch, tmp_path):
    monkeypatch.setitem(locations._configured, "s3", S3((("endpoint_url", moto),)))
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture(params=["gcs", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("job", JOBS)
def test_each_job_on_gcs(tmp_path, gcs, job):
    flags = flags_for(job, tmp_path / "in") | {"shuffle": True, "validation_fraction": 0.3}
    run(job, **flags, output=tmp_path / "local")
    flags |= {"input": upload(flags["input"], f"{gcs}/in/{flags['input'].name}")}
    run(job, **flags, output=f"{gcs}/out")
    assert_same_shards(download(f"{gcs}/out", tmp_path / "remote"), tmp_path / "local")
    assert not run(job, **flags, output=f"{gcs}/out").is_new


def test_the_command_on_s3_is_killed_mid_upload_and_resumes(tmp_path, s3, moto):
    import boto3

    database = codegeex_lmdb(tmp_path / "db", token_rows(6000))
    flags = {"num_shards": 2, "format": "bin"}
    run("codegeex", **flags, input=database, output=tmp_path / "local")
    flags |= {"input": upload(database, f"{s3}/db"), "output": f"{s3}/out", "s3_endpoint_url": moto}
    client = boto3.client("s3", endpoint_url=moto)
    line = command_line("codegeex", **flags)
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)}) as job:
        while not any(
            "/files/train/" in one["Key"]
            for one in client.list_multipart_uploads(Bucket="bucket").get("Uploads", [])
        ):
            assert job.poll() is None
        job.kill()
    assert not locate(f"{s3}/out/manifest.json").is_file()
    assert "Kept 3 chunks" in command("codegeex", **flags).stderr
    assert "is sound" in command("verify", f"{s3}/out", s3_endpoint_url=moto).stdout
    assert_same_shards(download(f"{s3}/out", tmp_path / "remote"), tmp_path / "local")


def test_a_stop_at_every_change_to_the_store(tmp_path, gcs, monkeypatch):
    flags = {
        "input": codegeex_lmdb(tmp_path / "db", token_rows(9)),
        "seq_length": 3,
        "num_shards": 2,
    }
    run("codegeex", **flags, output=tmp_path / "local", format="parquet")
    run("codegeex", **flags, output=tmp_path / "old", format="parquet", eod_id=50255)
    changes, stop = [], 0

    def failing(method):
        def change(path, *arguments):
            changes.append(path)
            if len(changes) > stop and path.name != "lock":
                raise JobError("stopped")
            return method(path, *arguments)

        return change

    while len(changes) >= stop:
        changes.clear()
        stop += 1
        flags |= {
            "output": upload(tmp_path / "old", f"{gcs}/{stop}"),
            "format": "parquet",
            "overwrite": True,
        }
        with monkeypatch.context() as patch, suppress(JobError):
            for name in ("upload", "copy_to", "delete"):
                patch.setattr(ObjectPath, name, failing(getattr(ObjectPath, name)))
            run("codegeex", **flags)
        if (
            (state := download(flags["output"], tmp_path / f"state{stop}"))
            .joinpath("manifest.json")
            .exists()
        ):
            assert_manifest_describes(state)
        run("codegeex", **flags)
        assert_same_shards(download(flags["output"], tmp_path / f"end{stop}"), tmp_path / "local")
    assert stop > 20


def test_listing_follows_the_rules_of_a_disk(tmp_path, store):
    for name in (
        "d[1]/10",
        "d[1]/2",
        "d[1]/README.md",
        "d[1]/.hidden/3",
        "d[1]/中 文&'.txt",
        "d1/9",
        "top.txt",
    ):
        write_jsonl(tmp_path / "in" / name, [{}])
    upload(tmp_path / "in", store)
    for pattern in ("d[1]", "d[1]/*0", "**/*.txt", "**.txt", "d?", "top.txt"):
        local, remote = (list_files([f"{root}/{pattern}"]) for root in (tmp_path / "in", store))
        assert [f.name for f in remote.files] == [f.name for f in local.files] != []
    with pytest.raises(JobError, match="No file matches"):
        list_files([f"{store}/absent"])
    with pytest.raises(JobError, match="absent does not exist"):
        list_files([store.replace("bucket", "absent")])


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_child_reads_after_its_parent_has(store, start_method):
    path = locate(store) / "a"
    path.write_bytes(b"content")
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert pool.apply_async(path.read_bytes).get(60) == path.read_bytes() == b"content"


def test_a_failed_write_publishes_nothing(store, tmp_path):
    def parts():
        yield b"half"
        raise JobError("stopped")

    folder = locate(store)
    with pytest.raises(JobError, match="stopped"):
        storage.write_atomically(folder / "a", parts(), scratch=folder, durable=True)
    assert not folder.exists()
    with pytest.raises(JobError, match="stopped"):
        storage.write_atomically(tmp_path / "a/b", parts(), scratch=tmp_path / "a", durable=True)
    assert not list((tmp_path / "a").iterdir())


def test_an_object_of_the_same_size_gets_a_new_version(store):
    path = locate(store) / "a"
    path.write_bytes(b"old")
    (listed,) = list_files([store]).files
    assert listed == InputFile.at(path)
    path.write_bytes(b"new")
    assert InputFile.at(path).version != listed.version


def test_a_key_may_hold_two_slashes_in_a_row(s3):
    locate(f"{s3}/a//b").write_bytes(b"content")
    assert [file.head(9) for file in list_files([s3]).files] == [b"content"]


def test_an_object_is_read_in_few_requests_and_its_head_in_a_small_one(monkeypatch):
    spans = []
    monkeypatch.setattr(S3, "read", lambda *call: spans.append(call[-1]) or bytes(len(call[-1])))
    with ObjectPath(S3(), "bucket", "a").reader(2**28) as file:
        while file.read(2**14):
            pass
    assert len(spans[0]) == 2**16
    assert len(spans) < 25


def test_a_database_is_copied_once_and_only_its_used_part(tmp_path, gcs, monkeypatch):
    rows = token_rows(5000)
    database = codegeex_lmdb(tmp_path / "db", rows)
    used = (database / "data.mdb").stat().st_size
    os.truncate(database / "data.mdb", 2**25)
    sizes, download_file = [], InputFile.download
    monkeypatch.setattr(
        InputFile, "download", lambda f, to, n: sizes.append(n) or download_file(f, to, n)
    )
    run("codegeex", input=upload(database, f"{gcs}/db"), output=tmp_path / "out")
    assert len(ids_of(tmp_path / "out")) == 5000
    assert sizes[1:] == [used]


def test_stored_rows_are_converted_and_opened_in_place(tmp_path, gcs):
    rows = [row.tolist() for row in token_rows(9)]
    source = write_jsonl(tmp_path / "in", [{"input_ids": row} for row in rows])
    run("convert", input=source, output=f"{gcs}/all", format=",".join(SHARDED))
    for format in SHARDED:
        assert [
            row["input_ids"].tolist() for row in trainshards.open(f"{gcs}/all", format=format)
        ] == rows
        bare = upload(download(f"{gcs}/all/{format}", tmp_path / format), f"{gcs}/{format}")
        run("convert", input=bare, output=tmp_path / "out", format="jsonl", overwrite=True)
        assert ids_of(tmp_path / "out") == rows


def test_a_tokenizer_in_a_store(tmp_path, gcs):
    texts = write_jsonl(tmp_path / "in", [{"text": "Hello there"}])
    run("lm_corpus", input=texts, output=f"{gcs}/first", tokenizer=GPT2)
    run("lm_corpus", input=texts, output=tmp_path / "out", tokenizer=f"{gcs}/first/tokenizer")
    assert ids_of(tmp_path / "out") == [[15496, 612, 50256]]


def test_a_second_run_is_refused_until_the_first_is_dead(store, monkeypatch):
    output = locate(store)
    with locked(output), pytest.raises(JobError, match="Another run"), locked(output):
        pass
    marker = output / ".beam-jobs/lock"
    elsewhere = {"host": "other", "pids": None, "pid": 1, "run": "x", "time": time.time()}
    marker.write_bytes(json.dumps(elsewhere).encode())
    with pytest.raises(JobError, match="process 1 on other"), locked(output):
        pass
    monkeypatch.setattr(lock, "STALE_SECONDS", 0)
    with locked(output):
        assert json.loads(marker.read_bytes())["host"] == socket.gethostname()
    assert not output.exists()


def test_somebody_elses_objects_are_left_alone(tmp_path, store):
    flags = flags_for("codegeex", tmp_path / "in")
    locate(f"{store}/deep/theirs").write_bytes(b"1")
    with pytest.raises(JobError, match="holds deep/theirs"):
        run("codegeex", **flags, output=store, overwrite=True)
