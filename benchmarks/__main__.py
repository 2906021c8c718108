"""Times our jobs beside their peers: `python -m benchmarks [NAME ...]`."""

import argparse
import compileall
import importlib
import os
import platform
from pathlib import Path

from benchmarks.harness import Bench

NAMES = [
    "codegeex",
    "lm_corpus",
    "small_job",
    "small_inputs",
    "pretraining",
    "chat",
    "short_chats",
    "tfrecord",
    "squad",
    "dialog",
    "bert",
    "where",
    "quality",
    "decontamination",
    "dedup",
    "dedup_scale",
    "all_cleaning",
    "wide",
    "loaders",
    "formats",
    "scale",
    "workers",
    "compressed",
    "large_shuffle",
    "streaming",
    "release",
    "languages",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {NAMES}; default: all")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"), help="for the data")
    parser.add_argument("--runs", type=int, default=5, help="of each contestant, interleaved")
    parser.add_argument("--scale", type=float, default=1, help="below 1, a trial on less data")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    # The peers were compiled when they were installed.
    for package in ("beam_jobs", "transforms", "trainshards"):
        compileall.compile_dir(package, quiet=1)
    cores = sorted(os.sched_getaffinity(0))
    print(f"{platform.platform()}, Python {platform.python_version()}")
    for name in flags.names or NAMES:
        os.sched_setaffinity(0, cores if name in ("workers", "compressed") else cores[:2])
        print(f"\n## {name}, on {len(os.sched_getaffinity(0))} cores")
        bench = Bench(flags.folder.resolve(), flags.runs, flags.scale)
        importlib.import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    main()
