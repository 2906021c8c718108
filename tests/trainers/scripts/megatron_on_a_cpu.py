"""Importing this lets megatron-core be imported without Triton, and on Python 3.11."""

import importlib.util
import re
import sys
import typing
from pathlib import Path
from unittest.mock import MagicMock

import typing_extensions

typing.override = typing_extensions.override
CORE = Path(importlib.util.find_spec("megatron.core").origin).parent
for path in CORE.rglob("*.py"):
    if re.search(r"^import triton", path.read_text(), re.MULTILINE):
        parts = path.relative_to(CORE).with_suffix("").parts
        sys.modules[".".join(["megatron.core", *parts])] = MagicMock()
