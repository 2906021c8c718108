"""Makes line numbers count from the start of their file.

A worker that reads a range of a text file does not know at which line that range begins, so it
counts its lines from there. Only the sink sees how many lines the earlier ranges had.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainshards.core.chunk import LineSpan
from trainshards.core.errors import JobError
from trainshards.sink.target import Target
from trainshards.storage.locations import Location


@dataclass(frozen=True)
class LinesBefore:
    """For each file that was cut, and each byte at which a range starts, the lines before it."""

    counts: dict[str, dict[str, int]]

    @classmethod
    def adding_up(cls, spans: Iterable[LineSpan]) -> "LinesBefore":
        """Takes the span of each portion, in the input's order."""
        counts: dict[str, dict[str, int]] = {}
        totals: dict[str, int] = {}
        for path, start, lines in spans:
            # Several sources may read one file, each from its start.
            before = totals.get(path, 0) if start else 0
            counts.setdefault(path, {})[str(start)] = before
            totals[path] = before + lines
        return cls(counts)

    def of(self, path: str, start: int) -> int:
        """Gives what to add to a line number that counts from the byte `start`."""
        if not start:
            return 0
        if (lines := self.counts.get(path, {}).get(str(start))) is None:
            raise JobError(f"The chunk that counts the lines of a part of {path} was lost.")
        return lines

    def save(self, target: Target) -> str:
        """Stages the counts, which are too many to send with each task. Gives the file's name."""
        content = json.dumps(self.counts).encode()
        name = f"lines-{hashlib.sha256(content).hexdigest()[:32]}.json"
        target.save(target.staging / name, [content])
        return name


@functools.lru_cache(1)
def read_lines_before(path: Location) -> LinesBefore:
    """Reads what `save` wrote. Its name is a digest, so cached counts are not stale."""
    return LinesBefore(json.loads(path.read_bytes()))


def spans_of_portions(spans: Sequence[tuple[int, LineSpan]]) -> list[LineSpan]:
    """Takes each chunk's portion and span, in order, and keeps the span with a portion's count."""
    fullest: dict[tuple[int, str, int], LineSpan] = {}
    for portion, span in spans:
        key = portion, span.path, span.start
        fullest[key] = max(span._replace(path=sys.intern(span.path)), fullest.get(key, span))
    return list(fullest.values())
