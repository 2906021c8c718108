"""Keeps verdicts from a first pass over the input, for the second pass to apply."""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trainshards.cleaning.filter import Case, Filter, Verdict, require_whole_records
from trainshards.core.chunk import Chunk
from trainshards.core.findings import Finding
from trainshards.ops.step import Step
from trainshards.sink.target import Target
from trainshards.storage.checksums import crc32c

_CASES = ("dropped", "rejected", "flagged", "borderline")


def verdict_name(chunk: Chunk, node: int, checksum: int = 0) -> str:
    """Names the verdict of the step with the number `node`, so that it suits only these records.

    `checksum` may stand for more of what they hold.
    """
    route = chunk.key.route[: chunk.key.route.index(node) + 1]
    checksum = crc32c(np.ascontiguousarray(chunk.places.positions), checksum)
    way, place = ("-".join(map(str, numbers)) for numbers in (route, chunk.key.path))
    return f"verdicts-{way}-{chunk.key.path[0] // 256}/{place}-{checksum:08x}"


def save_verdict(target: Target, name: str, verdict: Verdict) -> None:
    """Stages a verdict. A checksum stands in for syncing it."""
    content = json.dumps(vars(verdict)).encode()
    target.save(target.exchanges / name, [b"%08x" % crc32c(content), content], durable=False)


def load_verdict(target: Target, name: str) -> Verdict | None:
    """Reads a staged verdict. None if there is none, or if it is damaged."""
    with suppress(FileNotFoundError):
        content = (target.exchanges / name).read_bytes()
        if content[:8] == b"%08x" % crc32c(content[8:]):
            fields = json.loads(content[8:])
            for kind in _CASES:
                fields[kind] = [Case(n, why, Finding(*found)) for n, why, found in fields[kind]]
            return Verdict(**fields)
    return None


@dataclass(frozen=True)
class Remembering(Step):
    """Has a filter judge each chunk only once, however often the input is read."""

    filter: Filter
    node: int
    target: Target

    def setup(self) -> None:
        """Lets the filter load what it needs."""
        self.filter.setup()

    def __call__(self, chunk: Chunk) -> Chunk:
        """Applies the staged verdict, and first makes and stages it if there is none."""
        require_whole_records(chunk, self.filter.name)
        name = verdict_name(chunk, self.node)
        if (verdict := load_verdict(self.target, name)) is None:
            verdict = self.filter.judge(chunk)
            save_verdict(self.target, name, verdict)
        return self.filter.apply(chunk, verdict)
