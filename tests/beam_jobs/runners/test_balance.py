"""The local runner deals keys out in turn, so a stage's tasks must be its only keys."""

import collections
import math
import subprocess
import sys

import pytest

from tests.support.inputs import write_jsonl

PROGRAM = """
import os, sys
from functools import partial
import beam_jobs
from trainshards.cleaning.dedup import plan
from transforms import Deduplicate, ReadDocuments, WriteToParquet, first_pass, two_pass

source, output, *flags = sys.argv[1:]
first_pass._MOST_BYTES_FOR_ONE_WORKER, plan._PARTITION_HASHES, plan._SEGMENT_RECORDS = 0, 700, 1

def noted(name, function, *arguments):
    with open(f"{output}.workers", "a") as log:
        print(name, os.getpid(), file=log)
    return function(*arguments)

def stages_for(threshold, usual=first_pass.stages_for):
    return [one._replace(work=partial(noted, one.name, one.work)) for one in usual(threshold)]

first_pass.stages_for = stages_for
two_pass.write_shard = partial(noted, "Write", two_pass.write_shard)
beam_jobs.run(
    lambda p: p | ReadDocuments(source) | Deduplicate("near")
    | WriteToParquet(output, num_shards=4, shuffle_seed=1),
    flags,
)
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 4])
def test_each_stage_gives_the_workers_equally_many_tasks(tmp_path, workers):
    texts = [{"text": " ".join(f"w{n}x{word}" for word in range(900))} for n in range(300)]
    source, program = write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "program.py"
    program.write_text(PROGRAM)
    line = [sys.executable, program, source, tmp_path / "out", f"--direct_num_workers={workers}"]
    subprocess.run(line, check=True, timeout=240)
    tasks = collections.defaultdict(collections.Counter)
    for stage, worker in map(str.split, (tmp_path / "out.workers").read_text().splitlines()):
        tasks[stage][worker] += 1
    assert len(tasks) > 2 and tasks["Write"].total() == 4
    for stage, counts in tasks.items():
        assert max(counts.values()) == math.ceil(counts.total() / workers), stage
