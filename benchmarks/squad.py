"""SQuAD features at 384 and 128, with BERT's tokenizer."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import trainshards
from benchmarks.corpus import BERT, real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, plain_copy, scaled

COPIES, SLOW_COPIES, FAST_COPIES = 22, 1, 5
WORD = re.compile(r"[A-Za-z]{4,}")


def copy_of(paragraphs: list[dict[str, Any]], number: int) -> Iterator[dict[str, Any]]:
    """Each rare word gets another last letter, so that new words keep coming as in real text."""
    uses = Counter(word for one in paragraphs for word in WORD.findall(one["context"]))

    def changed(text: str) -> str:
        return WORD.sub(
            lambda m: m[0][:-1] + chr(ord("a") + number) if uses[m[0]] <= 2 else m[0], text
        )

    for paragraph in paragraphs:
        context = changed(paragraph["context"])
        qas = [
            one
            | {
                "id": f"{number}-{one['id']}",
                "question": f"{number}. {changed(one['question'])}",
                "answers": [
                    a | {"text": context[a["answer_start"] :][: len(a["text"])]}
                    for a in one["answers"][:1]
                ],
            }
            for one in paragraph["qas"]
        ]
        yield {"context": context, "qas": qas}


def make_files(folder: Path, copies: int) -> None:
    articles = json.loads(real_data("squad/squad2-dev-half.json").read_text())["data"]
    real = [paragraph for article in articles for paragraph in article["paragraphs"]]
    everything = [one for number in range(copies) for one in copy_of(real, number)]
    folder.mkdir()
    sizes = {
        "all": copies * len(real),
        "slow": SLOW_COPIES * len(real),
        "fast": FAST_COPIES * len(real),
        "least": 1,
    }
    for name, size in sizes.items():
        paragraphs = everything[:size]
        (folder / f"{name}.json").write_text(
            json.dumps({"data": [{"title": "", "paragraphs": paragraphs}]})
        )
        flat = (
            {"id": one["id"], "question": one["question"], "context": paragraph["context"]}
            | {
                "answers": {
                    key: [a[key] for a in one["answers"]] for key in ("text", "answer_start")
                }
            }
            for paragraph in paragraphs
            for one in paragraph["qas"]
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in flat))


def run(bench: Bench) -> None:
    copies = max(FAST_COPIES, round(COPIES * bench.scale))
    data, python = (
        bench.data(f"squad-{copies}", lambda path: make_files(path, copies)),
        bench.peers_python(),
    )
    job = Contestant(
        "beam-jobs",
        ours("squad", "--input", data / "all.json", "--tokenizer", BERT, "--max_seq_length", 384),
    )
    reference = ["env", f"PYTHONPATH={sys.prefix}/transformers4", "USE_TF=0"]
    slow = scaled(
        "transformers 4.57, 2 threads",
        lambda path: [*reference, *peer("squad_features", "slow", path, BERT, OUT)],
        SLOW_COPIES / copies,
        data / "slow.json",
        data / "least.json",
    )
    fast = scaled(
        "the fast tokenizer under datasets.map, 2 processes",
        lambda path: peer("squad_features", "fast", path, BERT, OUT, python=python),
        FAST_COPIES / copies,
        data / "fast.jsonl",
        data / "least.jsonl",
    )
    bench.race(
        f"{copies} differing copies of 6,078 questions",
        job,
        slow,
        fast,
        plain_copy(data / "all.json", bench),
    )
    theirs, rows = np.load(slow.output / "input_ids.npy"), trainshards.open(job.output)
    agree(
        "transformers gives the same ids", np.array_equal(rows[: len(theirs)]["input_ids"], theirs)
    )
    # The recipe's stride is an overlap, so only each question's first window is the same.
    table = pa.ipc.open_stream(min(fast.output.glob("rows*.arrow"))).read_all().slice(0, 2000)
    known = {ids.tobytes() for ids in rows[:4000]["input_ids"]}
    firsts = np.unique(table["example"].to_numpy(), return_index=True)[1]
    windows = np.array(table["input_ids"].to_pylist(), np.int32)[firsts]
    agree("the recipe gives the same first windows", all(ids.tobytes() in known for ids in windows))
