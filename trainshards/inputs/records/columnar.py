"""Reads the rows of Parquet and Arrow files as records, and only the columns that are wanted."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrow_types import expanded_size, size_in_a_chunk
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.field_paths import holder_of, respelled, spelling_of
from trainshards.formats.arrow import arrow_batches
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.inputs.records import whole
from trainshards.inputs.records.kinds import RecordFile, Rules
from trainshards.inputs.records.parser import ID_FIELDS, NOT_UNICODE, Fields, Found, Parser
from trainshards.inputs.records.runs import PLAIN, TextRun, around_odd, spellings
from trainshards.storage.decoding import read_blocks

_BATCH_BYTES = 2**22
_ROWS_AT_ONCE = 256  # few, since a kept column may hold much in each


def parquet_records(
    source: RecordFile, file: BinaryIO, span: range | None, parser: Parser, rules: Rules
) -> Iterator[Found]:
    """Yields the rows of the row groups in `span`, or of all. Many may come as a TextRun."""
    with open_parquet(source, file) as parquet:
        span, schema = span or range(len(parquet.groups)), parquet.schema
        sized, columns = _columns_of(parser, schema, rules)
        number, as_record = int(parquet.starts[span.start]), parser.from_columns(schema)
        parquet.check_pages(span, columns)
        for group in span:
            for batch in parquet.batches(group, _BATCH_BYTES, columns):
                read = _only(batch, sized)
                size = size_in_a_chunk(read.nbytes, expanded_size(read))
                yield from _found_in(batch, size, number, as_record, source, parser, rules)
                number += batch.num_rows


def _columns_of(parser: Parser, schema: pa.Schema, rules: Rules) -> tuple[list[str], list[str]]:
    """Gives the columns that count towards a record's size, and all that are to be read.

    The size decides where chunks end, and so the order. Ids and kept fields must not change that.
    """
    sized = _columns_to_read(parser, schema, rules.split_field)
    return sized, list(
        dict.fromkeys([*sized, *_id_columns(schema), *_columns_to_keep(rules, schema)])
    )


def _only(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    return batch.drop_columns([name for name in batch.schema.names if name not in names])


def _found_in(
    batch: pa.RecordBatch,
    size: int,
    before: int,
    as_record: Callable[[Fields], Fields],
    source: RecordFile,
    parser: Parser,
    rules: Rules,
) -> Iterator[Found]:
    """Yields a batch of `size` bytes, after `before` other rows, in runs where it can."""
    size //= max(1, batch.num_rows)
    odd, run = _as_run(batch, size, parser, rules) or ([], None)
    for first, stop, own in around_odd(odd, batch.num_rows, run):
        if own:
            yield before + stop, own, size * len(own)
            continue
        for start in range(first, stop, _ROWS_AT_ONCE):
            some = batch.slice(start, min(_ROWS_AT_ONCE, stop - start))
            rows = _records(some, as_record, parser, source.file.path)
            for number, record in enumerate(rows, before + start + 1):
                yield number, record, size


def _as_run(
    batch: pa.RecordBatch, size: int, parser: Parser, rules: Rules
) -> tuple[list[int], TextRun] | None:
    """Gives the indices of the rows without text, and the others, of `size` bytes each, as a run.

    Gives None if any of those needs a closer look.
    """
    wanted, names = parser.sole_text, batch.schema.names
    if not wanted or parser.keeps_records or len(set(names)) < len(names):
        return None
    spelled = spellings(set(names), wanted)
    beside = {name: spelling_of(name, names) or "" for name in rules.beside}
    if wanted.field not in spelled or not all(beside.values()):
        return None
    texts = batch[spelled[wanted.field]]
    if pa.types.is_string_view(texts.type):  # as Polars writes it
        texts = texts.cast(pa.large_string())
    if not (pa.types.is_string(texts.type) or pa.types.is_large_string(texts.type)):
        return None
    has_text = pc.binary_length(texts).fill_null(0).to_numpy() > 0

    def sound(column: str) -> list[Any]:
        values = batch[column].to_pylist()
        return values if has_text.all() else list(itertools.compress(values, has_text.tolist()))

    texts = texts if has_text.all() else texts.filter(has_text)
    try:
        batch.validate(full=True)  # which checks the UTF-8
        fields = {name: sound(column) for name, column in beside.items()}
        id_name = next((spelled[name] for name in ID_FIELDS if name in spelled), None)
        ids = sound(id_name) if id_name else [None] * len(texts)
    except (ValueError, OverflowError):
        return None
    if not all(PLAIN.issuperset(map(type, fields[name])) for name in rules.keep.names):
        return None
    run = TextRun(texts.cast(pa.large_string()), np.full(len(texts), size), ids, fields)
    return np.flatnonzero(~has_text).tolist(), run


@contextmanager
def open_parquet(source: RecordFile, file: BinaryIO) -> Iterator[Decoder]:
    """Opens a Parquet file, even a compressed one. Arrow's errors in the block become JobError."""
    with _unpacked(source, file) as stream, errors_explained(source.file.path):
        yield Decoder(source.file.path, stream, stream, buffer_size=2**20)


@contextmanager
def _unpacked(source: RecordFile, file: BinaryIO) -> Iterator[Any]:
    """Yields the file, or a decompressed copy if it is compressed. Both formats need to seek."""
    if not source.compression:
        yield file
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(read_blocks(file, source.file.path, source.compression))
        copy.flush()
        yield copy


def _records(
    batch: pa.RecordBatch, as_record: Callable[[Fields], Fields], parser: Parser, path: str
) -> Iterator[Any]:
    """Yields the parser's record for each row, or the BadRecordError that stands for it."""
    rows, maps = batch, None
    if parser.keeps_records:
        rows = whole.for_python(batch, path, is_written=not parser.keeps_types)
        maps = None if parser.keeps_types else "strict"
    try:
        dicts = _as_dicts(rows, maps)
    except KeyError:
        raise JobError(f"{one_line(path)} has a map with a key twice, which JSON loses.") from None
    except OverflowError:
        raise JobError(f"{one_line(path)} has a date beyond the years 1 to 9999.") from None
    for number, row in enumerate(dicts):
        if not isinstance(row, dict):
            yield row
        elif parser.keeps_types:
            yield whole.Verbatim(as_record(row), whole.Row(batch, number))
        else:
            yield as_record(row)


def _as_dicts(batch: pa.RecordBatch, maps: str | None) -> list[Any]:
    """The rows as dicts. A row whose text is not UTF-8 gives its BadRecordError instead."""
    try:
        return list(batch.to_pylist(maps_as_pydicts=maps))
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            return [BadRecordError(NOT_UNICODE)]
        return [row for i in range(batch.num_rows) for row in _as_dicts(batch.slice(i, 1), maps)]


def arrow_records(
    source: RecordFile, file: BinaryIO, parser: Parser, rules: Rules
) -> Iterator[Found]:
    """Yields the rows of an Arrow file or stream. Many may come as a TextRun."""
    sized, number = list[str](), 0

    def columns(schema: pa.Schema) -> list[str]:
        sized[:], read = _columns_of(parser, schema, rules)
        return read

    with _unpacked(source, file) as stream, ExitStack() as held:
        # A local file is mapped, which costs no memory however large its batches are.
        name = getattr(stream, "name", None)
        if isinstance(name, str | Path) and "://" not in str(name):
            stream = held.enter_context(pa.memory_map(os.fsencode(name)))
        for batch in arrow_batches(stream, source.file.path, columns):
            as_record = parser.from_columns(batch.schema)
            for rows, size in _in_parts(batch, sized):
                yield from _found_in(rows, size, number, as_record, source, parser, rules)
                number += rows.num_rows


def _in_parts(batch: pa.RecordBatch, sized: list[str]) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Halves a batch until each part is small or a single row, and yields each with its size."""
    size = expanded_size(_only(batch, sized))
    if batch.num_rows > 1 and size > _BATCH_BYTES:
        yield from _in_parts(batch.slice(0, batch.num_rows // 2), sized)
        yield from _in_parts(batch.slice(batch.num_rows // 2), sized)
    else:
        yield batch, size


def _columns_to_read(parser: Parser, schema: pa.Schema, also: str | None) -> list[str]:
    """The file's columns that the parser wants, and the one that holds the field `also`."""
    names = dict(zip(respelled(schema.names, parser.fields), schema.names, strict=True))
    for path in parser.fields:
        # The parser is shown a path as if it were a column, and gets the one that it leads into.
        if "." in path and (holder := holder_of(path, schema.names)):
            names.setdefault(path, holder)
    wanted = [names[name] for name in parser.columns_among(list(names))]
    if also and (holder := holder_of(also, schema.names)):
        wanted.append(holder)
    return list(dict.fromkeys(wanted))


def _columns_to_keep(rules: Rules, schema: pa.Schema) -> list[str]:
    """The columns that hold what is kept or a step reads, or all if a reject has to list them."""
    holders = [holder_of(name, schema.names) for name in (*rules.keep.names, *rules.read_fields)]
    return list(dict.fromkeys(filter(None, holders) if all(holders) else schema.names))


def _id_columns(schema: pa.Schema) -> list[str]:
    """A list of the one column that holds the records' own ids, or else an empty list."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    is_usable = (pa.types.is_integer, pa.types.is_string, pa.types.is_large_string)
    names = filter(None, (spelling_of(name, kinds) for name in ID_FIELDS))
    return [name for name in names if any(test(kinds[name]) for test in is_usable)][:1]
