"""Real source code, from the packages that are installed here. No file appears twice."""

import hashlib
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"


def source_files(limit_bytes: float) -> Iterator[str]:
    root = Path(sysconfig.get_path("purelib"))
    paths = [path for suffix in ("py", "h", "pyi") for path in root.rglob(f"*.{suffix}")]
    # A fixed order that mixes the packages.
    paths.sort(key=lambda path: hashlib.md5(bytes(path.relative_to(root))).digest())
    seen, total = set(), 0
    for path in paths:
        content = path.read_bytes()
        digest = hashlib.md5(content).digest()
        if content.strip() and digest not in seen:
            seen.add(digest)
            total += len(content)
            yield content.decode(errors="replace")
            if total >= limit_bytes:
                return
    raise SystemExit(f"Only {total:,} bytes of source code are installed. Run `make dev`.")


def real_data(name: str) -> Path:
    if not (folder := os.environ.get("BEAM_JOBS_TEST_DATA")):
        raise SystemExit(f"This benchmark needs BEAM_JOBS_TEST_DATA to name a folder with {name}.")
    return Path(folder, name)
