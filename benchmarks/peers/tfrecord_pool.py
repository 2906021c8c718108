"""The method of MindSpore's TFRecord script, with a pool of 2: FOLDER OUTPUT."""

import itertools
import multiprocessing
import sys
from pathlib import Path

import mindspore.dataset as ds
from mindspore.mindrecord import FileWriter


def convert(path: Path) -> None:
    rows = ds.TFRecordDataset(str(path), shuffle=False).create_dict_iterator(1, output_numpy=True)
    writer = FileWriter(f"{sys.argv[2]}/{path.stem}.mindrecord")
    first = next(rows)
    writer.add_schema({name: {"type": a.dtype.name, "shape": [-1]} for name, a in first.items()})
    rest = itertools.chain([first], rows)
    while batch := list(itertools.islice(rest, 2000)):
        writer.write_raw_data(batch)
    writer.commit()


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(convert, sorted(Path(sys.argv[1]).iterdir()), 1)
