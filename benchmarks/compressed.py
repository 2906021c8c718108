"""How more workers help with a single compressed file."""

import gzip
import shutil
from pathlib import Path

from benchmarks.corpus import GPT2
from benchmarks.harness import Bench, ours
from benchmarks.lm_corpus import large_corpus
from benchmarks.workers import race


def pack(files: list[Path], path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=3) as packed:
        for file in files:
            with open(file, "rb") as content:
                shutil.copyfileobj(content, packed)


def run(bench: Bench) -> None:
    files = sorted(large_corpus(bench).iterdir())[:6]
    packed = bench.data(f"code-{bench.scale}.jsonl.gz", lambda path: pack(files, path))
    flags = ("--tokenizer", GPT2, "--format", "megatron")
    race(bench, "One gzip file", ours("lm_corpus", "--input", packed, *flags))
    race(bench, "The same text in plain files", ours("lm_corpus", "--input", *files, *flags))
