"""Takes the rows' origins through the sink, and writes their side files.

They are staged as columns beside the rows, so they follow any shuffle. The worker that writes a
shard of the output's first format takes those columns off, and writes that shard's side file. So
no process holds more than the rows that it is working on.

A path is longer than a short document's ids. So an entry leaves out its file if that is the file of
the entry before it: within its row, or within its chunk if the rows keep their order.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.catalog.manifest import origin_of
from trainshards.core.arrays import Array, Ragged, contiguous, narrowed, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import RAGGED, TOKENS, auxiliary, columns_of, concatenated, make_table
from trainshards.core.origins import NO_SPAN, ROW_END, SourceFile
from trainshards.core.sequences import ids_among, token_counts
from trainshards.sink.lines import LinesBefore
from trainshards.sink.target import Target

_NUMBERS = auxiliary("origin_numbers", "int64", RAGGED)  # from POSITION to OFFSET, for each entry
_FILES = auxiliary("origin_files", "bytes", RAGGED)  # empty where it is that of the entry before
_IDS = auxiliary("origin_ids", "bytes", RAGGED)
STAGED_NAMES = (_NUMBERS.name, _FILES.name, _IDS.name)

_GROUP_LINES = 2**15  # about so many are unpacked to read one row's origins
_SCHEMA = pa.schema(
    [
        pa.field("row", pa.int64(), nullable=False),
        pa.field("source", pa.dictionary(pa.int32(), pa.binary()), nullable=False),
        pa.field("unit", pa.dictionary(pa.int32(), pa.string()), nullable=False),
        pa.field("position", pa.int64(), nullable=False),
        pa.field("id", pa.string()),
        pa.field("start", pa.int64()),
        pa.field("stop", pa.int64()),
        pa.field("offset", pa.int64()),
    ]
)


def staged_origins(target: Target, chunk: Chunk) -> pa.Table:
    """Makes the columns that are staged beside a chunk's rows. The chunk must have some."""
    origins = chunk.places.row_origins()
    file_numbers, positions, starts, stops, offsets = origins.numbers.T
    has_one_each = bool((np.diff(origins.bounds) == 1).all())
    rows = origins.bounds[:-1] if has_one_each else origins.rows
    ids = ids_among(columns_of(chunk.table))
    if ids is None or ids.role != TOKENS:
        stops = np.full(len(stops), ROW_END)
    elif (is_open := stops == ROW_END).any():
        tokens = token_counts(chunk.table, origin_of(target.identity)[1].get("eod_id"))
        lengths = np.clip(tokens, 0, pc.list_value_length(chunk.table[ids.name]).to_numpy())
        stops = np.where(is_open, lengths if has_one_each else lengths[rows], stops)
    numbers = np.column_stack(list(map(narrowed, (positions, starts, stops, offsets))))
    is_named = np.ones(len(file_numbers), bool)
    is_named[1:] = file_numbers[1:] != file_numbers[:-1]
    if target.shuffle_seed is not None or target.of_keys:
        is_named |= np.diff(rows, prepend=-1) != 0
    named = Ragged.from_arrow(origins.files.take(file_numbers[is_named]))
    files = Ragged(named.values, named.offsets[offsets_of(is_named)]).to_binary()
    has_ids = origins.ids.total_values_length > 0

    def by_row(values: pa.Array, per_entry: int = 1) -> pa.Array:
        if has_one_each:  # offsets would take as much room as a short document's ids
            return pa.FixedSizeListArray.from_arrays(values, per_entry)
        return pa.ListArray.from_arrays(pa.array(per_entry * origins.bounds, pa.int32()), values)

    arrays = {
        _NUMBERS: by_row(pa.array(numbers.ravel()), 4),
        _FILES: by_row(files.cast(pa.binary())),
        _IDS: by_row(origins.ids.cast(pa.binary()) if has_ids else pa.nulls(len(files))),
    }
    return make_table(arrays)


def last_file(staged: pa.Table) -> bytes:
    """The encoded file of the last entry that names one, or nothing."""
    files = contiguous(staged[_FILES.name]).flatten()
    named = np.flatnonzero(pc.binary_length(files).to_numpy())
    return bytes(files[named[-1]].as_py()) if len(named) else b""


def writing_origins(
    tables: Iterable[pa.Table], path: Path, lines_before: LinesBefore, file_before: bytes
) -> Iterator[pa.Table]:
    """Passes a shard's rows on without their origins, which it writes to `path`.

    `file_before` is the `last_file` of the rows that come before the shard's first in its chunk.
    The row groups end where they do however the rows come, so the bytes depend on the rows alone.
    """
    import pyarrow.parquet as pq

    with (
        open(path, "wb") as file,
        pq.ParquetWriter(
            file,
            _SCHEMA,
            compression="zstd",
            use_dictionary=["source", "unit"],
            column_encoding=dict.fromkeys(("row", "position"), "DELTA_BINARY_PACKED")
            | dict.fromkeys(("start", "stop", "offset"), "BYTE_STREAM_SPLIT"),
            write_statistics=["row"],
            write_batch_size=_GROUP_LINES,
            store_schema=False,
        ) as writer,
        ThreadPoolExecutor(1) as thread,  # it writes the groups while the caller writes the rows
    ):
        first, waiting = 0, list[pa.Table]()

        def write_group(parts: list[pa.Table]) -> None:
            nonlocal first, file_before
            staged = concatenated(parts)
            if (lines := origin_lines(staged, first, lines_before, file_before)).num_rows:
                writer.write_table(lines, row_group_size=lines.num_rows)
            first += staged.num_rows
            file_before = last_file(staged) or file_before

        room = _GROUP_LINES
        for table in tables:
            rest, groups = table.select(STAGED_NAMES), []
            sizes = np.maximum(1, pc.list_value_length(rest[_IDS.name]).to_numpy())
            while rest.num_rows:
                totals = np.cumsum(sizes[:room])
                count = min(len(totals), int(np.searchsorted(totals, room)) + 1)
                waiting.append(rest[:count])
                rest, sizes, room = rest[count:], sizes[count:], room - int(totals[count - 1])
                if room <= 0:
                    groups.append(thread.submit(write_group, waiting))
                    waiting, room = [], _GROUP_LINES
            # A copy, since a slice would keep all the table's tokens in memory.
            if waiting and table.num_columns > len(STAGED_NAMES):
                waiting[-1] = waiting[-1].take(np.arange(waiting[-1].num_rows))
            yield table.drop_columns(list(STAGED_NAMES))
            for group in groups:
                group.result()
        if waiting:
            write_group(waiting)


def origin_lines(
    staged: pa.Table, first_row: int, lines_before: LinesBefore, file_before: bytes = b""
) -> pa.Table:
    """Turns the staged columns of some rows into the lines of a side file."""
    values, bounds = Ragged.from_arrow(staged[_NUMBERS.name])
    positions, starts, stops, offsets = values.reshape(-1, 4).T.astype(np.int64, order="C")
    texts = contiguous(staged[_FILES.name]).flatten()
    is_named = pc.binary_length(texts).to_numpy() > 0
    named = texts if is_named.all() else texts.filter(is_named)
    if len(texts) and not is_named[0]:
        named, is_named[0] = pa.concat_arrays([pa.array([file_before], named.type), named]), True
    distinct = named.dictionary_encode()
    runs = distinct.indices.to_numpy(), np.diff(np.flatnonzero(is_named), append=len(texts))
    paths, units, first_bytes = SourceFile.decoded_all(distinct.dictionary)
    shifts = np.zeros(len(paths), np.int64)
    for cut in np.flatnonzero(first_bytes).tolist():
        path = paths[cut].as_py().decode(errors="surrogatepass")
        shifts[cut] = lines_before.of(path, int(first_bytes[cut]))
    has_no_span = (stops == ROW_END) | (offsets == NO_SPAN)
    rows, numbers_per_row = np.arange(first_row, first_row + staged.num_rows), np.diff(bounds)
    columns = [
        rows if (numbers_per_row == 4).all() else np.repeat(rows, numbers_per_row // 4),
        _repeated(paths, *runs),
        _repeated(units, *runs),
        positions + np.repeat(shifts[runs[0]], runs[1]),
        _record_ids(contiguous(staged[_IDS.name]).flatten().cast(pa.string())),
        _with_nulls(pa.array(starts), has_no_span),
        _with_nulls(pa.array(stops), has_no_span),
        _with_nulls(pa.array(offsets), offsets < 0),
    ]
    return pa.table(columns, schema=_SCHEMA)


def _record_ids(ids: pa.Array) -> pa.Array:
    """Makes a null of each staged id that stands for none."""
    if ids.null_count == len(ids):
        return ids
    return pc.if_else(pc.is_in(ids, pa.array(["", "null"])), None, ids)


def _repeated(values: pa.Array, indices: Array, counts: Array) -> pa.DictionaryArray:
    """Gives `counts[i]` times the value at `indices[i]`, for each i."""
    coded = values.dictionary_encode()
    codes = np.repeat(coded.indices.to_numpy()[indices], counts)
    return pa.DictionaryArray.from_arrays(codes, coded.dictionary, safe=False)


def _with_nulls(values: pa.Array, is_null: Array) -> pa.Array:
    if is_null.all():
        return pa.nulls(len(values), values.type)
    return pc.if_else(is_null, None, values) if is_null.any() else values
