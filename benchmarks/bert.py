"""BERT's pre-training rows, with the defaults of its script."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np

import trainshards
from benchmarks.corpus import BERT, real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, scaled

MEGABYTES, LARGER = 128, 3
PEER_SHARE = 1 / 64  # for each of its processes
ROWS_COMPARED = 50_000


def real_documents() -> list[str]:
    """Wikipedia's articles and web pages, with a sentence to a line."""
    texts = [
        " ".join(paragraph["context"] for paragraph in article["paragraphs"])
        for name in ("xquad.en.json", "squad2-dev-half.json")
        for article in json.loads(real_data(f"squad/{name}").read_bytes())["data"]
    ]
    pages = real_data("text/c4_demo.jsonl").read_bytes().splitlines()
    texts += [json.loads(page)["text"] for page in pages]
    return [re.sub(r"(?<=[.!?]) ", "\n", " ".join(text.split())) for text in texts]


def write_text(path: Path, size: float, first_copy: int = 0) -> None:
    """In each copy of the documents, the words that occur once end with the copy's number."""
    documents = [re.split(r"([ \n])", document) for document in real_documents()]
    uses = Counter(word for document in documents for word in document)
    with path.open("wb") as file:
        number = first_copy * len(documents)
        while file.tell() < size:
            copy, index = divmod(number, len(documents))
            # A stride mixes the sources, so that a part of the file is like the whole.
            words = documents[index * 7919 % len(documents)]
            text = "".join(f"{word}{copy}" if uses[word] == 1 else word for word in words)
            file.write(f"{text}\n\n".encode())
            number += 1


def make_files(folder: Path, size: float) -> None:
    from huggingface_hub import hf_hub_download

    for name in ("part", "least"):
        (folder / name).mkdir(parents=True)
    shutil.copyfile(hf_hub_download(BERT, "vocab.txt"), folder / "vocab.txt")
    write_text(folder / "all.txt", size)
    write_text(folder / "larger.txt", size * LARGER)
    for half in range(2):
        write_text(folder / f"part/{half}.txt", size * PEER_SHARE, first_copy=10 + half)
        (folder / f"least/{half}.txt").write_text("One.\nTwo.\n\nThree.\n")


def means(folder: Path) -> np.ndarray:
    """Of a row's length, its predictions and its label."""
    rows = trainshards.open(folder)[:ROWS_COMPARED]
    names = ("input_mask", "masked_lm_weights", "next_sentence_labels")
    return np.array([np.sum(rows[name], axis=1).mean() for name in names])


def run(bench: Bench) -> None:
    size = MEGABYTES * bench.scale
    data = bench.data(f"bert-{size:g}", lambda path: make_files(path, size * 1e6))
    vocabulary, whole = data / "vocab.txt", data / "all.txt"

    def job(name: str, path: Path, *flags: object) -> Contestant:
        return Contestant(name, ours("bert", "--input", path, "--vocab_file", vocabulary, *flags))

    def original(name: str, files: str) -> Contestant:
        part, least = data / "part", data / "least"
        share = sum(path.stat().st_size for path in part.glob(files)) / whole.stat().st_size
        return scaled(
            name,
            lambda folder: peer("bert_rows", vocabulary, OUT, *sorted(folder.glob(files))),
            share,
            part,
            least,
        )

    tfrecord = job("beam-jobs, TFRecord", whole, "--format", "tfrecord")
    mindrecord = job("beam-jobs, MindRecord, whole words", whole, "--do_whole_word_mask")
    alone = original("a row at a time in Python, 1 process, as the script runs", "0.txt")
    halves = original("the same, with half of the text for each of 2 processes", "*.txt")
    bench.race(
        f"{size:g} MB of English, 10 passes, rows of 128", tfrecord, alone, halves, mindrecord
    )
    mine, theirs = means(tfrecord.output), means(halves.output)
    agree(
        f"a row's mean length, predictions and label, {mine.round(2)}, are within 3% of the "
        f"peer's, {theirs.round(2)}",
        np.allclose(mine, theirs, rtol=0.03),
    )

    larger = job("beam-jobs, TFRecord", data / "larger.txt", "--format", "tfrecord")
    Bench(bench.folder, 1, bench.scale).race(f"{LARGER} times the text, for its memory", larger)
    growth = larger.peak_bytes / tfrecord.peak_bytes
    # A trial on less data does not fill its chunks.
    agree(f"memory grows {growth:.2f} times", growth < 1.5 or bench.scale < 1)
