"""`clean --dedup near` beside a script on rensa, and beside datatrove."""

import functools
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.bert import real_documents
from benchmarks.corpus import source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once, scaled
from benchmarks.lm_corpus import write_even_files
from tests.support.duplicates import nearest_kept

SIZE, JUDGED_SIZE, PEER_SHARE = 1e9, 1e7, 0.01


def prose(size: float) -> Iterator[str]:
    """Documents of real sentences in a random order, of 3 KB on average, as web pages are."""
    text = " ".join(" ".join(real_documents()).split())
    sentences = sorted({one for one in re.findall(r"[A-Z][^.!?]{30,300}\.", text) if one.isascii()})
    chance = random.Random(0)
    while size > 0:
        count = 2 + int(chance.expovariate(1 / 5))
        document = "\n".join(" ".join(chance.choices(sentences, k=4)) for _ in range(count))
        size -= len(document)
        yield document


def with_copies(texts: Iterable[str], share: float) -> Iterator[str]:
    """After that share of the texts, adds a recent one in which up to 6% of the words are new."""
    chance, recent = random.Random(0), list[str]()
    for text in texts:
        yield text
        recent[:] = [*recent[-500:], text]
        if chance.random() < share:
            words = chance.choice(recent).split(" ")
            for _ in range(int(len(words) * 0.06 * chance.random() ** 2)):
                words[chance.randrange(len(words))] = f"new{chance.randrange(10**6)}"
            yield " ".join(words)


def as_lines(texts: Iterable[str]) -> list[str]:
    return [json.dumps({"id": str(n), "text": text}) + "\n" for n, text in enumerate(texts)]


def make_input(folder: Path, texts: Callable[[float], Iterable[str]], size: float) -> None:
    write_even_files(folder / "all", lines := as_lines(texts(size)))
    write_even_files(folder / "part", lines[:: round(1 / PEER_SHARE)])
    write_even_files(folder / "least", as_lines(f"Page {n} has just six words." for n in range(4)))
    write_even_files(folder / "judged", as_lines(with_copies(texts(JUDGED_SIZE), 0.5)))


def inputs(bench: Bench) -> Iterator[tuple[str, Path]]:
    # No more source code than that is installed.
    for kind, texts, share in (("prose", prose, 1), ("code", source_files, 0.7)):
        size = SIZE * share * bench.scale
        make = functools.partial(make_input, texts=texts, size=size)
        yield f"{size / 1e6:,.0f} MB of {kind}", bench.data(f"dedup-{kind}-{size:.0f}", make)


def records_in(folder: Path) -> Iterator[dict[str, str]]:
    for path in sorted(folder.glob("*.jsonl")):
        yield from map(json.loads, path.read_bytes().splitlines())


def accuracy(source: Path, output: Path) -> tuple[float, float]:
    """Precision and recall by exact Jaccard, with each record judged against those that were kept.

    A drop is right if a kept record is 0.7 like it, and is due if an earlier one is 0.9 like it.
    """
    texts = [record["text"] for record in records_in(source)]
    kept = {int(record["id"]) for record in records_in(output)}
    nearest = nearest_kept(texts, kept)
    right = [max(nearest[n]) >= 0.7 for n in range(len(texts)) if n not in kept]
    due = [n not in kept for n, (earlier, _) in enumerate(nearest) if earlier >= 0.9]
    return sum(right) / len(right), sum(due) / len(due)


def run(bench: Bench) -> None:
    python = bench.peers_python()
    commands = {
        "beam-jobs": lambda source: ours("clean", "--input", source, "--dedup", "near"),
        "rensa": lambda source: peer("near_dedup", "rensa", source, OUT, python=python),
        "datatrove": lambda source: peer("near_dedup", "datatrove", source, OUT, python=python),
    }
    for title, data in inputs(bench):
        sizes = [sum(f.stat().st_size for f in (data / one).iterdir()) for one in ("part", "all")]
        slow = commands["datatrove"], sizes[0] / sizes[1], data / "part", data / "least"
        bench.race(
            f"Near duplicates in {title}",
            *(Contestant(name, commands[name](data / "all")) for name in ("beam-jobs", "rensa")),
            scaled("datatrove", *slow),
        )
        print("\n| | Precision | Recall |\n|---|---|---|")
        scores = {}
        for name, command in commands.items():
            output = run_once(command(data / "judged"), bench.output_of(0))
            shards = output / "train" if name == "beam-jobs" else output
            scores[name] = accuracy(data / "judged", shards)
            print(f"| {name} | {scores[name][0]:.2%} | {scores[name][1]:.2%} |")
        precision, recall = scores["beam-jobs"]
        agree(
            "no drop of ours is wrong, and 99% of those due are made",
            precision == 1 and recall >= 0.99,
        )
