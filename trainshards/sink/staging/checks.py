"""What the sink checks in each chunk, before it stages the rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trainshards.catalog.manifest import origin_of
from trainshards.catalog.records import RECORD
from trainshards.core.arrays import Ragged, contiguous, numbers_in
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    MESSAGES,
    METADATA,
    TOKENS,
    columns_of,
    ordinary_names,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import is_per_sequence
from trainshards.core.sequences import ids_among, sequence_lengths, sequences_of
from trainshards.core.stats import TableStats
from trainshards.core.whole_records import record_among
from trainshards.ops.earlier_fit import EarlierFit
from trainshards.sink.target import Target

_MOST_WIDTHS = 8
_VARIES = -1


def require_boundaries(chunk: Chunk, target: Target) -> None:
    """Raises JobError if a format without rows would join a cut document to unrelated text.

    Formats such as nanoGPT's are one running text, in which only the EOD parts two documents. A
    document that was cut to fit a row has no EOD there.
    """
    format = next((format for format in target.formats if format.is_running_text), None)
    if format is None or not chunk.table.num_rows:
        return
    origin, ids = origin_of(target.identity), ids_among(columns_of(chunk.table))
    eod_id = origin[1].get("eod_id")
    # Rows that were cut from one running text go on from each other, unless they are shuffled.
    goes_on = target.identity["settings"].get("fit") == "concat" and target.shuffle_seed is None
    if goes_on or ids is None or eod_id is None or not EarlierFit.of([origin]):
        return
    rows = Ragged.from_arrow(chunk.table[ids.name])
    owners, starts, lengths = sequences_of(sequence_lengths(chunk.table, ids, eod_id))
    ends = rows.offsets[owners] + starts + lengths
    # The EOD may be the sequence's last id, or the first of the padding after it.
    after = np.minimum(ends, rows.offsets[owners + 1] - 1)
    if ((rows.values[ends - 1] != eod_id) & (rows.values[after] != eod_id)).any():
        raise JobError(
            f"The format {format.name} is one running text, in which the pieces of cut documents "
            f"would run into other text.\nUse --for {format.name}, which ends each document."
        )


def writable_part(chunk: Chunk, target: Target) -> Chunk:
    """Drops the columns that no format takes, and rejects the records that a format cannot hold."""
    if not chunk.table.num_rows or target.of_keys:
        return chunk
    _require_records_alone(chunk, target)
    chunk = _without_unheld_fields(chunk, target)
    formats, rejected = target.formats, len(chunk.rejects)
    columns = [c for c in columns_of(chunk.table) if any(one.takes(c) for one in formats)]
    for format in formats if with_role(columns, MESSAGES) else ():
        if not (format.holds_messages or format.is_beside_shards):
            raise JobError(
                f"Trainers read prompts from parquet, so leave {format.name} out of `format`."
            )
    held = {format.name: format.columns_among(columns) for format in formats}
    for format in formats:
        if lacking := [c.name for c in columns if format.takes(c) and c not in held[format.name]]:
            chunk = chunk.noting(f"The format {format.name} has no place for {lacking[0]}.")
    columns = [column for column in columns if any(column in own for own in held.values())]
    chunk = chunk.with_table(chunk.table.select([column.name for column in columns]))
    chunk = chunk.rejecting_nulls(chunk.table.column_names)
    for format in formats:
        chunk = format.adapt(chunk)
    for format in formats:
        if chunk.table.num_rows:
            chunk = format.screen(chunk)
    if len(chunk.rejects) > rejected and any(map(is_per_sequence, columns)):
        # Rejecting the row would lose the other records in it, with no entry for them.
        raise JobError(
            f"A packed row cannot be written, since {chunk.rejects[-1].reason}.\n"
            "Do not keep that field, or mend or filter such records before they are packed."
        )
    return chunk


def _require_records_alone(chunk: Chunk, target: Target) -> None:
    """Raises JobError unless whole records, if there are any, can be written as they came."""
    if not (record := record_among(columns_of(chunk.table))):
        return
    needed = "parquet" if record.struct_schema else "jsonl"
    if [format.name for format in target.formats] != [needed]:
        raise JobError(
            f"These are whole records, which only the format {needed} holds.\n"
            "To make rows of them, give them to `beam-jobs lm_corpus` or `beam-jobs chat`."
        )
    if len(ordinary_names(chunk.table)) > 1:
        raise JobError(
            "Whole records are written as they came, so there is no place for other columns.\n"
            f"Put SelectColumns({record.name!r}) before the sink."
        )


def _without_unheld_fields(chunk: Chunk, target: Target) -> Chunk:
    """Drops the kept fields that a format has no place for, since they may only feed a step.

    A field that `--keep` names stays, so that the format's own check refuses it. The exception is a
    format of only ids: it gets here with that flag only beside another sink, which writes the
    field.
    """
    flagged = target.command.keep
    for format in target.formats:
        kept = with_role(columns_of(chunk.table), METADATA)
        names = [c.name for c in kept if not format.holds_kept(c)]
        if not format.holds_only_ids:
            names = [name for name in names if name not in flagged]
        if names:
            why = "holds only ids" if format.holds_only_ids else "cannot hold every kept field"
            notice = f"The format {format.name} {why}, so these are left out: {', '.join(names)}."
            chunk = chunk.with_table(chunk.table.drop_columns(names)).noting(notice)
    return chunk


class Width(NamedTuple):
    """Says that `rows` rows from the file `path` have `elements` each in `column`.

    The sink collects these to warn of inputs that each have rows of one width, but not the same
    width. No trainer can batch such rows. `elements` is -1 if one file's rows differ.
    """

    column: str
    elements: int
    path: str = ""
    rows: int = 0


def widths_in(chunk: Chunk, stats: TableStats) -> tuple[Width, ...]:
    """Gives, for each column of lists and each width, the input file with most rows of it."""
    entries = [one for one in stats.by_column if one.column.shape and one.column.is_number]
    entries = [one for one in entries if one.column.role != METADATA]
    if RECORD.name in chunk.table.column_names:  # conversations are equally long only by chance
        entries = [
            one for one in entries if one.column.role == TOKENS and one.column.pad is not None
        ]
    if not entries:
        return ()
    if len(chunk.places.origins) == 1:  # as is usual, and then the stats say it all
        path = chunk.places.origins[0].path
        return tuple(
            Width(one.column.name, one.longest, path, stats.rows)
            if one.shortest == one.longest
            else Width(one.column.name, _VARIES)
            for one in entries
        )
    origins, first_rows, places, rows = np.unique(
        chunk.places.origin_ids, return_index=True, return_inverse=True, return_counts=True
    )
    found = []
    for name in (entry.column.name for entry in entries):
        lengths = numbers_in(contiguous(chunk.table[name])).lengths
        widths = lengths[first_rows]
        if (lengths != widths[places]).any() or len(np.unique(widths)) > _MOST_WIDTHS:
            found.append(Width(name, _VARIES))
            continue
        for width in np.unique(widths).tolist():
            most = np.argmax(rows * (widths == width))
            path = chunk.places.origins[origins[most]].path
            found.append(Width(name, width, path, int(rows[most])))
    return tuple(found)


def fullest(widths: Iterable[Width]) -> tuple[Width, ...]:
    """Keeps, for each column and width, the entry with the most rows. No warning needs another."""
    known: dict[tuple[str, int], Width] = {}
    for width in widths:
        kind = width.column, width.elements
        if kind not in known or width.rows > known[kind].rows:
            known[kind] = width
    return tuple(known.values())


def width_warnings(widths: Iterable[Width]) -> Iterator[str]:
    """Warns of the first column whose width differs between inputs. Others likely do so too."""
    columns: dict[str, dict[int, Width]] = defaultdict(dict)
    for width in fullest(widths):
        columns[width.column][width.elements] = width
    for name, known in columns.items():
        paths = {width.path for width in known.values() if width.rows > 1}
        if 1 < len(known) == len(paths):  # or else the rows are ragged on purpose
            listed = list(known.values())[:_MOST_WIDTHS]
            phrases = "; ".join(f"{width.elements} in {width.path}" for width in listed)
            yield (
                f"Warning: the width of {name!r} is {phrases}. A trainer that expects one width "
                "cannot batch these rows together."
            )
            return
