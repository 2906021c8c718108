"""Reads one shuffled epoch from a store: TOOL URL CACHE_LIMIT OUTPUT. Imports are not timed."""

import functools
import itertools
import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import boto3  # noqa: F401
import numpy as np

import trainshards
import trainshards.loaders.samplers

BATCH, WIDTH, BLOCK_ROWS = 32, 2048, 1500


def with_trainshards(url, cache, limit):
    rows = trainshards.open(url, cache_dir=cache, cache_limit=limit)
    left = len(rows)
    for indices in trainshards.TrainSampler(rows, BATCH, block_size=BLOCK_ROWS):
        yield rows[indices[:left]]["input_ids"]  # without the next epoch's, which fill the last
        left -= BATCH


def on_one_host(url, cache, limit):
    rows = trainshards.open(url, cache_dir=cache, cache_limit=limit)
    options = {"block_size": BLOCK_ROWS, "hosts": 4, "rank": 1, "world_size": 4}
    for indices in trainshards.TrainSampler(rows, BATCH, **options):
        yield rows[indices]["input_ids"]


def mixed(url, cache, limit, hosts=1):
    """Mixes the even shards with the odd ones, until half of all the rows are read."""
    halves = [f"{url}/train/part-*[{digits}]-of-*" for digits in ("02468", "13579")]
    even, odd = (trainshards.open(half, cache_dir=cache, cache_limit=limit) for half in halves)
    options = {"rows": (len(even) + len(odd)) // 2, "block_size": BLOCK_ROWS // 2, "hosts": hosts}
    rows = trainshards.mix({even: 0.8, odd: 0.2}, **options)
    for indices in trainshards.TrainSampler(rows, BATCH, world_size=hosts):
        yield rows[indices]["input_ids"]


def with_litdata(url, cache, limit):
    loader = litdata.TokensLoader(block_size=WIDTH)
    dataset = litdata.StreamingDataset(url, str(cache), loader, shuffle=True, max_cache_size=limit)
    rows = (row for row in dataset)  # its own iterator starts the epoch anew at each islice
    while batch := list(itertools.islice(rows, BATCH)):
        yield np.array(batch, np.int64)


def write_litdata(shards, folder):
    """Chunks smaller than the 64 MB that it advises suit so small a cache, and its first batch."""
    writer = litdata.streaming.Cache(
        str(folder), chunk_bytes="16MB", item_loader=litdata.TokensLoader(block_size=WIDTH)
    )
    for index, row in enumerate(trainshards.open(shards)):
        writer[index] = row["input_ids"].astype(np.uint16)
    writer.done()
    writer.merge()


def size_of(folder):
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size * path.is_file()
    return size


def measure(batches, cache):
    started, first, rows, digest, largest = time.perf_counter(), None, 0, 0, 0
    for step, batch in enumerate(batches):
        first = first or time.perf_counter() - started
        rows, digest = rows + len(batch), digest + int(batch[:, ::97].sum())
        if step % 1000 == 999:
            largest = max(largest, size_of(cache))
    rate = rows / (time.perf_counter() - started)
    sizes = {"cache": largest, "read": 2 * WIDTH * rows}
    return {"first": first, "rate": rate, "digest": f"{rows} {digest}", **sizes}


READERS = {
    "trainshards": with_trainshards,
    "litdata": with_litdata,
    "one_of_4_hosts": on_one_host,
    "mixture": mixed,
    "mixture_on_one_of_4_hosts": functools.partial(mixed, hosts=4),
}


if __name__ == "__main__":
    tool, source, limit, output = *sys.argv[1:3], int(sys.argv[3]), Path(sys.argv[4])
    if "litdata" in tool:
        import litdata
        from litdata.streaming import downloader

        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the store has no TLS
    if tool == "write_litdata":
        write_litdata(source, output)
    else:
        result = measure(READERS[tool](source, output / "cache", limit), output / "cache")
        (output / "result").write_text(json.dumps(result))
