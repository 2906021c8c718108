"""An evaluator for the pickle format, protocols 0 to 5.

The standard unpickler can be kept from running code, but not from taking gigabytes for a memo
index or hours to hash a nested key. Here time and memory are linear in the pickle's size.
"""

import codecs
import io
import pickle
import pickletools
import re
import sys
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.formats.lmdb.pickles import standins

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
            self.stack.append(standins.Payload(content, self.stream.tell() - len(content)))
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
                self.stack.append(standins.find(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self.stack.append(standins.find(*self.pop(2)))
            case "REDUCE":
                self.stack.append(standins.call(*self.pop(2)))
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
    keys = [key.content.decode() if type(key) is standins.Payload else key for key in items[::2]]
    if not all(isinstance(key, str | int) for key in keys):
        raise ValueError("a key is neither a string nor a number")
    return dict(zip(keys, items[1::2], strict=True))
