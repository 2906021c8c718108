"""Training straight from an object store, through a cache."""

import collections
import json
import multiprocessing
import pickle
import re
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.faulty_proxy import proxy_to
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import manifest_of, shard_paths
from tests.support.servers import upload
from trainshards import storage
from trainshards.catalog import block_checksums
from trainshards.catalog.opening import find_shards
from trainshards.catalog.streaming import through_cache
from trainshards.errors import DamagedFileError, JobError, UsageError
from trainshards.formats import FORMATS, parquet, shard_files
from trainshards.storage import cached_file, checksums, locations
from trainshards.storage.cache import Cache, bytes_in
from trainshards.storage.locations import locate
from trainshards.storage.s3 import S3

pytestmark = pytest.mark.slow

STREAMED = ["megatron", "mindrecord", "bin", "nanogpt", "llmc", "olmo", "parquet"]


def converted(folder, rows, width, **flags):
    ids = np.random.default_rng(0).integers(0, 50_000, (rows, width), dtype=np.uint16)
    column = pa.FixedSizeListArray.from_arrays(ids.ravel(), width).cast(pa.list_(pa.uint16()))
    pq.write_table(pa.table({"input_ids": column}), folder / "in.parquet", row_group_size=1000)
    run("convert", input=folder / "in.parquet", output=folder / "out", **flags)
    return ids, folder / "out"


@pytest.fixture
def proxy(moto, monkeypatch):
    with proxy_to(moto) as proxy:
        monkeypatch.setattr(locations, "_configured", {"s3": S3((("endpoint_url", proxy.url),))})
        yield proxy


def uploaded(folder):
    return upload(folder, f"s3://bucket/{uuid.uuid4().hex}")


def fetches(proxy):
    """How often each block of each file was fetched."""
    counts = collections.Counter()
    for request in proxy.requests:
        if found := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            first, last = (int(byte) // 2**18 for byte in found.groups())
            counts.update((request.path, block) for block in range(first, last + 1))
    return counts


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*/entries/*"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """2 MB of ids, in every format."""
    folder = tmp_path_factory.mktemp("small")
    return converted(folder, 2000, 500, format=",".join(FORMATS), num_shards=2)


def test_every_format_gives_its_rows_through_a_cache_smaller_than_a_block(tmp_path, proxy, small):
    (ids, folder), wanted = small, [1999, 0, 1000, 999, 262, 0]
    url = uploaded(folder)
    for format in FORMATS:
        options = {"format": format, "cache_dir": tmp_path / format, "cache_limit": 1000}
        rows = pickle.loads(pickle.dumps(trainshards.open(url, **options)))
        assert (rows[wanted]["input_ids"] == ids[wanted]).all(), format
        assert (rows[5]["input_ids"] == ids[5]).all(), format
        roomy = trainshards.open(url, format=format, cache_dir=tmp_path / "all")
        assert (np.array([row["input_ids"] for row in roomy]) == ids).all(), format


def test_other_columns_other_tools_files_and_mixtures(tmp_path, proxy, small):
    records = [{"ids": [n] * (1 + n % 5), "name": f"r{n}", "score": n / 2} for n in range(50)]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    run("convert", input=source, output=tmp_path / "out", format="mindrecord", num_shards=7)
    rows = trainshards.open(uploaded(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert [{name: np.asarray(v).tolist() for name, v in row.items()} for row in rows] == records
    for format in ("megatron", "mindrecord", "parquet", "bin"):
        url = uploaded(shard_paths(small[1], format)[0].parent)
        foreign = trainshards.open(url, cache_dir=tmp_path / "cache")
        assert (foreign[[1999, 3]]["input_ids"] == small[0][[1999, 3]]).all(), format
    local, remote = (trainshards.mix({one: 1}) for one in (tmp_path / "out", rows))
    assert local[:60]["name"] == remote[:60]["name"]
    with pytest.raises(UsageError, match="own order"):
        trainshards.TrainSampler(remote, 2, block_size=5)


@pytest.mark.parametrize("format", ["megatron", "mindrecord"])
def test_two_ranks_share_a_cache_of_a_tenth_and_fetch_nothing_twice(tmp_path, monkeypatch, format):
    """With blocks of 4 KiB, and a folder for the store, so that a test can afford enough."""
    for module in (checksums, cached_file, shard_files, block_checksums):
        monkeypatch.setattr(module, "CHECKED_BYTES", 4096)
    _, folder = converted(tmp_path, 12_000, 2000, format=format, num_shards=8)
    size, counts = sum(path.stat().st_size for path in shard_paths(folder)), collections.Counter()
    shards, output = find_shards(folder, "train", None)
    shards = through_cache(shards, output, Cache.at(tmp_path / "cache", size // 10))
    steps, read_range = threading.Barrier(2), storage.read_range

    def counted(path, span):
        counts.update((path.name, block) for block in cached_file.blocks_of(span))
        return read_range(path, span)

    def read_as(rank):
        rows = trainshards.Dataset(str(folder), shards, output.manifest, None)
        for batch in trainshards.TrainSampler(rows, 8, rank=rank, world_size=2, block_size=24):
            assert rows[batch]["input_ids"].shape == (8, 2000)
            steps.wait(120)  # as ranks do

    monkeypatch.setattr(storage, "read_range", counted)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read_as, range(2)))
    assert len(counts) > 0.9 * size / 4096
    assert [block for block, count in counts.items() if count > 1] == []
    assert size // 20 < size_of(tmp_path / "cache") <= size // 10


def test_a_loaders_workers_share_the_cache(tmp_path, proxy, small):
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import ShardDataset

    rows = ShardDataset(trainshards.open(uploaded(small[1]), format="megatron", cache_dir=tmp_path))
    sampler, expected = (trainshards.TrainSampler(one, 50, block_size=100) for one in (rows, 2000))
    loader = DataLoader(rows, batch_sampler=sampler, num_workers=2, timeout=120)
    for _ in range(2):
        for batch, indices in zip(loader, expected, strict=True):
            assert (batch["input_ids"].numpy() == small[0][indices]).all()
    assert set(fetches(proxy).values()) == {1}


@pytest.mark.parametrize("format", STREAMED)
def test_a_row_comes_without_its_whole_shard(tmp_path, proxy, monkeypatch, format):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 2**18)
    ids, folder = converted(tmp_path, 2000, 1500, format=format)
    rows = trainshards.open(uploaded(folder), cache_dir=tmp_path / "cache")
    assert (rows[1234]["input_ids"] == ids[1234]).all()
    largest = max(file["bytes"] for file in manifest_of(folder)["shards"][0]["files"])
    assert size_of(tmp_path / "cache") < largest / 4


def test_a_damaged_block_is_named_and_a_passing_fault_is_not(tmp_path, proxy, small):
    url, options = uploaded(small[1]), {"format": "megatron", "cache_dir": tmp_path}
    spoilt = []

    def spoil_once(request, status, headers, body):
        if request.path.endswith(".bin") and body and not spoilt:
            spoilt.append(body := bytes([body[0] ^ 1]) + body[1:])
        return status, headers, body

    proxy.edit = spoil_once
    assert (trainshards.open(url, **options)[0]["input_ids"] == small[0][0]).all() and spoilt
    shard = locate(url) / shard_paths(small[1], "megatron")[0].relative_to(small[1])
    content = bytearray(shard.read_bytes())
    content[600_000] ^= 1
    shard.write_bytes(bytes(content))
    rows = trainshards.open(url, **options)
    assert (rows[999]["input_ids"] == small[0][999]).all()
    with pytest.raises(DamagedFileError, match=r"524,288.*checksum"):
        rows[600]


def test_without_checksums_a_replaced_object_is_noticed(tmp_path, proxy, small):
    url = uploaded(small[1])
    manifest = json.loads((small[1] / "manifest.json").read_text())
    manifest["files"] = [file for file in manifest["files"] if file["path"] != "blocks.crc32c"]
    (locate(url) / "manifest.json").write_bytes(json.dumps(manifest).encode())
    rows = trainshards.open(url, format="megatron", cache_dir=tmp_path)
    assert (rows[0]["input_ids"] == small[0][0]).all()
    shard = locate(url) / shard_paths(small[1], "megatron")[0].relative_to(small[1])
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(JobError, match="changed"):
        rows[999]


def test_an_appended_part_has_checksums_of_its_own(tmp_path, proxy):
    for number in (1, 2):
        source = write_jsonl(tmp_path / f"{number}.jsonl", [{"ids": [number] * 900}] * 200 * number)
        run("convert", input=source, output=tmp_path / "out", format="megatron", append=True)
    rows = trainshards.open(uploaded(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert rows[:]["ids"][:, -1].tolist() == [1] * 200 + [2] * 400
    assert any("blocks-added-0001.crc32c" in path for path, _ in fetches(proxy))


def test_parquet_holds_only_recent_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 2**17)
    monkeypatch.setattr(parquet.reader, "MOST_BYTES", 2**19)
    ids, folder = converted(tmp_path, 2000, 1500, format="parquet")
    rows = trainshards.open(folder)
    rows[0]
    before = pa.total_allocated_bytes()
    assert (rows[::20]["input_ids"] == ids[::20]).all()
    assert sum(one.table.nbytes for one, _ in parquet.reader.row_groups._tables.values()) <= 2**19
    assert pa.total_allocated_bytes() - before < 2**21


def test_limits_as_people_write_them():
    spellings = [5, 1e9, "50GB", "50 gb", "1.5 TiB", "10k"]
    assert list(map(bytes_in, spellings)) == [5, 10**9, 5e10, 5e10, 1.5 * 2**40, 10_000]
    for wrong in (0, -1, "lots", "5 GBs", True, float("inf")):
        with pytest.raises(UsageError, match="cache_limit"):
            bytes_in(wrong)


def test_a_copy_without_its_indexes_and_checksums(tmp_path, proxy, small):
    url = locate(uploaded(small[1]))
    for entry in list(url.objects()):
        if entry.key.endswith((".db", ".crc32c")):
            (url / entry.key).delete()
    for format in ("mindrecord", "megatron"):
        rows = trainshards.open(str(url), format=format, cache_dir=tmp_path)
        assert (rows[[0, 1999]]["input_ids"] == small[0][[0, 1999]]).all()


def test_the_cache_may_be_deleted_shrunk_or_left_by_a_power_cut(tmp_path, proxy, small):
    url, folder = uploaded(small[1]), tmp_path / "cache"
    rows = trainshards.open(url, format="megatron", cache_dir=folder)
    shutil.rmtree(folder)
    assert (rows[:]["input_ids"] == small[0]).all()
    for entry in folder.glob("*/entries/*"):
        entry.write_bytes(bytes(entry.stat().st_size))
    rows = trainshards.open(url, format="megatron", cache_dir=folder, cache_limit="1MB")
    assert 0 < size_of(folder) <= 10**6
    assert (rows[:]["input_ids"] == small[0]).all()


def test_a_whole_copy_that_is_evicted_at_once_is_fetched_again(tmp_path, proxy, small, monkeypatch):
    local_copy, evictions = cached_file.CachedFile.local_copy, [True, True]

    def evicted(file):
        path = local_copy(file)
        if evictions and evictions.pop():
            path.unlink()
        return path

    monkeypatch.setattr(cached_file.CachedFile, "local_copy", evicted)
    rows = trainshards.open(uploaded(small[1]), format="lmdb", cache_dir=tmp_path)
    assert (rows[7]["input_ids"] == small[0][7]).all() and not evictions


def test_a_child_does_not_inherit_a_lock(tmp_path):
    shared = Cache.at(tmp_path, 1000)
    with shared.lock("block"):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(lambda: shared.lock("block").__enter__()).result(60)
        finally:
            child.kill()
            child.join()


def test_a_sampler_holds_only_a_data_set_that_it_fetches_for():
    assert len(pickle.dumps(trainshards.TrainSampler(np.zeros(10**6), 2, block_size=9))) < 2000
