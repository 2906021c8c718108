"""Very many tiny chunks and shards, which leaves only the cost of keeping track of them."""

import pickle
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import lmdb

from benchmarks.harness import OUT, Bench, Contestant, agree, peer
from trainshards.catalog.manifest import read_manifest
from trainshards.formats import formats_named
from trainshards.inputs.lmdb import LMDBSource
from trainshards.sink.identity import make_identity
from trainshards.sink.layout import lay_out
from trainshards.sink.publish import publish
from trainshards.sink.shards import write_shard
from trainshards.sink.staging import stage_chunk
from trainshards.sink.target import Target

T = TypeVar("T")
CHUNKS, CHUNKS_PER_SHARD, ROWS_PER_CHUNK = 20_000, 20, 2


def make_database(path: Path, chunks: int) -> None:
    with lmdb.open(str(path), map_size=2**30) as database, database.begin(write=True) as writer:
        for key in range(chunks * ROWS_PER_CHUNK):
            writer.put(b"%d" % key, pickle.dumps(([key],)))


def seconds_by_step(database: Path, output: Path, chunks: int) -> dict[str, float]:
    """In one process, without Beam."""
    seconds = {}

    def timed(name: str, step: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = step()
        seconds[name] = time.perf_counter() - started
        return result

    shutil.rmtree(output, ignore_errors=True)
    tasks = timed(
        "plan", lambda: LMDBSource(database, records_per_chunk=ROWS_PER_CHUNK).plan().tasks()
    )
    identity = make_identity("scale", {})
    target = Target(
        output,
        formats_named("mindrecord"),
        identity,
        chunks // CHUNKS_PER_SHARD,
        planned_splits=chunks,
    )
    receipts = timed(
        "stage", lambda: [stage_chunk(target, c) for task in tasks for c in task.chunks()]
    )
    layout = timed("add up receipts", lambda: lay_out(target, receipts))
    shards = timed("write", lambda: [write_shard(target, task) for task in layout.tasks])
    timed("publish", lambda: publish(target, layout.draft, shards))
    return seconds


def run(bench: Bench) -> None:
    sizes = [round(CHUNKS * bench.scale / fraction) for fraction in (4, 1)]
    databases = {
        n: bench.data(f"tiny-{n}", lambda path, n=n: make_database(path, n)) for n in sizes
    }
    jobs = [
        Contestant(
            ", ".join([f"{n:,} chunks", f"{n // CHUNKS_PER_SHARD:,} shards", *more]),
            peer(
                "tiny_chunks",
                ROWS_PER_CHUNK,
                "--input",
                databases[n],
                "--output",
                OUT,
                "--num_shards",
                n // CHUNKS_PER_SHARD,
                *more,
            ),
        )
        for more in ([], ["--shuffle"])
        for n in sizes
    ]
    bench.race("Four times the chunks and shards", *jobs)
    rows = [read_manifest(job.output)["counts"]["rows_written"] for job in jobs]
    agree("every row is written", rows == [n * ROWS_PER_CHUNK for n in sizes] * 2)
    small, large = (seconds_by_step(databases[n], bench.output_of(0), n) for n in sizes)
    print(f"\n| Step | {sizes[0]:,} chunks | {sizes[1]:,} chunks | Ratio |\n|---|---|---|---|")
    for step in small:
        few, many = small[step], large[step]
        print(f"| {step} | {few:.2f} s | {many:.2f} s | {many / few:.1f} |")
