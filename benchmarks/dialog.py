"""Dialog rows with T5's tokenizer."""

import json
import random
from collections import Counter
from pathlib import Path

import pyarrow as pa

import trainshards
from benchmarks.corpus import T5, real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, plain_copy, scaled

COPIES, PEER_SHARE = 100, 0.1


def make_files(folder: Path, copies: int) -> None:
    """Every text starts with its copy's number, and each rare word ends with it."""
    real = list(
        map(json.loads, real_data("dialog/topicalchat_valid_freq.jsonl").read_text().splitlines())
    )
    texts = {text for row in real for text in (*row["context"], row["knowledge"], row["target"])}
    uses = Counter(word for text in texts for word in text.split(" "))
    lines = []
    for number in range(copies):
        new = {
            text: " ".join(
                [f"{number}", *(w + f"{number}" * (uses[w] == 1) for w in text.split(" "))]
            )
            for text in texts
        }
        for row in real:
            changed = {name: new[row[name]] for name in ("knowledge", "target")}
            lines.append(json.dumps({"context": [new[t] for t in row["context"]]} | changed) + "\n")
    folder.mkdir()
    for order in ("conversation", "shuffled"):
        sizes = {"all": len(lines), "part": round(PEER_SHARE * len(lines)), "least": 2}
        for name, size in sizes.items():
            (folder / f"{order}-{name}.jsonl").write_text("".join(lines[:size]))
        random.Random(0).shuffle(lines)


def run(bench: Bench) -> None:
    copies, python = round(COPIES * bench.scale), bench.peers_python()
    data = bench.data(f"dialog-{copies}", lambda path: make_files(path, copies))
    for order in ("conversation", "shuffled"):
        whole, part, least = (data / f"{order}-{name}.jsonl" for name in ("all", "part", "least"))
        job = Contestant("beam-jobs", ours("dialog", "--input", whole, "--tokenizer", T5))
        original = scaled(
            "a tokenizer call per row under datasets.map, 2 processes",
            lambda path: peer("dialog_rows", path, T5, OUT, python=python),
            PEER_SHARE,
            part,
            least,
        )
        bench.race(
            f"{copies} differing copies of 2,023 rows, in {order} order",
            job,
            original,
            plain_copy(whole, bench),
        )
        theirs = pa.ipc.open_stream(min(original.output.glob("rows*.arrow"))).read_all().to_pylist()
        rows = trainshards.open(job.output).rows(range(len(theirs)))
        same = sum(
            {n: a.tolist() for n, a in row.items()} == other
            for row, other in zip(rows, theirs, strict=True)
        )
        agree(f"{same:,} of the peer's first {len(theirs):,} rows are ours", same == len(theirs))
