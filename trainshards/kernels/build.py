"""Tells setup.py how to compile loops.py. It imports nothing of ours, nor NumPy."""

import zlib
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("loops.py")


def compiled_name() -> str:
    """The compiled module's name, which holds a checksum of its source.

    So a module that was built from another version of loops.py is never imported. Python itself
    passes over one that was built for another Python or another kind of machine.
    """
    return f"trainshards.kernels._loops_{zlib.crc32(SOURCE.read_bytes()):08x}"


def extensions(folder: str) -> list[Any]:
    """The `ext_modules` of setup.py. `folder` is this one, as seen from there."""
    from Cython.Build import cythonize
    from setuptools import Extension  # type: ignore[import-untyped]

    # -fwrapv lets a negative number be shifted, as in Python.
    flags = ["-O3", "-g0", "-fwrapv", "-Wno-sign-compare"]
    source = Extension(compiled_name(), [f"{folder}/{SOURCE.name}"], extra_compile_args=flags)
    (extension,) = cythonize(source, build_dir="build/cython", force=True)  # type: ignore[no-untyped-call]
    extension.optional = True  # without a C compiler, loops.py runs as it is
    return [extension]
