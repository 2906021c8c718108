"""JSON Lines of source code to Megatron files."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.corpus import BERT, GPT2, source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, plain_copy

SIZE = 200e6
# The peers take these for special tokens, and we keep them as text.
SPECIAL = re.compile(r"<\|endoftext\|>|\[(CLS|SEP|PAD|UNK|MASK)\]")


def make_corpus(folder: Path, size: float, copies: int = 1) -> None:
    """In two even files, because datatrove cannot split one."""
    texts = (SPECIAL.sub("special", text) for text in source_files(size))
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    ends = np.cumsum(list(map(len, lines)))
    middle = int(np.searchsorted(ends, ends[-1] // 2))
    folder.mkdir()
    for number, half in enumerate((lines[:middle], lines[middle:])):
        with open(folder / f"{number}.jsonl", "w") as file:
            file.writelines(half * copies)


def ids_in(folder: Path) -> bytes:
    if pairs := sorted(folder.rglob("*.bin")):
        return b"".join(path.read_bytes() for path in pairs)
    tables = (pa.ipc.open_stream(path).read_all() for path in sorted(folder.glob("ids*.arrow")))
    return b"".join(t["input_ids"].combine_chunks().flatten().to_numpy().tobytes() for t in tables)


def job_on(corpus: Path, tokenizer: str) -> list[object]:
    flags = ("--tokenizer", tokenizer, "--format", "megatron", "--append_eod")
    return ours("lm_corpus", "--input", corpus, *flags)


def run(bench: Bench) -> None:
    python, size = bench.peers_python(), SIZE * bench.scale
    for name, end, amount in ((GPT2, "<|endoftext|>", size), (BERT, "[SEP]", size / 4)):
        corpus = bench.data(f"code-{amount:.0f}", lambda path, n=amount: make_corpus(path, n))
        job = Contestant("beam-jobs", job_on(corpus, name))
        peers = [
            Contestant(tool, peer("tokenize_corpus", tool, corpus, name, end, OUT, python=python))
            for tool in ("datatrove", "datasets")
        ]
        copy = plain_copy(corpus, bench)
        bench.race(f"{amount / 1e6:.0f} MB of code, {name}", job, *peers, copy)
        for other in peers:
            agree(f"{other.name} gives the same ids", ids_in(other.output) == ids_in(job.output))
    tenfold = bench.data(f"code-{size:.0f}-x10", lambda path: make_corpus(path, size, 10))
    bench.race("Memory at ten copies of the input", Contestant("beam-jobs", job_on(tenfold, GPT2)))
