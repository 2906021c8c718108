"""LMDB to MindRecord through MindSpore's FileWriter: METHOD DATABASE OUTPUT ROWS."""

import multiprocessing
import pickle
import sys

import lmdb
import numpy as np
from mindspore.mindrecord import FileWriter

WIDTH, PAD = 2049, 50256
BATCH = 256  # the fastest of 64 to 10,000


def new_writer(path: str) -> FileWriter:
    writer = FileWriter(path, shard_num=1)
    writer.add_schema({"input_ids": {"type": "int64", "shape": [-1]}}, "code")
    return writer


def per_row(database: str, output: str, rows: int) -> None:
    """The method of CodeGeeX's script, without its printing."""
    writer = new_writer(f"{output}/0.mindrecord")
    environment = lmdb.open(database, readonly=True, lock=False, readahead=False)
    for key in range(rows):
        with environment.begin() as reader:
            ids = pickle.loads(reader.get(b"%d" % key))[0][:WIDTH]
        row = np.concatenate([ids, np.full(WIDTH - len(ids), float(PAD))])
        writer.write_raw_data([{"input_ids": row.astype(np.int64)}])
    writer.commit()


def write_batches(database: str, path: str, keys: range) -> None:
    writer = new_writer(path)
    with lmdb.open(database, readonly=True, lock=False).begin(buffers=True) as reader:
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            matrix = np.full((len(batch), WIDTH), PAD, np.int64)
            for row, key in zip(matrix, batch, strict=True):
                ids = pickle.loads(reader.get(b"%d" % key))[0][:WIDTH]
                row[: len(ids)] = ids
            writer.write_raw_data([{"input_ids": row} for row in matrix])
    writer.commit()


def best(database: str, output: str, rows: int) -> None:
    """Imports MindSpore once, and forks a writer for each half."""
    halves = [range(rows // 2), range(rows // 2, rows)]
    work = [(database, f"{output}/{n}.mindrecord", keys) for n, keys in enumerate(halves)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(write_batches, work)


if __name__ == "__main__":
    {"best": best, "per_row": per_row}[sys.argv[1]](sys.argv[2], sys.argv[3], int(sys.argv[4]))
