"""What setup.py needs to compile the kernels. It imports nothing of ours, nor NumPy."""

import zlib
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
NAME = "_compiled"


def source_checksum() -> int:
    """Of all the C files."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))))


def extension(folder: str) -> dict[str, Any]:
    """The arguments of setuptools' Extension. `folder` is this one, as seen from setup.py."""
    return {
        "name": f"trainshards.kernels.{NAME}",
        "sources": [f"{folder}/{path.name}" for path in sorted(FOLDER.glob("*.c"))],
        "depends": [f"{folder}/common.h"],
        "define_macros": [("SOURCE_CHECKSUM", f"{source_checksum()}LL")],
        "extra_compile_args": ["-O3", "-std=c11"],
        "optional": True,  # without a compiler, the twins run
        "py_limited_api": True,  # it uses none of Python's, so one file serves every version
    }
