"""What deduplication does to a chunk in each of the two passes over the input."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from trainshards.cleaning.dedup.keys import METHOD, key_chunk, without_rows
from trainshards.cleaning.dedup.trial import Trial
from trainshards.cleaning.filter import Filter, Verdict, require_whole_records
from trainshards.cleaning.staged_verdicts import load_verdict, verdict_name
from trainshards.cleaning.texts import holds_conversations
from trainshards.core.arrays import Ragged
from trainshards.core.chunk import Chunk, apply_all
from trainshards.core.columns import find_column
from trainshards.core.errors import JobError
from trainshards.ops.step import Step
from trainshards.sink.target import Target
from trainshards.storage.checksums import crc32c
from trainshards.tasks.chat.reading.parser import COLUMNS


@dataclass(frozen=True)
class Deduplication(Filter):
    """Drops the records that the first pass has found to be duplicates.

    Attributes:
        threshold: The least similarity of near duplicates, or None to drop only exact ones.
        against: A digest of the keys of the other outputs that it compares with.
        node: The step's number in its pipeline.
        target: Where the first pass stages its work.
    """

    name = "dedup"

    threshold: float | None
    column: str
    against: str | None = None
    method: int = METHOD
    node: int = field(default=0, compare=False)
    target: Target | None = field(default=None, compare=False)

    def judge(self, chunk: Chunk) -> Verdict:
        """Looks the verdict up. Raises JobError if the first pass saw other records."""
        assert self.target
        verdict = load_verdict(self.target, self.name_for(chunk))
        if verdict is None:
            raise JobError(
                f"{chunk.places.reject(0, '').source} gave other records the second time that it "
                "was read, or staged work was damaged.\nRun the command again. Steps before "
                "Deduplicate must give the same rows every time, so in place of chance, use a hash "
                "of the record."
            )
        return verdict

    def name_for(self, chunk: Chunk) -> str:
        """Names the verdict about a chunk, by a checksum of its texts."""
        checksum, is_chat = 0, holds_conversations(chunk, self.column)
        for name in COLUMNS if is_chat else [find_column(chunk.table, self.column).name]:
            data, offsets = Ragged.from_arrow(chunk.table[name])
            checksum = crc32c(data, crc32c(offsets, checksum))
        return verdict_name(chunk, self.node, checksum)


@dataclass(frozen=True)
class Keying(Step):
    """Takes the place of `step` in the first pass, and turns a chunk's records into their keys."""

    takes_empty_chunks: ClassVar[bool] = True

    step: Deduplication
    trial: Trial

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields the keys, bound for the verdict that the second pass will look for."""
        if not chunk.table.num_rows:
            yield without_rows(chunk, pa.table({}), np.empty(0, np.int64))
            return
        require_whole_records(chunk, self.step.name)
        is_lost = self.trial.lost_records(chunk)
        keys = key_chunk(chunk, self.step.column, is_lost, with_sketches=bool(self.step.threshold))
        yield replace(keys, shard=self.step.name_for(chunk))


@dataclass(frozen=True)
class Dropping(Step):
    """Takes the place of `step` and of all steps after it in the second pass."""

    takes_empty_chunks: ClassVar[bool] = True

    step: Deduplication
    trial: Trial

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Drops the duplicates, and applies the rest of the chunk's route as it was tried."""
        route = chunk.key.route
        (kept,) = apply_all(chunk, [self.step])
        return self.trial.followed(route[route.index(self.step.node) + 1 :], chunk, kept)
