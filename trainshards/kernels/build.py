"""Tells setup.py how to compile the files of loops. It imports nothing of ours, nor NumPy."""

import re
import zlib
from pathlib import Path
from typing import Any

SOURCES = sorted(Path(__file__).parent.glob("*loops.py"))

_IMPORT = re.compile(rb"^from trainshards\.kernels\.(\w+) import (?:\([^)]*\)|.*)", re.MULTILINE)


def whole_source(source: Path) -> bytes:
    """Gives a file's code with that of each part which it imports in the place of the import.

    Cython can inline a function only within one module.
    """
    return _IMPORT.sub(
        lambda found: whole_source(source.with_stem(found[1].decode())), source.read_bytes()
    )


def compiled_name(source: Path) -> str:
    """The name of a compiled module, which holds a checksum of its whole source.

    So a module that was built from another version of the file is never imported. Python itself
    passes over one that was built for another Python or another kind of machine.
    """
    return f"trainshards.kernels._{source.stem}_{zlib.crc32(whole_source(source)):08x}"


def extensions(folder: str) -> list[Any]:
    """The `ext_modules` of setup.py. `folder` is this one, as seen from there."""
    from Cython.Build import cythonize
    from setuptools import Extension  # type: ignore[import-untyped]

    # -fwrapv lets a negative number be shifted, as in Python.
    flags = ["-O3", "-g0", "-fwrapv", "-Wno-sign-compare"]
    sources = []
    for source in SOURCES:
        whole = Path("build/cython", source.name)
        whole.parent.mkdir(parents=True, exist_ok=True)
        whole.write_bytes(whole_source(Path(folder, source.name)))
        sources.append(Extension(compiled_name(source), [str(whole)], extra_compile_args=flags))
    built: list[Any] = cythonize(sources, force=True)  # type: ignore[no-untyped-call]
    for extension in built:
        extension.optional = True  # without a C compiler, the sources run as they are
    return built
