"""SeaweedFS, behind a proxy that refuses, stalls and cuts."""

import random
import tempfile
import uuid

import numpy as np
import pytest

import trainshards
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.faulty_proxy import proxy_to
from tests.support.inputs import codegeex_lmdb, token_rows
from tests.support.jobs import run
from tests.support.servers import download, upload
from trainshards import storage
from trainshards.storage import locations, retries
from trainshards.storage.locations import locate
from trainshards.storage.s3 import S3

STALLS = ["stall", "stall in the body"]
OTHERS = [503, "cut", "reset", "lose the answer"]


@pytest.fixture
def proxy(seaweed, monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "LONGEST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(retries, "READ_SECONDS", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where copies are kept
    with proxy_to(seaweed) as proxy:
        monkeypatch.setattr(locations, "_configured", {"s3": S3((("endpoint_url", proxy.url),))})
        yield proxy


@pytest.fixture
def folder(proxy):
    return locate(f"s3://bucket/{uuid.uuid4().hex}")


def spoil(proxy):
    """The first downloads meet each fault. Then a quarter of all requests fail, without stalls."""
    chance, first = random.Random(1), [*STALLS, *OTHERS]

    def fault(request):
        if first and request.method == "GET" and "?" not in request.path:
            return first.pop()
        return chance.random() < 1 / 4 and chance.choice(OTHERS)

    proxy.fault = fault
    proxy.faults.clear()


def rows_in(output):
    rows = trainshards.open(str(output))
    return [np.asarray(rows[index]["input_ids"]).tolist() for index in range(len(rows))]


def assert_as_on_a_disk(job, flags, proxy, folder, tmp_path):
    run(job, **flags, output=tmp_path / "local")
    flags = flags | {"input": upload(flags["input"], f"{folder}/{flags['input'].name}")}
    spoil(proxy)
    run(job, **flags, output=folder / "out")
    assert set(proxy.faults) == {*STALLS, *OTHERS}

    spoil(proxy)
    rows = rows_in(folder / "out")
    assert set(proxy.faults) == {*STALLS, *OTHERS}
    assert rows and rows == rows_in(tmp_path / "local")
    assert_same_shards(download(f"{folder}/out", tmp_path / "remote"), tmp_path / "local")


def test_a_shuffled_job(tmp_path, proxy, folder, many_portions):
    flags = flags_for("lm_corpus", tmp_path / "in") | {"shuffle": True, "num_shards": 3}
    assert_as_on_a_disk("lm_corpus", flags, proxy, folder, tmp_path)


def test_a_job_from_lmdb_whose_shard_goes_up_in_parts(tmp_path, proxy, folder):
    flags = {"input": codegeex_lmdb(tmp_path / "db", token_rows(160)), "num_shards": 1}
    flags |= {"seq_length": 2**15, "format": "bin"}
    assert_as_on_a_disk("codegeex", flags, proxy, folder, tmp_path)
    parts = [one for one in proxy.requests if "/out/" in one.path and "partNumber=2" in one.path]
    assert {"x-amz-copy-source" in part.headers for part in parts} == {False, True}


def test_a_folder_is_removed_though_the_store_fails_to_delete_its_key(folder):
    (folder / "a/b").write_bytes(b"1")
    (folder / "a").delete()
    assert (folder / "a/b").read_bytes() == b"1"
    storage.remove(folder / "a")
    assert not list(folder.objects())


def test_a_folder_that_was_emptied_is_gone_though_the_store_lists_it(folder):
    (folder / "a/b/c").write_bytes(b"1")
    assert folder.is_dir()
    (folder / "a/b/c").delete()
    assert not folder.exists()
