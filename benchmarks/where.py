"""What --where costs on JSON Lines, beside a script that does only the filtering."""

import functools
import itertools
import json
import random
from pathlib import Path

from benchmarks.corpus import GPT2, source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer

_FILES = 8


def scored(size: float, length: int, folder: Path) -> None:
    """Cuts source code into records of `length` characters, of which 40% score under 3."""
    folder.mkdir()
    chance, text = random.Random(0), "".join(source_files(size))
    starts = range(0, len(text), length)
    for number in range(_FILES):
        with open(folder / f"{number}.jsonl", "w") as file:
            for start in itertools.islice(starts, number, None, _FILES):
                record = {"id": start, "text": text[start : start + length]}
                print(json.dumps(record | {"score": round(chance.uniform(1, 6), 3)}), file=file)


def lines_in(folder: Path) -> list[bytes]:
    files = sorted(folder.glob("*.jsonl"))
    return [line for file in files for line in file.read_bytes().splitlines()]


def run(bench: Bench) -> None:
    where = ("--where", "score >= 3")
    for length in (4000, 300):
        make = functools.partial(scored, 3e8 * bench.scale, length)
        folder = bench.data(f"scored-{length}-{bench.scale}", make)
        tokenizing = ("--input", folder, "--tokenizer", GPT2, "--format", "megatron")
        bench.race(
            f"Records of {length} characters",
            Contestant("clean --where", ours("clean", "--input", folder, *where)),
            Contestant("orjson on every core", peer("filter_lines", folder, OUT)),
            Contestant("clean", ours("clean", "--input", folder)),
            Contestant("lm_corpus --where", ours("lm_corpus", *tokenizing, *where)),
            Contestant("lm_corpus", ours("lm_corpus", *tokenizing)),
        )
        kept = lines_in(bench.output_of(0) / "train"), lines_in(bench.output_of(1))
        agree("both keep the same lines, so precision and recall are 1", kept[0] == kept[1])
