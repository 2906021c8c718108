"""The main job: an LMDB of code tokens to MindRecord rows of 2,049 ids."""

import itertools
import pickle
from dataclasses import replace
from pathlib import Path

import fastokens
import lmdb
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.corpus import GPT2, source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, plain_copy
from benchmarks.harness import mindspore_digest as digest

ROWS = 200_000
SHORTEST, LONGEST = 64, 2560


def make_database(path: Path, rows: int, as_lists: bool) -> None:
    """Cuts the code's tokens into rows of seeded lengths: a fifth are cut, and the rest padded."""
    tokenizer = fastokens.Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    lengths = np.random.default_rng(0).integers(SHORTEST, LONGEST, rows)
    texts, tokens = source_files(float("inf")), np.empty(0, np.int64)
    with lmdb.open(str(path), map_size=2**36) as database, database.begin(write=True) as writer:
        for key, length in enumerate(lengths):
            while len(tokens) < length:
                ids = tokenizer.encode_batch_flat(list(itertools.islice(texts, 50)))[0]
                tokens = np.concatenate([tokens, np.frombuffer(ids, np.uint32)])
            row, tokens = tokens[:length], tokens[length:]
            writer.put(b"%d" % key, pickle.dumps((row.tolist() if as_lists else row,)))
        writer.put(b"length", b"%d" % rows)


def database_for(bench: Bench, kind: str) -> Path:
    rows = round(ROWS * bench.scale)
    return bench.data(
        f"{kind}-{rows}.lmdb", lambda path: make_database(path, rows, kind == "lists")
    )


def run(bench: Bench) -> None:
    rows = round(ROWS * bench.scale)
    for kind in ("arrays", "lists"):
        if kind == "lists":
            bench = replace(bench, runs=min(3, bench.runs))
        database = database_for(bench, kind)
        job = Contestant("beam-jobs", ours("codegeex", "--code_data", database))
        best = Contestant(
            "best FileWriter loop, 2 processes", peer("filewriter", "best", database, OUT, rows)
        )
        original = Contestant(
            "a FileWriter call per row",
            peer("filewriter", "per_row", database, OUT, rows // 10),
            share=0.1,
            startup=Contestant("start-up", peer("filewriter", "per_row", database, OUT, 1)),
        )
        copy = plain_copy(database, bench)
        shuffled = Contestant("beam-jobs --shuffle", [*job.command, "--shuffle"])
        tenth = Contestant(
            "beam-jobs on a tenth of the rows",
            ours("codegeex", "--code_data", database, "--limit", rows // 10),
        )
        bench.race(
            f"{rows:,} rows, pickled as {kind}",
            job,
            best,
            original,
            copy,
            tenth,
            *[shuffled] * (kind == "arrays"),
        )
        agree("MindSpore reads the same rows", digest(job.output) == digest(best.output))
        agree("the original's rows are ours", digest(tenth.output) == digest(original.output))
        sizes = [sum(f.stat().st_size for f in c.output.rglob("*.*")) / 1e6 for c in (job, best)]
        agree(
            f"our {sizes[0]:.0f} MB are no more than FileWriter's {sizes[1]:.0f}",
            sizes[0] <= sizes[1],
        )
    bench.race("The built-in sample", Contestant("beam-jobs", ours("codegeex")))
