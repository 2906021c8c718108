"""BERT's pre-training records, from TFRecord to MindRecord."""

import itertools
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.corpus import BERT, source_files
from benchmarks.harness import (
    OUT,
    Bench,
    Contestant,
    agree,
    mindspore_digest,
    ours,
    peer,
    plain_copy,
    run_once,
    scaled,
)
from trainshards.core.arrays import Ragged
from trainshards.core.columns import RAGGED, Column, make_table
from trainshards.formats.tfrecord.columns import encode_examples
from trainshards.formats.tfrecord.framing import framed

FILES, AT_ONCE = 8, 2500


def records(tokens: np.ndarray, count: int, width: int, random: np.random.Generator) -> bytes:
    """Stretches of real tokens. As in BERT's data, a tenth are short and 15% are masked."""
    places, masks = np.arange(width), 20 if width == 128 else 76
    lengths = np.where(random.random(count) < 0.1, random.integers(8, width, count), width)[:, None]
    is_real, is_masked = places < lengths, np.arange(masks) < lengths * 0.15
    ids = tokens[random.integers(len(tokens) - width, size=(count, 1)) + places] * is_real
    positions = np.sort(random.integers(1, lengths, (count, masks))) * is_masked
    arrays = {
        "input_ids": ids,
        "input_mask": is_real * 1,
        "segment_ids": (places > random.integers(2, lengths)) * is_real * 1,
        "next_sentence_labels": random.integers(2, size=(count, 1)),
        "masked_lm_positions": positions,
        "masked_lm_ids": np.take_along_axis(ids, positions, 1) * is_masked,
        "masked_lm_weights": is_masked.astype(np.float32),
    }
    columns = {
        Column(n, a.dtype.name, RAGGED): Ragged.from_matrix(a).to_arrow() for n, a in arrays.items()
    }
    return framed(encode_examples(make_table(columns), list(columns))).tobytes()


def make_files(folder: Path, count: int, width: int) -> None:
    encodings = Tokenizer.from_pretrained(BERT).encode_batch_fast(list(source_files(4e6)))
    tokens = np.array(list(itertools.chain.from_iterable(one.ids for one in encodings)))
    random, each = np.random.default_rng(0), count // FILES
    for name in ("all", "part", "least"):
        (folder / name).mkdir(parents=True)
    for number in range(FILES):
        with open(path := folder / f"all/{number}.tfrecord", "wb") as file:
            file.writelines(
                records(tokens, min(AT_ONCE, each - n), width, random)
                for n in range(0, each, AT_ONCE)
            )
        if number < 2:
            (folder / "part" / path.name).hardlink_to(path)
            (folder / "least" / path.name).write_bytes(records(tokens, 1, width, random))


def run(bench: Bench) -> None:
    for count, width in ((round(500_000 * bench.scale), 128), (round(100_000 * bench.scale), 512)):
        data = bench.data(
            f"bert-{count}-{width}", lambda path, n=count, w=width: make_files(path, n, w)
        )
        job = Contestant("beam-jobs", ours("tfrecord", "--input", data / "all"))
        original = scaled(
            "TFRecordDataset and FileWriter, a pool of 2",
            lambda path: peer("tfrecord_pool", path, OUT),
            2 / FILES,
            data / "part",
            data / "least",
        )
        bench.race(
            f"{count:,} BERT records of {width}", job, original, plain_copy(data / "all", bench)
        )
        part = run_once(ours("tfrecord", "--input", data / "part"), job.output)
        agree(
            "MindSpore reads the same rows",
            mindspore_digest(part) == mindspore_digest(original.output),
        )
