"""Reads pickles of protocols 0 to 5 as data. Nothing is imported, and nothing is run.

The standard unpickler can be kept from running code, but not from taking gigabytes for a memo
index or hours to hash a nested key. Here time and memory are linear in the pickle's size. The few
names that a pickled array or tensor refers to get inert stand-ins.
"""

import codecs
import io
import math
import pickle
import pickletools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.errors import BadRecordError

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# A possessive repeat is twice as fast. Python 3.10 has none, and takes memory for each number.
_REPEAT = b"++" if sys.version_info >= (3, 11) else b"{1,4096}"
_INTEGER_RUN = re.compile(rb"(?:M..|K.|J....)" + _REPEAT, re.DOTALL)

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_INTEGERS = {"BININT", "BININT1", "BININT2"}
_BYTES = {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
_LITERALS = {
    *("INT", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "BINSTRING", "SHORT_BINSTRING"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}


def evaluate(data: bytes, start: int = 0) -> tuple[Any, int]:
    """Returns the value of the pickle at `start`, with stand-ins in it, and where it ends."""
    try:
        return _Machine(data, start).run()
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise BadRecordError("the value is not a readable pickle") from error


class _Machine:
    """Pickle's stack machine, with only the opcodes that rows of data need."""

    def __init__(self, data: bytes, start: int) -> None:
        self.data = data
        self.stream = io.BytesIO(data)
        self.stream.seek(start)
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> tuple[Any, int]:
        while True:
            opcode = _OPCODES[self.stream.read(1)[0]]
            if opcode.name == "STOP":
                return self.stack.pop(), self.stream.tell()
            if not self.push_data(opcode):
                self.apply(opcode.name, opcode.arg and opcode.arg.reader(self.stream))

    def push_data(self, opcode: pickletools.OpcodeInfo) -> bool:
        """Handles the opcodes that hold the bulk of the bytes, and says whether this was one."""
        if opcode.name in _INTEGERS:
            run = _INTEGER_RUN.match(self.data, self.stream.tell() - 1)
            if run is None:
                raise ValueError("a number is cut off")
            # Safe, since the pattern admits nothing but integers.
            self.stack += pickle.loads(b"(" + run[0] + b"l.")
            self.stream.seek(run.end())
        elif opcode.name in _BYTES or opcode.name == "BYTEARRAY8":
            content = bytes(opcode.arg.reader(self.stream))  # type: ignore[union-attr]
            self.stack.append(Payload(content, self.stream.tell() - len(content)))
        elif opcode.name == "STRING":  # Python 2's bytes, which pickletools takes for ASCII
            text = codecs.escape_decode(self.stream.readline()[1:-2])[0]
            self.stack.append(bytes(text).decode("latin-1"))
        else:
            return False
        return True

    def apply(self, name: str, argument: Any) -> None:  # noqa: C901 - a branch per opcode
        match name:
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case _ if name in _LITERALS:
                self.stack.append(argument)
            case _ if name in _CONSTANTS:
                self.stack.append(_CONSTANTS[name])
            case _ if name in _TUPLE_SIZES:
                self.stack.append(tuple(self.pop(_TUPLE_SIZES[name])))
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "GET" | "BINGET" | "LONG_BINGET":
                self.stack.append(self.memo[argument])
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "EMPTY_LIST" | "EMPTY_DICT":
                self.stack.append([] if name == "EMPTY_LIST" else {})
            case "TUPLE" | "LIST" | "DICT":
                items = self.pop_marked()
                make = {"TUPLE": tuple, "LIST": list, "DICT": _dict_of}[name]
                self.stack.append(make(items))  # type: ignore[operator]
            case "APPEND" | "APPENDS":
                items = self.pop(1) if name == "APPEND" else self.pop_marked()
                list.extend(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self.pop(2) if name == "SETITEM" else self.pop_marked()
                dict.update(self.stack[-1], _dict_of(items))
            case "GLOBAL" | "INST":
                self.stack.append(_find(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self.stack.append(_find(*self.pop(2)))
            case "REDUCE":
                self.stack.append(_call(*self.pop(2)))
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].set_state(state)
            case "BINPERSID":
                pass  # torch's reference to a storage stays as the tuple that describes it
            case _:
                raise ValueError(f"no row needs {name}")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items


def _dict_of(items: list[Any]) -> dict[Any, Any]:
    """Pairs up alternating keys and values. Only flat keys are allowed, which hash quickly."""
    keys = [key.content.decode() if type(key) is Payload else key for key in items[::2]]
    if not all(isinstance(key, str | int) for key in keys):
        raise ValueError("a key is neither a string nor a number")
    return dict(zip(keys, items[1::2], strict=True))


# The stand-ins follow.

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

    def resolve(self) -> Array:
        """Views the storage as an array. Raises BadRecordError if the parts do not fit."""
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


def _find(module: Any, name: Any) -> Name:
    """Stands in for pickle's import. Raises BadRecordError for a name that is not allowed."""
    full_name = f"{_text(module)}.{_text(name)}".replace("numpy._core.", "numpy.core.")
    if full_name in _CALLS:
        return Name(full_name)
    if full_name in _MENTIONED_ONLY:
        return Name(name)
    raise BadRecordError(f"the pickle refers to {full_name[:80]}, which could run code")


def _call(function: Any, arguments: Any) -> Any:
    """Calls the stand-in for a name that `_find` gave, and never the real function."""
    if type(function) is not Name or type(arguments) is not tuple or len(arguments) > 8:
        raise TypeError("not a call of a known name")
    return _CALLS[function.name](*arguments)
