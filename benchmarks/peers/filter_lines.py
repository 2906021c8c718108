"""Copies the lines whose score is at least 3, with a process for each core. It lists no drop."""

import os
import sys
from multiprocessing import Pool
from pathlib import Path

import orjson


def copy(path: Path) -> None:
    with open(path, "rb") as lines, open(Path(sys.argv[2], path.name), "wb") as kept:
        kept.writelines(line for line in lines if orjson.loads(line)["score"] >= 3)


if __name__ == "__main__":
    with Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(copy, sorted(Path(sys.argv[1]).iterdir()))
