"""Keeps resolved tokenizers on the disk, since transformers takes seconds to load one.

Reading tokenizer.json directly would be no substitute. transformers rebuilds most tokenizers by
their class, so the file alone may give other ids.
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

from trainshards.storage.private import cache_folder, is_own

TOKENIZER_FILE = re.compile(
    r"(.*token.*|config|vocab|tekken)\.json|(vocab|merges)\.txt|chat_template\.jinja"
    r"|.*\.(model(\.v.*)?|tiktoken)"
)

_FACTS = "facts"
_SOURCES = ("cache.py", "resolver.py", "loading.py", "sentencepiece_model.py", "hub.py")
_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.json|vocab\.txt|.*\.model")
_OWN_FILE = re.compile(r"tokenizer-[0-9a-f]{32}\.(zip|partial)")
_MOST_ENTRIES = 32
_LARGEST_FILE = 2**27


def local_revision(path: Path) -> str | None:
    """Hashes all the files that transformers may read for a local tokenizer.

    Returns None, so that nothing is cached, if a file is too large or cannot be read, or if a
    folder has no vocabulary among the files that are known here.
    """
    folder, digest = path if path.is_dir() else path.parent, hashlib.sha256()
    try:
        files = {one for one in folder.iterdir() if TOKENIZER_FILE.fullmatch(one.name)}
        files |= {*folder.glob("chat_template*"), *folder.glob("additional_chat_templates/*"), path}
        for file in sorted(filter(Path.is_file, files)):
            if file.stat().st_size > _LARGEST_FILE:
                return None
            digest.update(repr((file.name, file == path, file.stat().st_size)).encode())
            digest.update(file.read_bytes())
        if not any(map(_VOCABULARY.fullmatch, (file.name for file in files))) and path.is_dir():
            return None
    except OSError:
        return None
    return digest.hexdigest()


def entry_for(revision: str, request: dict[str, Any]) -> Path | None:
    """Gives the path of a tokenizer's entry, or None if the cache's folder cannot be trusted.

    The name is a digest of all that decides the result, including the libraries' versions and our
    own code. So an entry is never out of date.
    """
    versions = [metadata.version(name) for name in ("transformers", "tokenizers", "sentencepiece")]
    code = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _SOURCES]
    key = json.dumps([revision, request, versions, code], sort_keys=True)
    folder, chosen = cache_folder(), os.environ.get("BEAM_JOBS_CACHE")
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # A folder that the user chose may have other uses, so its mode is left alone.
        if not chosen and folder.lstat().st_uid == os.getuid():
            folder.chmod(0o700)
        if is_own(folder.stat()):
            return folder / f"tokenizer-{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"
    return None


def restore(entry: Path, folder: Path) -> dict[str, Any] | None:
    """Unpacks an entry into `folder`, and gives the facts.

    Returns None if the entry is absent or damaged, or if another user could have written it.
    """
    try:
        with entry.open("rb") as file, zipfile.ZipFile(file) as kept:
            if not is_own(os.fstat(file.fileno())):
                return None
            facts, names = json.loads(kept.read(_FACTS))
            files = {name: kept.read(name) for name in names}
    except Exception:  # damaged headers raise all kinds
        return None
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    with suppress(OSError):
        entry.touch()
    return dict(facts)


def keep(entry: Path, folder: Path, facts: dict[str, Any]) -> None:
    """Saves an entry, and drops those that were used longest ago. A full disk is no error."""
    partial = entry.with_name(f"tokenizer-{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        partial.touch(0o600, exist_ok=False)
        with zipfile.ZipFile(partial, "w") as kept:
            names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
            kept.writestr(_FACTS, json.dumps([facts, names]))
            for name in names:
                kept.write(folder / name, name)
        partial.replace(entry)
        own = [file for file in entry.parent.iterdir() if _OWN_FILE.fullmatch(file.name)]
        for old in sorted(own, key=os.path.getmtime)[:-_MOST_ENTRIES]:
            old.unlink()
    with suppress(OSError):
        partial.unlink()
