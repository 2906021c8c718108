"""Loads the compiled loops, and puts arrays into the forms that the loops take."""

import functools
import importlib
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np

from trainshards.core.arrays import Array, at_each_byte
from trainshards.kernels.build import SOURCES, compiled_name

NOT_COMPILED = (
    "The compiled loops are missing or out of date, so slower ones ran. "
    "Install beam-jobs again on a machine with a C compiler and Python's headers."
)
_LOOP_TYPES = (np.uint8, np.uint16, np.int32)


def _joined(names: Iterable[str]) -> SimpleNamespace:
    """Imports modules, and gives all their functions in one place, and their `files`."""
    modules = list(map(importlib.import_module, names))
    members = {name: value for module in modules for name, value in vars(module).items()}
    return SimpleNamespace(**members, files=[module.__file__ for module in modules])


compiled: SimpleNamespace | None
try:
    compiled = _joined(map(compiled_name, SOURCES))
except ImportError:
    compiled = None


@functools.cache
def interpreted() -> SimpleNamespace:
    """The loops as plain Python."""
    return _joined(f"trainshards.kernels.{source.stem}" for source in SOURCES)


def loops() -> SimpleNamespace:
    """The compiled loops if they are all there, and else their sources."""
    return compiled or interpreted()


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
    return at_each_byte(data, "<i8")
