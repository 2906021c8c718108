"""Inert stand-ins for the few names that a pickled array or tensor refers to."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.errors import BadRecordError

_TORCH_STORAGES = {
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "b1",
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
}


@dataclass(frozen=True)
class Payload:
    """Bytes from a pickle. `start` is their offset in it, if they stood there as they are."""

    content: bytes
    start: int | None = None


@dataclass(frozen=True)
class Name:
    """An allowed function or class that a pickle names. It is never imported."""

    name: str


@dataclass
class Dtype:
    """Stands in for `numpy.dtype`, and stays unchecked until `resolve`."""

    code: str
    byte_order: str = "|"

    def set_state(self, state: tuple[Any, ...]) -> None:
        """Takes only the byte order from the state that NumPy pickled."""
        self.byte_order = _text(state[1])

    def resolve(self) -> np.dtype[Any]:
        """Raises BadRecordError unless the type is a boolean, an integer or a float."""
        if not re.fullmatch(r"[<>|=][biuf][1248]", self.byte_order + self.code):
            raise BadRecordError("the array does not hold numbers")
        return np.dtype(self.byte_order + self.code)


@dataclass
class PickledArray:
    """Stands in for a NumPy array.

    It stays unchecked until `resolve`, so that a field which nobody reads can hold anything.
    """

    dtype: Any = None
    shape: Any = None
    payload: Any = None
    order: Any = "C"

    def set_state(self, state: tuple[Any, ...]) -> None:
        """Takes the tuple that `ndarray.__setstate__` would get."""
        _, self.shape, self.dtype, is_fortran, self.payload = state
        self.order = "F" if is_fortran is True else "C"

    def resolve(self) -> Array:
        """Views the payload as an array. Raises BadRecordError if the parts do not fit."""
        try:
            # Python 2 wrote bytes as a string.
            raw = _latin1(self.payload) if isinstance(self.payload, str) else self.payload
            dtype = Dtype.resolve(self.dtype)
            return np.frombuffer(raw.content, dtype).reshape(_sizes(self.shape), order=self.order)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise BadRecordError("the pickled array is malformed") from error


@dataclass(frozen=True)
class PickledTensor:
    """Stands in for a PyTorch tensor.

    `saved` is its storage as torch.save writes it: five pickles, a count, and the elements.
    """

    saved: Payload
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def resolve(self, evaluate: Callable[[bytes, int], tuple[Any, int]]) -> Array:
        """Views the storage as an array. `evaluate` gives a pickle's value and where it ends."""
        try:
            position, parts = 0, []
            for _ in range(5):
                part, position = evaluate(self.saved.content, position)
                parts.append(part)
            dtype = np.dtype(_TORCH_STORAGES[parts[3][1].name.removesuffix("Storage")])
            storage = np.frombuffer(self.saved.content, dtype, offset=position + 8)
            offset, *strides = (dtype.itemsize * n for n in _sizes((self.offset, *self.strides)))
            if math.prod(_sizes(self.shape)) > len(storage):
                raise ValueError("a tensor is larger than its storage")
            return np.ndarray(self.shape, dtype, storage.data, offset, strides)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise BadRecordError("the pickled tensor is malformed") from error


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def _sizes(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > 33 or not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("expected a few sizes")
    return tuple(numbers)


def _latin1(text: Any = "", encoding: Any = "latin1") -> Payload:
    """Stands in for the calls by which the old protocols turn a string back into bytes."""
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("protocols 0 to 2 write bytes as Latin-1")
    return Payload(_text(text).encode("latin-1"))


_CALLS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": lambda code, *_: Dtype(_text(code)),
    "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
    "numpy.core.multiarray.scalar": lambda dtype, raw: PickledArray(dtype, (), raw),
    "numpy.core.numeric._frombuffer": (
        lambda raw, dtype, shape, order, *_: PickledArray(dtype, shape, raw, order)
    ),
    "torch._utils._rebuild_tensor_v2": lambda *arguments: PickledTensor(*arguments[:4]),
    "torch.storage._load_from_bytes": lambda saved: saved,
    "collections.OrderedDict": dict,
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "__builtin__.bytes": _latin1,
}
_MENTIONED_ONLY = {"numpy.ndarray", *(f"torch.{kind}Storage" for kind in _TORCH_STORAGES)}


def find(module: Any, name: Any) -> Name:
    """Stands in for pickle's import. Raises BadRecordError for a name that is not allowed."""
    full_name = f"{_text(module)}.{_text(name)}".replace("numpy._core.", "numpy.core.")
    if full_name in _CALLS:
        return Name(full_name)
    if full_name in _MENTIONED_ONLY:
        return Name(name)
    raise BadRecordError(f"the pickle refers to {full_name[:80]}, which could run code")


def call(function: Any, arguments: Any) -> Any:
    """Calls the stand-in for a name that `find` gave, and never the real function."""
    if type(function) is not Name or type(arguments) is not tuple or len(arguments) > 8:
        raise TypeError("not a call of a known name")
    return _CALLS[function.name](*arguments)
