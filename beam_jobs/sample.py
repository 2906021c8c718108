"""The sample that codegeex runs on when it is given no input.

Each line of sample.jsonl holds the GPT-2 ids of one of this project's own source files.
"""

import hashlib
import json
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import lmdb
import numpy as np

from trainshards.inputs.plan import Plan, Source
from trainshards.storage.files import InputFile


@dataclass(frozen=True)
class SampleSource(Source):
    """Builds the sample's LMDB in `folder`, for `read` to read."""

    folder: Path
    read: Callable[[Sequence[Path]], Source]

    def plan(self, exclude: str | None = None) -> Plan:
        content = files("beam_jobs").joinpath("sample.jsonl").read_bytes()
        rows = [np.array(json.loads(line)) for line in content.splitlines()]
        path = self.folder / "sample.lmdb"
        with lmdb.open(str(path), sync=False) as database, database.begin(write=True) as writer:
            for key, row in enumerate(rows):
                writer.put(b"%d" % key, pickle.dumps((row,)))
            writer.put(b"length", b"%d" % len(rows))
        # The database is new on each run, so the fingerprint goes by what it was made from.
        origin = InputFile(
            Path("the built-in sample"), len(content), hashlib.sha256(content).hexdigest()
        )
        return replace(self.read([path]).plan(), files=[origin])
