"""The sample that codegeex runs on when it is given no input.

Each line of sample.jsonl holds the GPT-2 ids of one of this project's own source files.
"""

import hashlib
import json
import pickle
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from beam_jobs.cli.console import notify
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.plan import Plan
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held
from transforms import ReadFromLMDB

__all__ = ["ReadSample"]

_CONTENT = files("beam_jobs").joinpath("sample.jsonl").read_bytes()


class ReadSample(ReadFromLMDB):
    """Reads the small built-in sample. It takes the keyword arguments of `ReadFromLMDB`."""

    def __init__(self, **options: Any) -> None:
        notify("No --input was given, so this runs on the small sample that ships with beam-jobs.")
        path = Path(tempfile.mkdtemp(), "sample.lmdb")
        rows = [np.array(json.loads(line)) for line in _CONTENT.splitlines()]
        with lmdb.open(str(path), sync=False) as database, database.begin(write=True) as writer:
            for key, row in enumerate(rows):
                writer.put(b"%d" % key, pickle.dumps((row,)))
            writer.put(b"length", b"%d" % len(rows))
        super().__init__(path, **options)
        self.source = _SampleSource(**vars(self.source))


class _SampleSource(LMDBSource):
    def plan(self, exclude: Sequence[str] = (), held: Held | None = None) -> Plan:
        """Lists the sample's content in place of the database, which is made anew for each run.

        Otherwise the fingerprint would change, and the output would never be up to date.
        """
        digest = hashlib.sha256(_CONTENT).hexdigest()
        origin = InputFile(Path("the built-in sample"), len(_CONTENT), digest)
        is_new = origin.path not in (held or {})
        return replace(super().plan(), files=[origin]) if is_new else Plan.empty()
