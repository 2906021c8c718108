"""Finds what an earlier run staged. Each reader does that for its own portions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from trainshards import storage
from trainshards.core.chunk import Chunk
from trainshards.core.keys import is_whole
from trainshards.inputs.read_task import ReadTask
from trainshards.sink.staging.chunk_file import DamagedChunkError
from trainshards.sink.staging.chunks import Receipt, load_receipt, portion_of, staged_names
from trainshards.sink.target import Target


@dataclass(frozen=True)
class Kept:
    """Stands for a chunk that is staged already. Steps hand it on untouched."""

    name: str


def kept_or_read(
    tasks: list[ReadTask], route: tuple[int, ...], target: Target
) -> Iterator[Chunk | Kept]:
    """Reads only what is not staged, or is damaged. The source must feed nothing but `target`."""
    (first_portion,) = (first for way, first in target.first_portions.items() if way[0] == route[0])
    names = defaultdict(list)
    for group in {target.group_of(first_portion + task.index) for task in tasks}:
        for name in staged_names(target, group):
            names[portion_of(name) - first_portion].append(name)
    for task in tasks:
        kept = _kept_of(target, names[task.index])
        yield from (Kept(receipt.name) for receipt in kept)
        if not is_whole([receipt.key for receipt in kept], 1):
            yield from task.chunks(route, skip={receipt.key.path[1] for receipt in kept})


def _kept_of(target: Target, names: list[str]) -> list[Receipt]:
    found = storage.for_each(target.output, lambda name: _sound_receipt(target, name), names)
    kept = _of_whole_chunks(filter(None, found))
    if names:
        target.progress.report(
            "kept",
            chunks=len(kept),
            records=sum(receipt.counts["records_read"] for receipt in kept),
            bytes=sum(receipt.file_bytes for receipt in kept),
            damaged=found.count(None),
        )
    return kept


def _sound_receipt(target: Target, name: str) -> Receipt | None:
    try:
        # An object is stored whole or not at all.
        return load_receipt(target, name, check_rows=isinstance(target.output, Path))
    except DamagedChunkError:
        return None


def _of_whole_chunks(receipts: Iterable[Receipt]) -> list[Receipt]:
    """In order. Steps may cut a chunk into pieces, and it is read again if any is missing."""
    by_key = {receipt.key: receipt for receipt in sorted(receipts, key=lambda one: one.name)}
    chunks = (list(keys) for _, keys in groupby(sorted(by_key), lambda key: key.path[:2]))
    return [by_key[key] for keys in chunks if is_whole(keys, 2) for key in keys]
