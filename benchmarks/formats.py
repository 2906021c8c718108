"""The same packed rows in each format: their size, shuffled batches from them, and `mix`."""

import shutil
from pathlib import Path

import numpy as np

import trainshards
from benchmarks.corpus import GPT2
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once
from benchmarks.lm_corpus import make_corpus

SIZE = 250e6
FORMATS = ("megatron", "arrow", "parquet")
RACES = {
    "Indexing, the first epoch": ("indexing", 0),
    "Indexing, a later epoch": ("indexing", 1),
    "A DataLoader with PackedCollator, the first epoch": ("pytorch", 0),
}


def packed(bench: Bench, formats: str) -> Path:
    size = SIZE * bench.scale
    code = bench.data(f"code-{size:.0f}", lambda path: make_corpus(path, size))
    flags = ("--tokenizer", GPT2, "--fit", "pack", "--seq_length", 2048, "--format", formats)
    command = ours("lm_corpus", "--input", code, *flags)
    return bench.data(f"packed-{formats}-{bench.scale}", lambda path: run_once(command, path))


def read(bench: Bench) -> None:
    folder = packed(bench, ",".join(FORMATS))
    sizes = {f: sum(path.stat().st_size for path in (folder / f).glob("*/*")) for f in FORMATS}
    print("\n### Size\n\n| | Size | Ratio |\n|---|---|---|")
    for format, size in sizes.items():
        print(f"| {format} | {size / 1e6:.0f} MB | {size / sizes['megatron']:.2f} |")
    for title, (method, epoch) in RACES.items():
        readers = {format: (method, format) for format in FORMATS}
        if (method, epoch) == ("indexing", 0):
            readers["arrow, with datasets"] = ("hugging_face", "arrow")
        contestants = [
            Contestant(name, peer("read_format", *words, folder, epoch, OUT), times_itself=True)
            for name, words in readers.items()
        ]
        bench.race(title, *contestants)
        digests = {(one.output / "digest").read_text() for one in contestants}
        agree("all give the same batches", len(digests) == 1)


def mix(bench: Bench) -> None:
    contestants = []
    for format in ("mindrecord", "parquet"):
        first = packed(bench, format)
        second = bench.data(f"copy-{first.name}", lambda path, a=first: shutil.copytree(a, path))
        flags = ("--input", first, second, "--weights", 1, 1, "--format", format)
        contestants.append(Contestant(format, ours("mix", *flags)))
    bench.race("mix of two outputs", *contestants)
    one, other = (trainshards.open(contestant.output) for contestant in contestants)
    parts = (slice(start, start + 1024) for start in range(0, max(len(one), len(other)), 1024))
    are_equal = (np.array_equal(one[part]["input_ids"], other[part]["input_ids"]) for part in parts)
    agree("both have the same rows", all(are_equal))


def run(bench: Bench) -> None:
    read(bench)
    mix(bench)
