"""The benchmarks of a job, read and indexed once by the launcher, and packed for the workers."""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.cleaning.decontamination.fields import (
    Parts,
    as_bytes,
    long_fields,
    parts_of,
    rivals_of,
    texts_of,
)
from trainshards.cleaning.decontamination.files import Record, list_benchmarks, read_records
from trainshards.core.arrays import Array, Ragged
from trainshards.core.display import one_line, plural
from trainshards.core.errors import JobError, UsageError
from trainshards.core.field_paths import field_names
from trainshards.core.notices import BenchmarkSearched
from trainshards.inputs.records.kinds import RecordFile
from trainshards.inputs.records.parser import ID_FIELDS
from trainshards.kernels.overlap import TextIndex, index_texts
from trainshards.sink.target import Target
from trainshards.storage.listing import Listing, Paths, as_patterns
from trainshards.storage.locations import Location

_IDS = (*ID_FIELDS, "task_id", "question_id", "query_id", "unique_id")
_LONGEST_ID = 256
_MOST_BYTES = 2**28  # of text. The launcher needs about 20 times as much memory.
_BENCHMARKS_TOLD = 10
_FIELDS_TOLD = 20
_ROOM_FOR_SCHEMA = 2**14


class _Item(NamedTuple):
    place: dict[str, Any]
    parts: Parts


class _Texts(NamedTuple):
    """The texts to search for, each with its benchmark's index. The rest is as in `Tables`."""

    texts: Ragged
    groups: Array
    items: Ragged
    places: Ragged


class Tables(NamedTuple):
    """What a worker needs of a suite. Its items are numbered through all the benchmarks.

    Attributes:
        items: For each of the texts, the items that have it.
        places: For each item, what `place_of` gives, as JSON.
    """

    texts: TextIndex
    items: Ragged
    places: Ragged

    def place_of(self, item: int) -> tuple[int, int, dict[str, Any]]:
        """Gives the index of an item's benchmark, its number in that from 1, and its place."""
        (content,) = self.places.views([item])
        return tuple(json.loads(content.tobytes()))


@dataclass(frozen=True)
class Suite:
    """Benchmarks, ready to be searched for.

    Attributes:
        notices: Sentences that tell the user how they were read.
        content: The `Tables` in Arrow's format. It is None once they are staged.
        staged: The files that then hold them, of which a finished sink may have removed some.
    """

    benchmarks: tuple[BenchmarkSearched, ...]
    notices: tuple[str, ...]
    content: pa.Buffer | None = field(repr=False)
    staged: tuple[Location, ...] = ()

    def staged_for(self, targets: Sequence[Target]) -> "Suite":
        """Saves the tables in each work folder, and gives a copy that is small to pickle."""
        name = f"benchmarks-{hashlib.sha256(self.content or b'').hexdigest()[:32]}"
        paths = tuple(target.staging / name for target in targets)
        for target, path in zip(targets, paths, strict=True):
            target.save(path, [self.content], durable=False)
        return replace(self, content=None, staged=paths)

    def tables(self) -> Tables:
        """Gives the tables, without copying them. Workers share a staged file's memory."""
        content = self.content or _staged_content(self.staged)
        batch = pa.ipc.open_stream(pa.py_buffer(content)).read_next_batch()
        *index, items, item_offsets, places, offsets = (
            one.values.to_numpy() for one in batch.columns
        )
        return Tables(TextIndex(*index), Ragged(items, item_offsets), Ragged(places, offsets))


@functools.lru_cache(2)
def _staged_content(paths: tuple[Location, ...]) -> Any:
    for path in paths:
        if size := storage.size_of(path):
            return storage.read_range(path, range(size))
    raise JobError(f"The index of the benchmarks, {paths[0]}, has gone. Run the command again.")


def read_suite(paths: Paths, named: Sequence[str] = ()) -> Suite:
    """Reads and indexes benchmarks. `named` are the fields to take, where a benchmark has them."""
    # Indexing needs much memory, so it starts only once the items' objects are gone.
    benchmarks, notices, arrays = _gathered(paths, named)
    return Suite(benchmarks, notices, _packed(arrays))


def _gathered(
    paths: Paths, named: Sequence[str]
) -> tuple[tuple[BenchmarkSearched, ...], tuple[str, ...], _Texts]:
    """Reads benchmarks, and gives the notices about them, and their texts."""
    listing, sources = list_benchmarks(as_patterns(paths), named)
    benchmarks, remarks, places = [], [], list[str]()
    owners: dict[tuple[int, str], list[int]] = defaultdict(list)
    for number, (name, own) in enumerate(_read_items(listing, sources, named).items()):
        parts = [item.parts for item in own]
        texts, fields = texts_of(parts)
        _check_texts(name, parts, texts, fields, named)
        for ordinal, (item, of_item) in enumerate(zip(own, texts, strict=True), 1):
            for text in of_item:
                owners[number, text].append(len(places))
            places.append(json.dumps([number, ordinal, item.place]))
        short = [item.place for item, found in zip(own, texts, strict=True) if not found]
        remarks.append(_remarks([path for path in long_fields(parts) if path not in fields], short))
        # A benchmark is the same wherever its files lie.
        content = json.dumps([texts, [(i.place["position"], i.place.get("id")) for i in own]])
        digest = hashlib.sha256(content.encode()).hexdigest()[:32]
        searched = BenchmarkSearched(name, digest, ", ".join(fields), len(own), len(short))
        benchmarks.append(searched)
    del own, parts, texts, content  # the arrays need their memory
    notices = (*listing.notices(), *_notices(benchmarks, remarks))
    items = Ragged.from_arrow(pa.array(list(owners.values()), pa.list_(pa.int32())))
    groups = np.array([number for number, _ in owners], np.int32)
    arrays = _Texts(as_bytes([text for _, text in owners]), groups, items, as_bytes(places))
    return tuple(benchmarks), notices, arrays


def _read_items(
    listing: Listing, sources: list[RecordFile], named: Sequence[str]
) -> dict[str, list[_Item]]:
    """Gives each benchmark's items, by its path."""
    items: dict[str, list[_Item]] = defaultdict(list)
    size = 0
    for source in sources:
        for records in read_records(source, named):
            # Where each item has a file of its own, as in MATH, the folder is the benchmark.
            name = records[0].source if records[1:] else listing.root_of(source.file.path)
            own = [_Item(_place_of(record), parts_of(record.fields, named)) for record in records]
            if not any(item.parts.questions or item.parts.passages for item in own):
                raise _no_text(source.file.path, records)
            items[name] += own
            size += sum(map(len, {t for _, p in own for _, t in p.questions + p.passages}))
            if size > _MOST_BYTES:
                raise JobError(
                    "The benchmarks hold over 256 MiB of text. Name only their test sets."
                )
    taken = {path for own in items.values() for item in own for path, _ in item.parts.questions}
    for name in set(named) - taken:
        raise UsageError(f"`decontaminate_fields` names {name!r}, where no benchmark has text")
    return items


def _check_texts(
    name: str, items: list[Parts], texts: list[list[str]], fields: list[str], named: Sequence[str]
) -> None:
    """Raises JobError if a search for these texts would not find a benchmark's items."""
    is_guessed, taken = set(named).isdisjoint(fields), ", ".join(fields)
    distinct = {text for own in texts for text in own}
    is_one_question = len(distinct) == 1 and all(texts) and not any(i.passages for i in items)
    if is_guessed and (rivals := rivals_of(items, texts)):
        problem = f"may have its items in {', '.join(rivals[:_FIELDS_TOLD])}, and not in {taken}"
    elif not distinct:
        problem = f"has nothing to search for, since its items are all too short in {taken}"
    elif is_guessed and is_one_question and len(items) > 2:
        problem = f"has nothing to search for, since its items are all the same in {taken}"
    else:
        return
    choices = list(dict.fromkeys([*fields, *long_fields(items)]))
    raise JobError(
        f"The benchmark {one_line(f'{name} {problem}')}.\nLeave it out, or set "
        f"`decontaminate_fields` to the fields that hold its items, such as some of: "
        f"{one_line(', '.join(choices[:_FIELDS_TOLD]))}"
    )


def _packed(gathered: _Texts) -> pa.Buffer:
    """Indexes the texts, and makes the `Tables`."""
    texts, groups, items, places = gathered
    arrays = [*index_texts(texts, items.values[items.offsets[:-1]], groups), *items, *places]
    columns = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in arrays]
    batch = pa.record_batch(columns, list(map(str, range(len(columns)))))
    # A buffer that grows would take twice the memory.
    packed = pa.allocate_buffer(pa.ipc.get_record_batch_size(batch) + _ROOM_FOR_SCHEMA)
    with pa.ipc.new_stream(file := pa.FixedSizeBufferWriter(packed), batch.schema) as writer:
        writer.write_batch(batch)
    return packed[: file.tell()]


def _place_of(record: Record) -> dict[str, Any]:
    place = {"source": record.source, "unit": record.unit, "position": record.position}
    for id in (record.fields[name] for name in _IDS if name in record.fields):
        if type(id) is int or (type(id) is str and len(id) <= _LONGEST_ID):
            return place | {"id": id}
    return place


def _no_text(path: str, records: list[Record]) -> JobError:
    if not records:
        return JobError(f"The benchmark {one_line(path)} has no items.")
    return JobError(
        f"Cannot tell where the benchmark {one_line(records[0].source)} has its text.\n"
        f"Set `decontaminate_fields` to some of: {field_names(records[0].fields)}"
    )


def _remarks(unused: list[str], short: list[dict[str, Any]]) -> str:
    """Words what is not searched for: the long fields, and the places of the short items."""
    line = f" Long fields that are not used: {', '.join(unused[:_FIELDS_TOLD])}." if unused else ""
    if short:
        first = f"{short[0]['unit']} {short[0]['position']}"
        line += f" Too short to search for: {len(short):,} (first: {first})."
    return line


def _notices(benchmarks: list[BenchmarkSearched], remarks: list[str]) -> Iterator[str]:
    for one, remark in list(zip(benchmarks, remarks, strict=True))[:_BENCHMARKS_TOLD]:
        line = f"The benchmark {one.source} has {plural(one.items, 'item')}, in: {one.fields}."
        yield one_line(line + remark)
    if others := benchmarks[_BENCHMARKS_TOLD:]:
        yield f"The manifest will list {plural(len(others), 'more benchmark')}."
