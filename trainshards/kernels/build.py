"""Tells setup.py how to compile the files of loops. It imports nothing of ours, nor NumPy."""

import zlib
from pathlib import Path
from typing import Any

SOURCES = sorted(Path(__file__).parent.glob("*loops.py"))


def compiled_name(source: Path) -> str:
    """The name of a compiled module, which holds a checksum of its source.

    So a module that was built from another version of the file is never imported. Python itself
    passes over one that was built for another Python or another kind of machine.
    """
    return f"trainshards.kernels._{source.stem}_{zlib.crc32(source.read_bytes()):08x}"


def extensions(folder: str) -> list[Any]:
    """The `ext_modules` of setup.py. `folder` is this one, as seen from there."""
    from Cython.Build import cythonize
    from setuptools import Extension  # type: ignore[import-untyped]

    # -fwrapv lets a negative number be shifted, as in Python.
    flags = ["-O3", "-g0", "-fwrapv", "-Wno-sign-compare"]
    sources = [
        Extension(compiled_name(one), [f"{folder}/{one.name}"], extra_compile_args=flags)
        for one in SOURCES
    ]
    built: list[Any] = cythonize(sources, build_dir="build/cython", force=True)  # type: ignore[no-untyped-call]
    for extension in built:
        extension.optional = True  # without a C compiler, the sources run as they are
    return built
