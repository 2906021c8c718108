"""Gives a plan's portions their places, and their chunks their keys."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from trainshards.core.chunk import Chunk
from trainshards.core.keys import ChunkKey, with_ends
from trainshards.inputs.digests import Digester, Share
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.plan import Plan, Portion
from trainshards.inputs.portion_sample import PortionSample, weight_of
from trainshards.inputs.shares import shares_of
from trainshards.storage.files import tapping


@dataclass(frozen=True)
class ReadTask:
    """A portion with its place in the plan.

    Attributes:
        is_last: Whether it is the plan's last.
        file_bytes: Its share of the size of the plan's files.
        split: The split that its rows go to. With None, the reader decides.
        shares: What it is to digest of the files that it reads.
        kept: Declares the kept columns, if the portion does not.
    """

    index: int
    portion: Portion
    is_last: bool
    file_bytes: float
    notices: tuple[str, ...]
    split: str | None
    shares: tuple[Share, ...] = ()
    kept: KeptAmongColumns | None = None

    def chunks(self, route: tuple[int, ...] = (), skip: Container[int] = ()) -> Iterator[Chunk]:
        """Reads the portion. `route` is for the keys, and `skip` numbers chunks to leave out."""
        share_before = 0.0
        digesters = list(map(Digester, self.shares))
        for number, chunk, is_last in with_ends(self._read(digesters)):
            share = 1.0 if is_last else chunk.share_read
            if number not in skip:
                yield replace(
                    chunk.noting(*self.notices) if number == 0 else chunk,
                    key=ChunkKey((self.index, number), (is_last,), route),
                    split=self.split or chunk.split,
                    file_bytes=(share - share_before) * self.file_bytes,
                    ends_source=self.is_last,
                    file_pieces=tuple(one.piece() for one in digesters) if is_last else (),
                )
            share_before = share

    def _read(self, digesters: list[Digester]) -> Iterator[Chunk]:
        """The taps are on only while the portion is being read, and not while steps run."""
        taps = {share.file: one.tap for share, one in zip(self.shares, digesters, strict=True)}
        chunks = self.portion.read()
        while True:
            with tapping(taps):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield self.kept(chunk) if self.kept else chunk


def tasks_of(
    plan: Plan,
    sample: PortionSample,
    split: str | None = None,
    *,
    digests: bool = False,
    kept: KeptAmongColumns | None = None,
) -> Iterator[ReadTask]:
    """One for each portion. The first carries the plan's notices.

    With `digests`, the tasks together digest every byte of the files.
    """

    def portions() -> Iterable[Portion]:
        return sample.portions if sample.has_all else plan.portions()

    notices = (*plan.notices, *plan.findings.notices())
    file_bytes = sum(file.size for file in plan.files)
    shares = shares_of(portions) if digests else itertools.repeat(())
    for index, portion in enumerate(portions()):
        yield ReadTask(
            index,
            portion,
            index == sample.count - 1,
            file_bytes * weight_of(portion) / sample.size,
            notices if index == 0 else (),
            split,
            next(shares),
            kept,
        )
