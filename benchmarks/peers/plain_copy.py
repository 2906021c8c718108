"""The limit: reads a job's input, and writes and syncs a copy of its output. INPUT DONE OUTPUT."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def read(path: Path) -> None:
    block = bytearray(2**20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(block):
            pass


def copy(path: Path) -> None:
    with open(path, "rb") as source, open(Path(sys.argv[3], path.name), "wb") as target:
        while block := source.read(2**23):
            target.write(block)
            os.posix_fadvise(target.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # as the jobs do
        target.flush()
        os.fsync(target.fileno())


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        reads = pool.map(read, files_in(Path(sys.argv[1])))
        list(pool.map(copy, files_in(Path(sys.argv[2]))))
        list(reads)
