"""Small corpora whose documents can be told apart, as text and as ids."""

import random

from tests.support.inputs import write_jsonl
from tests.support.jobs import run

EOD = 50256
_WORDS = ["red", "green", "blue", "naïve", "中文", "x = 1\n", "🙂", "  "]


def texts(count, first=0, longest=30):
    chance = random.Random(first)
    return [
        f"Page {n}: " + " ".join(chance.choices(_WORDS, k=chance.randint(1, longest)))
        for n in range(first, first + count)
    ]


def write_texts(path, documents):
    return write_jsonl(path, [{"text": text} for text in documents])


def documents(count, first=0, longest=30):
    """Each starts with its number, and none holds an EOD or a 0 elsewhere."""
    chance = random.Random(first)
    return [
        [n, *chance.choices(range(1, 50_000), k=chance.randint(1, longest))]
        for n in range(first, first + count)
    ]


def write_ids(path, rows):
    return write_jsonl(path, [{"tokens": row} for row in rows])


def corpus(folder, rows, **flags):
    """An output of lm_corpus, made without a tokenizer."""
    source = write_ids(folder.with_name(f"{folder.name}.jsonl"), rows)
    run("lm_corpus", input=source, output=folder, **{"format": "parquet", "eod_id": EOD} | flags)
    return folder


def sequences_in(rows):
    """By `seq_lengths`."""
    found = []
    for row in rows:
        ids = list(map(int, row["input_ids"]))
        for length in map(int, row["seq_lengths"]):
            found.append(ids[:length])
            ids = ids[length:]
        assert set(ids) <= {EOD}
    return found
