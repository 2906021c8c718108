"""A digest of a function: its code, and all the code and values that it can reach.

A pickle will not do. It gives an importable function by name alone, so a change in it goes unseen,
and its bytes vary with line numbers and with the order of sets.

The user's own code is followed through its bytecode, so comments and moved lines change nothing.
An installed library counts by the content of its files. What a function reads while it runs, from
files, the environment or the network, is beyond reach.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ATOMS = (type(None), bool, int, float, complex, str, type(Ellipsis), type(NotImplemented))
_OURS = ("trainshards", "transforms", "beam_jobs")
_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("purelib"),
)
# Names in a module or a class that tell where it is, or that repeat what the others say.
_INCIDENTAL = {
    *("__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__path__", "__spec__"),
    *("__annotations__", "__dict__", "__firstlineno__", "__module__", "__weakref__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__", "__slotnames__", "__warningregistry__"),
}


class NoDigestError(Exception):
    """The function reaches something whose content cannot be told."""


def digest_of(value: Any) -> str:
    """The same in every process for the same code and values, under one version of Python."""
    try:
        return _Digester().digest(value).hex()[:32]
    except Exception as error:  # any object may define how it is taken apart
        raise NoDigestError(str(error) or type(error).__name__) from error


class _Digester:
    def __init__(self) -> None:
        # Holds each object too, so that its id is not used again.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._path: list[Any] = []

    def digest(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(b"bytes" + value).digest()
        if id(value) not in self._known:
            name = (
                value.__qualname__
                if isinstance(value, type | types.FunctionType)
                else len(self._path)
            )
            self._known[id(value)] = value, f"a cycle through {name}".encode()
            self._path.append(value)
            parts = [type(value).__name__.encode(), *map(self.digest, self._parts(value))]
            self._path.pop()
            self._known[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from (
                type(value),
                getattr(value, "__dict__", None),
                b"".join(sorted(map(self.digest, value))),
            )
        elif type(value) in (dict, types.MappingProxyType):
            yield from (part for item in value.items() for part in item)
        elif hasattr(type(value), "__beam_jobs_digest__"):
            yield value.__beam_jobs_digest__()
        else:
            yield from _code_parts(value) or _object_parts(value)


def _code_parts(value: Any) -> tuple[Any, ...] | None:
    """None for a value that is not code."""
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
        return value.co_code, value.co_exceptiontable, value.co_consts, names, counts
    if isinstance(value, types.ModuleType):
        return value.__name__, _library(value.__name__) or _members(value)
    if isinstance(value, type):
        library = _library(value.__module__)
        return value.__qualname__, library or (value.__bases__, _members(value))
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return (value.__name__,)
    return (value.__func__,) if isinstance(value, staticmethod | classmethod) else None


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    # By its globals, since a decorator may have given it another module's name.
    if library := _library(function.__globals__.get("__name__", "")):
        return library, function.__qualname__, function.__code__, held
    used: dict[str, Any] = {}
    for code in _nested(function.__code__):
        constants = [None, None]
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if step.argval in ("globals", "eval", "exec", "__import__"):
                    raise TypeError(f"it uses {step.argval}()")
                used[step.argval] = function.__globals__.get(step.argval)
            elif step.opname == "IMPORT_NAME":
                relative = "." * (constants[-2] or 0) + step.argval
                name = importlib.util.resolve_name(
                    relative, function.__globals__.get("__package__")
                )
                used[f"import {name}"] = _library(name) or _imported(name, constants[-1])
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(step.argval)
    return function.__code__, held, used


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported(name: str, members: Any) -> types.ModuleType:
    """`members` may be modules of a package, which are then loaded too."""
    return __import__(name, fromlist=members or ["__name__"])


def _object_parts(value: Any) -> tuple[Any, ...]:
    """As pickle would take it apart. One that pickles as a name may wrap the user's code."""
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        module = getattr(value, "__module__", None) or "builtins"
        return parts, _library(module), getattr(value, "__wrapped__", None)
    return type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)


def _members(holder: Any) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(holder).items() if item[0] not in _INCIDENTAL)


def _library(module: str) -> str | None:
    """What stands for an installed package, or None for the user's own code."""
    package = module.partition(".")[0]
    if package in ("", "__main__"):
        return None
    if (loaded := sys.modules.get(package)) is not None and loaded.__spec__ is None:
        return None
    spec = importlib.util.find_spec(package)
    places = (
        [Path(p) for p in (spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    )
    if any(place.is_relative_to(folder) for place in places for folder in _LIBRARY_FOLDERS):
        return package if package in _OURS else _content(*places)
    is_standard = package in sys.stdlib_module_names and all(
        not place.is_absolute() or place.is_relative_to(sysconfig.get_path("stdlib"))
        for place in places
    )
    return package if is_standard or package in _OURS or not spec else None


@functools.cache
def _content(*places: Path) -> str:
    """Of a package's source. Its compiled files, which can be gigabytes, count by their size."""
    digest = hashlib.sha256()
    for place in places:
        for path in sorted(place.rglob("*")) if place.is_dir() else [place]:
            if path.suffix == ".py":
                digest.update(path.read_bytes())
            elif path.suffix == ".so":
                digest.update(b"%d" % path.stat().st_size)
    return digest.hexdigest()
