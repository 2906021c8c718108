"""Prints the count and a digest of the rows that MindDataset reads under a folder."""

import hashlib
import sys
from pathlib import Path

import mindspore.dataset as ds

if __name__ == "__main__":
    files = sorted(map(str, Path(sys.argv[1]).rglob("*.mindrecord")))
    rows, digest = 0, hashlib.sha256()
    for row in ds.MindDataset(files, shuffle=False).create_dict_iterator(1, output_numpy=True):
        rows += 1
        for name, value in sorted(row.items()):
            digest.update(f"{name}{value.dtype}{value.shape}".encode() + value.tobytes())
    print(rows, digest.hexdigest())
