"""A small input for each job, with enough ballast to be cut into several portions."""

import pyarrow.parquet as pq

from tests.support.chats import template_file
from tests.support.corpora import corpus
from tests.support.examples import write_by_hand
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl
from tests.support.outputs import contents_of, manifest_of
from tests.support.tokenizers import BERT, GPT2

RECORDS = 64


def flags_for(job, folder, ballast=0):
    """Writes the input under `folder`."""
    ballast *= 10 if job == "bert" else 1  # whose portions are always large
    numbers, extra = range(RECORDS), {"ballast": "x" * ballast}
    if job == "codegeex" and not ballast:
        folder.mkdir(parents=True)
        return {"input": codegeex_lmdb(folder / "db", token_rows(RECORDS)), "seq_length": 15}
    if job == "mix":
        rows = [[number] * (2 + ballast // 2) for number in range(1000, 1000 + RECORDS)]
        return {"input": corpus(folder / "rows", rows, format="megatron"), "weights": 1}
    if job == "tfrecord":
        path = write_by_hand(folder / "data", [{"ids": [n, 1], **extra} for n in numbers])
        return {"input": path, "columns": "ids"}
    record, flags = {
        # Packing would keep so small an input in one portion.
        "codegeex": (
            lambda n: {"text": f"x = {n}"},
            {"seq_length": 15, "tokenizer": GPT2, "fit": "pad"},
        ),
        "lm_corpus": (lambda n: {"text": f"Page {n}."}, {"tokenizer": GPT2}),
        "clean": (lambda n: {"text": f"Page {n}."}, {}),
        "finetune": (
            lambda n: {"context": f"{n} + 1", "completion": f"{n + 1}"},
            {"tokenizer": GPT2},
        ),
        "dialog": (
            lambda n: {"context": [f"After {n}?"], "target": f"{n + 1}"},
            {"tokenizer": BERT},
        ),
        "chat": (
            lambda n: {"prompt": f"After {n}?", "completion": f"{n + 1}"},
            {
                "tokenizer": GPT2,
                "chat_template": template_file("plain"),
                "add_tokens": True,
                "ignore_fields": "ballast",
            },
        ),
        "bert": (lambda n: {"text": f"Page {n}.\nIt ends."}, {"tokenizer": BERT}),
        "convert": (lambda n: {"ids": [n]}, {"columns": "ids", "format": "megatron,lmdb"}),
        "squad": (
            lambda n: {
                "id": f"q{n}",
                "question": "Which?",
                "context": f"{n} it is.",
                "answers": {"text": [f"{n}"], "answer_start": [0]},
            },
            {"tokenizer": BERT},
        ),
    }[job]
    return {
        "input": write_jsonl(folder / "data.jsonl", [record(n) | extra for n in numbers])
    } | flags


def assert_same_shards(one, other):
    """The manifests, the recipes and the origins name different inputs."""
    for key in ("shards", "origins", "counts", "schema"):
        assert manifest_of(one)[key] == manifest_of(other)[key]
    assert _without_paths(one) == _without_paths(other)


def _without_paths(folder):
    origins = {
        f"origins/{path.name}": pq.read_table(path).drop_columns("source").to_pylist()
        for path in folder.glob("origins/*")
    }
    return contents_of(folder) | origins | {"manifest.json": b"", "recipe.yaml": b""}
