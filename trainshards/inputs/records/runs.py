"""Runs: records of which only a text is wanted, so that many can be handled in one call."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.errors import JobError
from trainshards.core.field_paths import respelled, spelling_of, value_at
from trainshards.inputs.records.parser import ID_FIELDS, Found, SoleText
from trainshards.storage.decoding import BLOCK_BYTES

PLAIN = {str, int, float, bool}  # the types that `keep` takes without a check

SHORTEST_RUN = 16  # fewer records between two odd ones take less time one by one

_MOST_GATHERED = 4096


@dataclass(frozen=True)
class TextRun:
    """Sound records that follow each other: each one's text, size in bytes, and id or None.

    `fields` has their values for each field that is read beside the text. `lines` are the lines
    themselves, each with a newline, if they were asked for. If other lines lie among them,
    `back` says how far each lies before the position that the run is given with.
    """

    texts: pa.Array
    sizes: Array
    ids: list[Any]
    fields: dict[str, list[Any]]
    lines: pa.Array | None = None
    back: Array | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, records: slice) -> "TextRun":
        fields = {name: values[records] for name, values in self.fields.items()}
        own = None if self.lines is None else self.lines[records]
        back = None if self.back is None else self.back[records]
        return TextRun(
            self.texts[records], self.sizes[records], self.ids[records], fields, own, back
        )

    def positions(self, last: int) -> Array:
        """Gives each record's position, if the run is given with the position `last`."""
        return last - (np.arange(len(self))[::-1] if self.back is None else self.back)


def around_odd(
    odd: Sequence[int], count: int, run: TextRun | None
) -> Iterator[tuple[int, int, TextRun | None]]:
    """Cuts `count` records around the `odd` ones, which need a closer look, and yields the pieces.

    Args:
        odd: Their indices, in order.
        count: The number of all the records.
        run: The other records, or None if they have to go one by one too.

    Yields:
        Each piece's start and stop, and its run. A piece without one has to go one by one.
    """
    done = 0
    for skipped, (before, stop) in enumerate(itertools.pairwise([-1, *odd, count])):
        start = before + 1
        if run and (stop - start >= SHORTEST_RUN or not len(odd)):
            if done < start:
                yield done, start, None
            yield start, stop, run[start - skipped : stop - skipped] if len(odd) else run
            done = stop
    if done < count:
        yield done, count, None


def in_runs(found: Iterable[Found], wanted: SoleText | None) -> Iterator[Found]:
    """Gathers records that were parsed one by one into runs, where they allow that."""
    if not wanted or wanted.with_lines:
        yield from found
        return
    for batch in _batches(found):
        yield from _runs_in(batch, wanted)


def _batches(found: Iterable[Found]) -> Iterator[list[Found]]:
    batch, size = [], 0
    try:
        for one in found:
            batch.append(one)
            size += one[2]
            if size > BLOCK_BYTES or len(batch) == _MOST_GATHERED:
                yield batch
                batch, size = [], 0
    except JobError:
        yield batch  # a reader with a limit may stop before it comes to the damage
        raise
    yield batch


def _runs_in(batch: list[Found], wanted: SoleText) -> Iterator[Found]:
    records = [record if type(record) is dict else {} for _, record, _ in batch]
    spelled = spellings(set().union(*records), wanted)
    texts = list(map(dict.get, records, itertools.repeat(spelled.get(wanted.field, ""))))
    has_text = [type(text) is str and text != "" for text in texts]
    sound, run = list(itertools.compress(records, has_text)), None
    if sound and wanted.field in spelled and (beside := ids_and_fields(sound, spelled, wanted)):
        sizes = np.array([size for _, _, size in batch])[has_text]
        with suppress(UnicodeError):
            array = pa.array(list(itertools.compress(texts, has_text)), pa.large_string())
            run = TextRun(array, sizes, *beside)
    positions = np.array([position for position, _, _ in batch])
    odd = np.flatnonzero(np.logical_not(has_text)).tolist()
    for start, stop, own in around_odd(odd, len(batch), run):
        if own:
            last = batch[stop - 1][0]
            yield last, replace(own, back=last - positions[start:stop]), int(own.sizes.sum())
        else:
            yield from batch[start:stop]


def spellings(names: set[str], wanted: SoleText) -> dict[str, str]:
    """Maps the wanted fields to their spellings. It is empty if these records can form no run."""
    if len({name.casefold() for name in names}) < len(names):
        return {}  # each record must then decide for itself which spelling counts
    meant = respelled(names, [wanted.field, *wanted.unless, *ID_FIELDS])
    spelled = dict(zip(meant, names, strict=True))
    return {} if spelled.keys() & wanted.unless else spelled


def ids_and_fields(
    records: Sequence[dict[str, Any]], spelled: dict[str, str], wanted: SoleText
) -> tuple[list[Any], dict[str, list[Any]]] | None:
    """Gives what a TextRun has beside its texts, or None if a kept value needs a closer look.

    `spelled` are the `spellings` of all the records' fields.
    """
    names = set(spelled.values())
    fields = {name: _values_of(records, names, name) for name in wanted.beside}
    ids: list[Any] = [None] * len(records)
    for name in filter(None, map(spelled.get, reversed(ID_FIELDS))):
        ids = list(map(dict.get, records, itertools.repeat(name), ids))
    kept = itertools.chain.from_iterable(fields[name] for name in fields if name in wanted.kept)
    return (ids, fields) if PLAIN.issuperset(map(type, kept)) else None


def _values_of(records: Sequence[dict[str, Any]], names: set[str], name: str) -> list[Any]:
    """What `value_at` gives for each record. `names` has all their fields, each in one spelling."""
    first, *others = [name] if spelling_of(name, names) else name.split(".")
    values: Iterable[Any] = records
    for step in (spelling_of(first, names), *others):
        values = map(operator.itemgetter(step), values)
    try:
        return list(values)
    except (KeyError, TypeError):
        return [value_at(record, name) for record in records]
