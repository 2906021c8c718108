"""Megatron's .idx file: today's layout, and the earlier ones that share its extension."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array, offsets_of
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.shard_files import ShardFile

_MAGIC, _LEGACY_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
# Magic, version, type, its size, sequences, their dimensions, documents + 1.
_LEGACY_HEADER = struct.Struct("<8s6Q")
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_TYPES |= {9: "uint32", 10: "uint64"}  # fairseq's and PaddleNLP's
_CODES = {name: code for code, name in _TYPES.items()}
_FLOAT_CODES = (6, 7)


class Index(NamedTuple):
    """The content of an .idx file.

    `lengths` has the number of tokens in each sequence. `documents` has the number of each
    document's first sequence, and then the number of all sequences. A multimodal index `has_modes`.
    """

    dtype: np.dtype[Any]
    lengths: Array
    documents: Array
    has_modes: bool = False


def write_index(file: ShardFile, lengths: Sequence[Array], dtype: np.dtype[Any]) -> None:
    """Writes an index in which each document is one sequence.

    The lengths are int32, and come in parts. For short documents the index is half as large as
    the ids, so it is never made whole.
    """
    firsts = offsets_of(list(map(len, lengths))).tolist()
    file.write(_HEADER.pack(_MAGIC, 1, _CODES[dtype.name], firsts[-1], firsts[-1] + 1))
    for part in lengths:
        file.write(part)
    before = 0
    for part in lengths:
        offsets = before + offsets_of(part)
        file.write(offsets[:-1] * dtype.itemsize)
        before = offsets[-1]
    for first, stop in itertools.pairwise([*firsts, firsts[-1] + 1]):
        file.write(np.arange(first, stop, dtype="<i8"))


def token_bytes(head: bytes) -> int:
    """Reads the size of a token from the start of an index that we wrote."""
    return np.dtype(_TYPES[_HEADER.unpack_from(head)[2]]).itemsize


def read_index(path: str, data: Array) -> Index:
    """Parses an index. Raises DamagedFileError, or JobError if it is sound but not of token ids."""
    if len(data) >= _HEADER.size and bytes(data[:9]) == _MAGIC:
        return _mapped_index(path, data)
    if len(data) >= _LEGACY_HEADER.size and bytes(data[:8]) == _LEGACY_MAGIC:
        return _legacy_index(path, data)
    raise DamagedFileError.at(path, "it does not start like a Megatron index", 0)


def _mapped_index(path: str, data: Array) -> Index:
    """Parses today's layout, which `--dataset-impl mmap` introduced."""
    _, version, code, count, bounds = _HEADER.unpack_from(data.data)
    dtype, start = _token_type(path, version, code), _HEADER.size
    if len(data) == start - 8 + 12 * count:  # fairseq's has no documents
        start, bounds, modes = start - 8, 0, 0
    elif (modes := len(data) - (start + 12 * count + 8 * bounds)) not in (0, count):
        raise DamagedFileError.at(path, "its size disagrees with its counts", 18)
    lengths = np.frombuffer(data, "<i4", count, start).astype(np.int64)
    starts = np.frombuffer(data, "<i8", count, start + 4 * count)
    _check_starts(path, lengths, starts, dtype.itemsize)
    documents = np.frombuffer(data, "<i8", bounds, start + 12 * count)
    return Index(dtype, lengths, documents if bounds else np.arange(count + 1), bool(modes))


def _legacy_index(path: str, data: Array) -> Index:
    """Parses the layout that `--dataset-impl lazy` and `cached` wrote."""
    _, version, code, _, count, dimensions, bounds = _LEGACY_HEADER.unpack_from(data.data)
    dtype, start = _token_type(path, version, code), _LEGACY_HEADER.size
    arrays = 8 * (2 * (count + 1) + dimensions)
    if len(data) == start - 8 + arrays:
        raise JobError(
            f"{path} is the lazy index of fairseq or TorchNet, whose ids may be stored one too "
            "high.\nWrite it again with fairseq-preprocess --dataset-impl mmap."
        )
    if len(data) != start + arrays + 8 * bounds:
        raise DamagedFileError.at(path, "its size disagrees with its counts", 32)
    if dimensions != count:
        raise JobError(
            f"{path} is a legacy Megatron index of arrays with several dimensions.\n"
            "Only sequences of token ids are read, so write each array as a flat one."
        )
    numbers = np.frombuffer(data, "<i8", offset=start)
    starts, lengths = numbers[count + 1 :][:count], numbers[2 * count + 2 :][:count]
    _check_starts(path, lengths, starts, 1)
    return Index(dtype, lengths, numbers[3 * count + 2 :])


def _token_type(path: str, version: int, code: int) -> np.dtype[Any]:
    if version != 1:
        raise JobError(
            f"{path} says that it is version {version} of Megatron's index, and only version 1 is "
            "read.\nWrite it again with Megatron's own builder."
        )
    if code in _FLOAT_CODES:
        raise JobError(
            f"{path} is a Megatron index of floats, and only token ids are read.\n"
            "Name the other pairs, or write this one with an integer type."
        )
    if code not in _TYPES:
        raise DamagedFileError.at(path, "its token type is unknown", 9)
    return np.dtype(_TYPES[code])


def _check_starts(path: str, lengths: Array, starts: Array, unit: int) -> None:
    if lengths.min(initial=0) < 0 or (starts != offsets_of(lengths)[:-1] * unit).any():
        raise DamagedFileError.at(path, "its lengths and offsets disagree")
