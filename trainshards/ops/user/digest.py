"""A digest of a function: its code, and all the code and values that it can reach.

A pickle will not do. It gives an importable function by name alone, so a change in it goes unseen,
and its bytes vary with line numbers and with the order of sets.

The user's own code is followed through its bytecode, so comments and moved lines change nothing.
An installed library counts by the content of its files. What a function reads while it runs is
beyond reach: watch.py notices files, and nothing notices the environment or the network.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import os
import sys
import types
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from trainshards.core.options import declaration_of
from trainshards.ops.step import Step
from trainshards.ops.user.modules import is_users_own, library_digest

_ATOMS = (type(None), bool, int, float, complex, str, type(Ellipsis), type(NotImplemented))
# With these, a function reaches code that its bytecode does not show.
_DYNAMIC = ("globals", "eval", "exec", "__import__", "import_module", "__subclasses__")
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
# Names in a module or a class that tell where it is, or that repeat what the others say.
_INCIDENTAL = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
    *("__annotations__", "__dict__", "__firstlineno__", "__module__", "__weakref__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__", "__slotnames__", "__warningregistry__"),
}
_MOST_PATHS = 1000  # a longer collection is taken for data, such as a list of domains
_LONGEST_PATH = 4096


class NoDigestError(Exception):
    """The function reaches something whose content cannot be told."""


class Reach:
    """All the code and the values that a function can reach, found in one walk.

    The walk goes on past whatever has no digest, since a step that states a version needs none,
    and its files still count.

    Attributes:
        callers: Its code objects, and the names of the packages that it uses.
        paths: Its values that may be paths, or parts of one.
        caches: The module and the name of each function of the user's that has an `lru_cache`.
        steps: Each `Step` among its values, itself included.
    """

    def __init__(self, function: Any) -> None:
        self.callers: set[types.CodeType | str] = set()
        self.paths: set[str] = set()
        self.caches: list[tuple[str, str]] = []
        self.steps: list[Step] = []
        self._obstacle = ""
        # Holds each object too, so that its id is not used again.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._path: list[Any] = []
        self._digest = self._walk(function)
        self._known.clear()

    def digest(self) -> str:
        """Gives a digest that is the same in every process under one version of Python.

        Raises NoDigestError if the function reaches something whose content cannot be told.
        """
        if self._obstacle:
            raise NoDigestError(self._obstacle)
        return self._digest.hex()[:32]

    def names_any(self, names: Collection[str]) -> bool:
        """Whether its code uses an attribute or a global of one of these names."""
        codes = [one for one in self.callers if isinstance(one, types.CodeType)]
        # The walk does not enter the classes of an installed package.
        for kind in {kind for step in self.steps for kind in type(step).__mro__}:
            members = (
                inspect.unwrap(one) for one in vars(kind).values() if inspect.isfunction(one)
            )
            codes += (
                code for one in members if inspect.isfunction(one) for code in _nested(one.__code__)
            )
        return any(name in code.co_names for code in codes for name in names)

    def _walk(self, value: Any) -> bytes:
        """Digests a value, and notes all that it meets on the way."""
        if type(value) is str and self._path and _may_be_path(value, holder=self._path[-1]):
            self.paths.add(value)
        if type(value) in _ATOMS:
            return hashlib.sha256(_text_of(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(b"bytes" + value).digest()
        if id(value) not in self._known:
            is_named = isinstance(value, type | types.FunctionType)
            name = value.__qualname__ if is_named else len(self._path)
            self._known[id(value)] = value, f"a cycle through {name}".encode()
            self._path.append(value)
            try:
                self._note(value)
                parts = [type(value).__name__.encode(), *map(self._walk, self._parts(value))]
                self._known[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
            except Exception as error:  # any object may define how it is taken apart
                self._obstacle = self._obstacle or str(error) or type(error).__name__
                with suppress(Exception):  # one that refuses may still hold a step
                    self._walk(vars(value))
            self._path.pop()
        return self._known[id(value)][1]

    def _note(self, value: Any) -> None:
        if isinstance(value, types.CodeType):
            self.callers.add(value)
        elif isinstance(value, types.ModuleType):
            self.callers.add(value.__name__.partition(".")[0])
        elif isinstance(value, type | types.FunctionType):
            self.callers.add((value.__module__ or "").partition(".")[0])
        elif isinstance(value, Step):
            self.steps.append(value)
        elif isinstance(value, os.PathLike):
            self.paths.add(os.fsdecode(value))
        elif hasattr(type(value), "cache_clear") and is_users_own(value.__module__):
            self.caches.append((value.__module__, getattr(value, "__qualname__", "")))

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            # Their classes first, or a cycle through one would depend on which member came first.
            yield sorted(set(map(type, value)), key=repr)
            members = b"".join(sorted(map(self._walk, value)))
            yield from (type(value), getattr(value, "__dict__", None), members)
        elif type(value) in (dict, types.MappingProxyType):
            yield from (part for item in value.items() for part in item)
        elif isinstance(value, NoDigestError):  # it stands in for a part that cannot be found
            raise value
        elif hasattr(type(value), "__beam_jobs_digest__"):
            yield value.__beam_jobs_digest__()
        elif _is_options(value):
            yield type(value)
            deciding = (one for one in fields(value) if declaration_of(one).effect == "rows")
            yield from (getattr(value, one.name) for one in deciding)
        else:
            yield from _code_parts(value) or _object_parts(value)


def _text_of(atom: Any) -> str:
    try:
        return ascii(atom)
    except ValueError:  # Python refuses to write a very long integer in decimal
        return hex(atom)


def _may_be_path(text: str, holder: Any) -> bool:
    is_collection = isinstance(holder, list | tuple | set | frozenset | dict)
    return len(text) <= _LONGEST_PATH and not (is_collection and len(holder) > _MOST_PATHS)


def _is_options(value: Any) -> bool:
    is_instance = is_dataclass(value) and not isinstance(value, type)
    return is_instance and any("option" in one.metadata for one in fields(value))


def _code_parts(value: Any) -> tuple[Any, ...] | None:
    """The parts that decide what a function, class or module does. None for any other value."""
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
        handlers = getattr(value, "co_exceptiontable", b"")  # new in Python 3.11
        return value.co_code, handlers, value.co_consts, names, counts
    if isinstance(value, types.ModuleType):
        return value.__name__, library_digest(value.__name__) or _members(value)
    if isinstance(value, type):
        library = library_digest(value.__module__)
        return value.__qualname__, library or (type(value), value.__bases__, _members(value))
    if isinstance(value, types.MethodType):
        # Such as random.shuffle, whose object is the library's own affair.
        module = sys.modules.get(value.__module__)
        is_function = getattr(module, value.__name__, None) is value and library_digest(
            value.__module__
        )
        return value.__func__, None if is_function else value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return (value.__name__,)
    return (value.__func__,) if isinstance(value, staticmethod | classmethod) else None


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = list(map(_content_of, function.__closure__ or ()))
    held = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    # By its globals, since a decorator may have given it another module's name.
    if library := library_digest(function.__globals__.get("__name__", "")):
        return library, function.__qualname__, function.__code__, held
    used: dict[str, Any] = {}
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if _is_dynamic(step):
                used[step.argval] = NoDigestError(f"it uses {step.argval}()")
            elif step.opname in _LOADS_OF_GLOBALS:
                used |= _global(function, steps[place:])
            elif step.opname == "IMPORT_NAME":
                level, members = (earlier.argval for earlier in steps[place - 2 : place])
                used |= _imported(function, "." * level + step.argval, members)
    return function.__code__, held, used


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return NoDigestError("it uses a variable that has no value")


def _is_dynamic(step: dis.Instruction) -> bool:
    """Whether an instruction names one of _DYNAMIC. `model.eval()` is not Python's eval."""
    is_method = step.argval in ("eval", "exec") and step.opname not in _LOADS_OF_GLOBALS
    return step.opcode in dis.hasname and step.argval in _DYNAMIC and not is_method


def _global(function: types.FunctionType, steps: list[dis.Instruction]) -> dict[str, Any]:
    """Looks up the global that the first instruction loads.

    Of one of the user's modules it takes only the member that is used, as in `helpers.clean`, so
    that an edit elsewhere in the module changes nothing.
    """
    name, value = steps[0].argval, function.__globals__.get(steps[0].argval)
    for step in itertools.takewhile(
        lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[1:]
    ):
        if (
            not isinstance(value, types.ModuleType)
            or not is_users_own(value.__name__)
            or step.argval not in vars(value)
        ):
            break
        name, value = f"{name}.{step.argval}", vars(value)[step.argval]
    return {name: value}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported(function: types.FunctionType, name: str, members: Any) -> dict[str, Any]:
    """Finds what an import statement within a function gives it."""
    try:
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        if library := library_digest(name):
            return {f"import {name}": library}
        module = __import__(name, fromlist=members)
        given = [getattr(module, member) for member in members] if members else module
        return {f"import {name} {members}": given}
    except Exception as error:  # the import runs the user's code
        return {f"import {name}": NoDigestError(str(error) or type(error).__name__)}


def _object_parts(value: Any) -> tuple[Any, ...]:
    """Takes an object apart as pickle would. One that pickles as a name may wrap user's code."""
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        module = getattr(value, "__module__", None) or "builtins"
        return parts, library_digest(module), getattr(value, "__wrapped__", None)
    return type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)


def _members(holder: Any) -> list[tuple[str, Any]]:
    members = {name: value for name, value in vars(holder).items() if name not in _INCIDENTAL}
    if isinstance(holder, type) and is_dataclass(holder):
        # The generated docstring shows the defaults, which may print as addresses.
        members["__doc__"] = (members.get("__doc__") or "").partition(f"{holder.__name__}(")[0]
    return sorted(members.items())
