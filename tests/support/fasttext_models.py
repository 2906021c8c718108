"""Writes tiny fastText classifiers with set weights, since the library that trains is large."""

import struct

import numpy as np


def write_model(path, words_by_label, kind=3):
    """Each word is a vote for its label. `kind` 2 marks a model of word vectors."""
    labels = list(words_by_label)
    words = [word for own in words_by_label.values() for word in own]
    votes = np.repeat(np.eye(len(labels)), list(map(len, words_by_label.values())), axis=0)
    entries = [*((word, 0) for word in words), *((f"__label__{label}", 1) for label in labels)]
    parts = [
        struct.pack("<2i12id", 793712314, 12, len(labels), 5, 5, 1, 5, 1, 3, kind, 0, 0, 0, 100, 0),
        struct.pack("<3i2q", len(entries), len(words), len(labels), len(entries), -1),
        *(word.encode() + struct.pack("<xqb", 1, is_label) for word, is_label in entries),
    ]
    for matrix in (votes, 4 * np.eye(len(labels))):
        parts += [struct.pack("<?2q", False, *matrix.shape), matrix.astype("<f4").tobytes()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(parts))
    return path
