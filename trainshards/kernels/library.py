"""Loads the compiled kernels, and calls them. common.h has the rules that they follow."""

import ctypes
from pathlib import Path

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels import build

INVALID, TOO_NARROW = -1, -2
NOT_COMPILED = (
    "The compiled loops are missing or out of date, so slower ones ran. "
    "Install beam-jobs again on a machine with a C compiler."
)


def load(path: Path) -> ctypes.CDLL | None:
    """None if there is no such file, or if it is for another machine or from other sources."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    library.source_checksum.restype = ctypes.c_int64
    return library if library.source_checksum() == build.source_checksum() else None


compiled = load(build.FOLDER / f"{build.NAME}.abi3.so")


def call(name: str, *arguments: Array | bytes | int) -> int:
    """An array goes as its address and its size in bytes, and must be contiguous."""
    words: list[object] = []
    for argument in arguments:
        if isinstance(argument, int):
            words.append(ctypes.c_int64(argument))
        elif isinstance(argument, bytes):
            words += argument, ctypes.c_int64(len(argument))
        else:
            assert argument.flags.c_contiguous
            words += ctypes.c_void_p(argument.ctypes.data), ctypes.c_int64(argument.nbytes)
    function = getattr(compiled, name)
    function.restype = ctypes.c_int64
    return int(function(*words))


def typed(values: Array) -> tuple[Array, int]:
    """Integers or booleans as a kernel takes them: the array, and the kind of its elements."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return values, -values.itemsize if values.dtype.kind == "i" else values.itemsize


def indices(numbers: Array) -> Array:
    """Offsets, starts or sizes as a kernel takes them."""
    return np.ascontiguousarray(numbers, np.int64)
