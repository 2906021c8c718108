"""Time and memory of `clean --dedup near` on the inputs that break other tools, at two sizes."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Contestant, agree, ours

PAGE = " ".join(f"word{n}" for n in range(160))


def random_words(records: int, words: int) -> Iterator[str]:
    chance, vocabulary = (
        np.random.default_rng(0),
        np.array([f"w{n}" for n in range(50_000)], object),
    )
    for start in range(0, records, 10_000):
        drawn = chance.integers(len(vocabulary), size=(min(10_000, records - start), words))
        yield from map(" ".join, vocabulary[drawn].tolist())


# For each kind: its records at the full size, their texts, and how many of them stay.
KINDS = {
    "short records": (10_000_000, lambda n: random_words(n, 10), lambda n: n),
    "copies of one page": (1_000_000, lambda n: [PAGE] * n, lambda n: 1),
    "near copies of one page": (
        1_000_000,
        lambda n: (f"{PAGE} {k}" for k in range(n)),
        lambda n: 1,
    ),
    "records on one template": (
        1_000_000,
        lambda n: (f"{PAGE} {own}" for own in random_words(n, 40)),
        lambda n: n,
    ),
}


def run(bench: Bench) -> None:
    for kind, (most, texts, kept) in KINDS.items():
        counts, contestants = [int(most * bench.scale * share) for share in (0.25, 1)], []
        for count in counts:

            def write(path: Path) -> None:
                with path.open("w") as file:
                    file.writelines(f'{{"text": "{text}"}}\n' for text in texts(count))  # noqa: B023

            source = bench.data(f"{kind.replace(' ', '-')}-{count}.jsonl", write)
            flags = "--input", source, "--dedup", "near", "--max_drop_fraction", 1
            contestants.append(Contestant(f"{count:,}", ours("clean", *flags)))
        bench.race(kind.capitalize(), *contestants)
        manifests = (json.loads((one.output / "manifest.json").read_text()) for one in contestants)
        written = [manifest["counts"]["rows_written"] for manifest in manifests]
        agree(f"{written[-1]:,} stay, as they should", written == list(map(kept, counts)))
