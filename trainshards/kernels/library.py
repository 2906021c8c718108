"""Loads the compiled loops, and puts arrays into the forms that the loops take."""

import importlib
from types import ModuleType

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels.build import compiled_name

NOT_COMPILED = (
    "The compiled loops are missing or out of date, so slower ones ran. "
    "Install beam-jobs again on a machine with a C compiler and Python's headers."
)
_LOOP_TYPES = (np.uint8, np.uint16, np.int32)

compiled: ModuleType | None
try:
    compiled = importlib.import_module(compiled_name())
except ImportError:
    compiled = None


def loops() -> ModuleType:
    """The compiled loops.py if there is one, and else loops.py itself."""
    return compiled or importlib.import_module("trainshards.kernels.loops")


def integers(values: Array) -> memoryview:
    """Integers or booleans, in the narrowest of the types for which the loops are compiled.

    Loops get memoryviews, whose elements are Python's integers if the loop is not compiled. Those
    of an array would be NumPy's, which are slower and overflow.
    """
    dtype = next((dtype for dtype in _LOOP_TYPES if np.can_cast(values.dtype, dtype)), np.int64)
    return np.require(values, dtype, ["C_CONTIGUOUS", "ALIGNED"]).data


def indices(numbers: Array) -> memoryview:
    """Offsets or positions, as int64."""
    return np.ascontiguousarray(numbers, np.int64).data


def words_of(data: Array) -> Array:
    """A view of bytes whose element i is `data[i:i + 8]`, as a little-endian integer."""
    return np.ndarray(max(0, len(data) - 7), "<i8", data.data, strides=(1,))
