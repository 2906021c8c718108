"""Keeps resolved tokenizers on the disk, since transformers takes seconds to import and load one.

Its result cannot be told from tokenizer.json alone: it rebuilds most tokenizers by their class.
"""

import hashlib
import json
import os
import re
import uuid
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

TOKENIZER_FILE = re.compile(
    r"(.*token.*|config|vocab)\.json|(vocab|merges)\.txt|.*\.model|chat_template\.jinja"
)

_FACTS = "facts"
_MOST_ENTRIES = 32
_LARGEST_FILE = 2**27


def local_revision(path: Path) -> str | None:
    """A digest of all that transformers may read for a file or a folder. None if it is unknown."""
    folder, digest = path if path.is_dir() else path.parent, hashlib.sha256()
    try:
        files = {one for one in folder.iterdir() if TOKENIZER_FILE.fullmatch(one.name)}
        files |= {*folder.glob("chat_template*"), *folder.glob("additional_chat_templates/*"), path}
        for file in sorted(filter(Path.is_file, files)):
            if file.stat().st_size > _LARGEST_FILE:
                return None
            digest.update(repr((file.name, file == path, file.stat().st_size)).encode())
            digest.update(file.read_bytes())
    except OSError:
        return None
    return digest.hexdigest()


def entry_for(revision: str, request: dict[str, Any]) -> Path:
    """Its name has all that decides the result."""
    versions = [metadata.version(name) for name in ("transformers", "tokenizers")]
    code = Path(__file__).with_name("resolver.py").read_text(encoding="utf-8")
    key = json.dumps([revision, request, versions, code], sort_keys=True)
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("BEAM_JOBS_CACHE") or Path(root, "beam-jobs"))
    return folder / f"tokenizer-{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"


def restore(entry: Path, folder: Path) -> dict[str, Any] | None:
    """Puts the files into `folder`, and gives the facts. None if it is absent or damaged."""
    with (
        suppress(OSError, zipfile.BadZipFile, KeyError, ValueError),
        zipfile.ZipFile(entry) as kept,
    ):
        facts = dict(json.loads(kept.read(_FACTS)))
        if kept.testzip() is None:
            kept.extractall(folder, [name for name in kept.namelist() if name != _FACTS])
            with suppress(OSError):
                entry.touch()
            return facts
    return None


def keep(entry: Path, folder: Path, facts: dict[str, Any]) -> None:
    """Also drops the entries that were used longest ago. A disk that takes nothing is no error."""
    partial = entry.with_name(f"tokenizer-{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(partial, "w") as kept:
            kept.writestr(_FACTS, json.dumps(facts))
            for file in filter(Path.is_file, folder.rglob("*")):
                kept.write(file, file.relative_to(folder))
        partial.replace(entry)
        entries = sorted(entry.parent.glob("tokenizer-*"), key=os.path.getmtime)
        for old in entries[:-_MOST_ENTRIES]:
            old.unlink()
