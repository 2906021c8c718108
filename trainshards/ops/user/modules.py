"""Tells the user's own modules from Python's, ours and the installed libraries."""

import enum
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path

_OURS = ("trainshards", "transforms", "beam_jobs")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))


class Owner(enum.Enum):
    """Whose a file is."""

    PYTHON = enum.auto()
    LIBRARY = enum.auto()
    OURS = enum.auto()
    USER = enum.auto()


@functools.lru_cache(4096)
def owner_of(path: str) -> Owner:
    """Tells by its folder whose a file is. `path` may also be a code object's `co_filename`."""
    if path.startswith("<frozen "):
        return Owner.PYTHON
    real = os.path.realpath(path) + os.sep
    for owner, folders in _real_folders().items():
        if real.startswith(folders):
            return owner
    return Owner.USER


@functools.cache
def _real_folders() -> dict[Owner, tuple[str, ...]]:
    """The folders of each owner, innermost first: ours may lie among the libraries'."""
    folders = {
        Owner.OURS: [str(Path(__file__).parents[3] / package) for package in _OURS],
        Owner.LIBRARY: [*_INSTALLED, sysconfig.get_path("scripts")],
        Owner.PYTHON: [sysconfig.get_path("stdlib")],
    }
    return {
        owner: tuple(os.path.realpath(folder) + os.sep for folder in own)
        for owner, own in folders.items()
    }


def is_users_own(module: str) -> bool:
    """Whether a module is the user's. One that cannot be found was made by their program."""
    package = module.partition(".")[0]
    places = _places(package)
    if package in _OURS or _is_installed(places):
        return False
    stdlib = sysconfig.get_path("stdlib")
    is_elsewhere = any(place.is_absolute() and not place.is_relative_to(stdlib) for place in places)
    return package not in sys.stdlib_module_names or is_elsewhere


def library_digest(module: str) -> str | None:
    """Digests the installed package that a module belongs to. None for the user's own code."""
    package = module.partition(".")[0]
    if is_users_own(package):
        return None
    is_library = package not in _OURS and _is_installed(_places(package))
    return package_digest(package) if is_library else package


def package_digest(module: str) -> str:
    """Digests the files of the package that a module belongs to, wherever that lies."""
    return _content(*_places(module.partition(".")[0]))


def _places(package: str) -> list[Path]:
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or package == "__main__":
        return []
    return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]


def _is_installed(places: list[Path]) -> bool:
    return any(place.is_relative_to(folder) for place in places for folder in _INSTALLED)


@functools.cache
def _content(*places: Path) -> str:
    """Digests a package's source. Its other files, which can be gigabytes, count by their size."""
    digest = hashlib.sha256()
    for place in places:
        for path in sorted(place.rglob("*")) if place.is_dir() else [place]:
            if path.suffix == ".py":
                digest.update(path.read_bytes())
            elif path.is_file() and "__pycache__" not in path.parts:
                digest.update(b"%d," % path.stat().st_size)
    return digest.hexdigest()
