"""Conversations to packed rows with loss masks."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS, MAX_LENGTH = 100_000, 4096
EXCHANGES = (2, 3, 4)
THE_SAME = "the same ids and, but for a header's line end, labels"


def make_file(path: Path, count: int, exchanges: Iterable[int] = EXCHANGES) -> None:
    """Real questions and answers, drawn anew for each conversation.

    Every text starts with its conversation's number, and each rare word ends with a part of it.
    """
    alpaca = json.loads(real_data("chat/alpaca_en_demo.json").read_text())
    gsm8k = map(json.loads, real_data("chat/gsm8k_test.jsonl").read_text().splitlines())
    real = [(f"{one['instruction']}\n{one['input']}".strip(), one["output"]) for one in alpaca]
    real += [(one["question"], one["answer"]) for one in gsm8k]
    uses = Counter(word for pair in real for text in pair for word in text.split(" "))
    marked = [
        [" ".join(f"{w}\0" if uses[w] == 1 else w for w in text.split(" ")) for text in pair]
        for pair in real
    ]
    chance, sizes = random.Random(0), list(exchanges)
    with open(path, "w") as file:
        for number in range(count):
            ending = "".join(chr(ord("a") + int(digit)) for digit in str(number // 1000))
            messages = [
                {"role": role, "content": f"{number} " + text.replace("\0", ending)}
                for pair in chance.choices(marked, k=chance.choice(sizes))
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def job_on(source: Path, template: str, *flags: object) -> list[object]:
    template_file = real_data(f"chat/templates/{template}.jinja")
    return ours(
        "chat",
        "--input",
        source,
        "--tokenizer",
        TOKENIZER,
        "--chat_template",
        template_file,
        *flags,
    )


def sequences_in(batches: Iterable[pa.RecordBatch], trains_header: bool = False) -> Counter[bytes]:
    """A digest of each conversation's ids and labels, whichever row it was packed into."""
    found: Counter[bytes] = Counter()
    for batch in batches:
        ids, labels = (
            batch[name].flatten().to_numpy().astype(np.int32) for name in ("input_ids", "labels")
        )
        is_packed = "seq_lengths" in batch.schema.names
        lengths = batch["seq_lengths"].flatten() if is_packed else batch["labels"].value_lengths()
        if trains_header:  # TRL's marks for this template take in the line end before an answer
            labels[1:][labels[:-1] == -100] = -100
        for part in np.split(np.column_stack([ids, labels]), np.cumsum(lengths)[:-1]):
            found[hashlib.md5(part.tobytes()).digest()] += 1
    return found


def are_same(job: Contestant, other: Contestant, count: int) -> bool:
    """Compares our Parquet with the Arrow files of `datasets`, which the other has listed."""
    their_files = (other.output / "files").read_text().splitlines()
    theirs = sequences_in(
        (b for path in their_files for b in pa.ipc.open_stream(path)), trains_header=True
    )
    our_files = map(pq.ParquetFile, job.output.glob("train/*"))
    own = sequences_in(batch for file in our_files for batch in file.iter_batches(256))
    return own == theirs and own.total() == count


def run(bench: Bench) -> None:
    def data(count: int, exchanges: tuple[int, ...] = EXCHANGES) -> Path:
        name = f"chats-{count}-{max(exchanges)}.jsonl"
        return bench.data(name, lambda path: make_file(path, count, exchanges))

    count, packed = (
        round(CONVERSATIONS * bench.scale),
        ("--fit", "pack", "--max_length", MAX_LENGTH),
    )
    job = Contestant("beam-jobs", job_on(data(count), "qwen2_5", "--for", "trl", *packed))
    marked = real_data("chat/templates/qwen2_5_training.jinja")
    trl = Contestant(
        "TRL, 2 processes", peer("trl_prepare", data(count), TOKENIZER, marked, MAX_LENGTH, OUT)
    )
    bench.race(f"{count:,} conversations, {data(count).stat().st_size / 1e6:.0f} MB", job, trl)
    agree(f"TRL gives {THE_SAME}", are_same(job, trl, count))

    bench.race(
        "Memory at five times the input",
        Contestant("beam-jobs", job_on(data(5 * count), "qwen2_5", *packed)),
    )
    turns = count // 2
    bench.race(
        f"{turns:,} exchanges, in conversations of several lengths",
        *(
            Contestant(f"{size} to each", job_on(data(turns // size, (size,)), "qwen2_5"))
            for size in (2, 200, 2000)
        ),
    )
