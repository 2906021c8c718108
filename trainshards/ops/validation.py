"""Sets some records aside for validation.

Usually a hash of the seed and of the record's content, its place or one of its fields decides, so
every worker and every run chooses the same records. A split by tail cuts each document instead.
"""

import difflib
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from trainshards.catalog.manifest import are_conversations, origin_of
from trainshards.catalog.outputs import Output
from trainshards.catalog.records import OPENING, read_records, records_in
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged, ends_with, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    METADATA,
    WHOLE_RECORD,
    Column,
    columns_of,
    ordinary_names,
    with_columns,
)
from trainshards.core.errors import JobError
from trainshards.core.field_paths import spelling_of
from trainshards.core.hashing import ABSENT, field_hashes, mixed, row_hashes
from trainshards.core.origins import SourceFile
from trainshards.core.sequences import ids_among, ids_column, sequence_lengths, sequences_of
from trainshards.formats.bin import NUM_WORDS
from trainshards.ops.alignment import aligned_columns, ranges_of, reject_misaligned, with_eods
from trainshards.ops.pack import packed
from trainshards.ops.pad import padded_rows
from trainshards.ops.step import Step
from trainshards.ops.unpack import Unpacking, has_seq_lengths

_FEWEST_TOKENS = 16  # shorter sequences, such as the rest of a cut document, are equal by chance


@dataclass(frozen=True)
class HeldOut:
    """Stops a job whose inputs train on text that another of them holds out for validation.

    Inputs that were split by content, with one seed and share, cannot overlap in that way. Others
    can, so this has their validation shards, each with the folder of its output.
    """

    shards: tuple[tuple[str, StoredShard], ...]
    eod_id: int | None

    @classmethod
    def of(cls, outputs: Sequence[Output], eod_id: int | None) -> "HeldOut | None":
        """Gives None if the outputs were split alike, or none has documents for validation."""
        origins = [origin_of(output.manifest)[1] for output in outputs]
        ways = {tuple(map(one.get, ("validation_fraction", "seed", "split_by"))) for one in origins}
        if len(ways) < 2:
            return None
        shards = tuple(
            (str(output.folder), shard)
            for output, settings in zip(outputs, origins, strict=True)
            if settings.get("objective") == "causal_lm" or are_conversations(settings)
            for shard in output.shards(
                [s for s in output.manifest["shards"] if s["split"] == "validation"]
            )
        )
        return cls(shards, eod_id) if shards else None

    def check(self, chunk: Chunk) -> None:
        """Raises JobError if a training row holds a document that another input holds out."""
        entries = records_in(chunk.table)
        if entries is None:
            hashes, rows = _hashes_in(chunk.table, self.eod_id)
        else:  # conversations belong together if they have the same first question
            hashes, rows = entries[:, OPENING], np.arange(len(entries))
        for folder, held in _hashes_by_folder(self, entries is not None).items():
            places = np.minimum(np.searchsorted(held, hashes), len(held) - 1)
            for row in rows[held[places] == hashes].tolist():
                source = chunk.places.reject(row, "").source
                if not f"{source}/".startswith(f"{folder}/"):
                    raise JobError(
                        f"{source} has training text that {folder} holds out for validation.\n"
                        "Make all the inputs with the same `validation_fraction` and `seed`, so "
                        "that equal documents land on one side."
                    )


@functools.lru_cache(2)
def _hashes_by_folder(held: HeldOut, by_openings: bool) -> dict[str, Array]:
    """Reads the validation splits, once in each worker, and gives each output's sorted hashes.

    They are those of the documents, or with `by_openings` of the conversations' first questions.
    """
    found: dict[str, list[Array]] = {}
    for folder, shard in held.shards:
        if not by_openings:
            tables = map(shard.as_declared, shard.open().tables())
            found.setdefault(folder, []).extend(_hashes_in(one, held.eod_id)[0] for one in tables)
        elif shard.records:
            entries = read_records(shard, range(shard.rows or 0))
            found.setdefault(folder, []).append(entries[:, OPENING])
    joined = {folder: np.unique(np.concatenate(parts)) for folder, parts in found.items()}
    return {folder: hashes for folder, hashes in joined.items() if len(hashes)}


def _hashes_in(table: pa.Table, eod_id: int | None) -> tuple[Array, Array]:
    """Gives the hash and the row of each sequence that is too long to be equal by chance."""
    ids = ids_among(columns_of(table)) if table.num_rows else None
    if ids is None:
        return np.empty(0, np.uint64), np.empty(0, np.int64)
    rows, starts, lengths = sequences_of(sequence_lengths(table, ids, eod_id))
    rows, starts, lengths = (one[lengths >= _FEWEST_TOKENS] for one in (rows, starts, lengths))
    sequences = Ragged.from_arrow(table[ids.name]).ranges(rows, starts, lengths)
    return row_hashes(pa.table({ids.name: sequences.to_arrow()}), [ids]), rows


VALIDATION = "validation"
BY_PLACE, BY_CONTENT, BY_TAIL = "place", "content", "tail"

_UNKNOWN_GROUP = (
    "Records of {} go on from the record before them, and their content does not show which "
    "belong together. So they would land in both splits.\n"
    "Set `split_by` to a field that they share, such as the id of their dialog."
)
_MANY_DOCUMENTS = (
    "`split_by=tail` cut each of several documents in two. `split_by=content` keeps them whole."
)


@dataclass(frozen=True)
class ValidationSplit(Step):
    """Divides each chunk into one for its own split and one for the split `validation`.

    Attributes:
        splits: The splits that give records, or None for all.
        by: BY_CONTENT, BY_PLACE, BY_TAIL, or the name of a field.
        root: The folder that a place's path counts from, so that moved files keep their split.
        held_out: What the inputs hold out already, which no training row may repeat.
        unpacking: Knows the EOD and how the rows were fitted, and takes packed rows apart.
    """

    fraction: float
    seed: int
    splits: Sequence[str] | None
    by: str = BY_CONTENT
    # These follow from the input, and so are no part of the fingerprint.
    root: str | None = field(default=None, compare=False)
    held_out: HeldOut | None = field(default=None, compare=False)
    unpacking: Unpacking = field(default=Unpacking(None, (), "sequences"), compare=False)

    def rooted_in(self, paths: Sequence[str]) -> "ValidationSplit":
        """Gives a copy whose `root` is the deepest folder that all these files share."""
        if not any("/" in path for path in paths):
            return self
        shared = os.path.commonprefix(paths)
        return replace(self, root=shared[: shared.rfind("/") + 1])

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields a chunk for each side, even if empty, unless there is nothing to set aside."""
        if self.held_out and chunk.split.startswith("train"):
            self.held_out.check(chunk)
        if chunk.split == VALIDATION or not self.fraction:
            yield chunk
        elif self.splits is not None and chunk.split not in self.splits:
            yield chunk.noting(f"The split {chunk.split!r} gives no records to validation.")
        elif not chunk.places.are_whole:
            raise JobError(
                "SplitValidation must come before the step that joins or windows records."
            )
        else:
            ways = {BY_CONTENT: self._by_content, BY_PLACE: self._by_place, BY_TAIL: self._by_tail}
            yield from ways.get(self.by, self._by_field)(chunk)

    def may_reject(self, chunk: Chunk) -> Array:
        """Flags the rows that lack the field to split by, if there is such a field."""
        if self.by in (BY_CONTENT, BY_PLACE, BY_TAIL):
            return np.zeros(chunk.table.num_rows, bool)
        return _field_hashes(chunk, self.by) == ABSENT

    def _by_content(self, chunk: Chunk) -> list[Chunk]:
        """Packed rows are taken apart and each side is packed again.

        A split by whole rows would put a document and its copy on different sides.
        """
        unpacking, has_lengths = self.unpacking, has_seq_lengths(chunk)
        if has_lengths or unpacking.may_have_pieces:
            ids, sequences = ids_column(chunk.table), unpacking.sequences(chunk)
            if unpacking.earlier:
                rows = Ragged.from_arrow(sequences.table[ids.name])
                harm = "the pieces of one document would land in both splits"
                unpacking.earlier.require_whole(
                    rows, unpacking.eod_id, harm, "`validation_fraction`"
                )
            # Windows that pass that check are whole documents, one to a row.
            if has_lengths or unpacking.are_joined:
                sides = self._by_hashes(sequences, row_hashes(sequences.table, [ids]))
                return [_packed_like(chunk, side) for side in sides]
        return self._by_hashes(chunk, _content_hashes(chunk))

    def _by_place(self, chunk: Chunk) -> list[Chunk]:
        places = chunk.places
        keys = np.array([self._file_hash(origin) for origin in places.origins], np.uint64)
        hashes = mixed(keys[places.origin_ids] ^ mixed(places.positions.astype(np.uint64)))
        return self._by_seeded_hashes(chunk, hashes)

    def _by_field(self, chunk: Chunk) -> list[Chunk]:
        meant = difflib.get_close_matches(self.by, (BY_PLACE, BY_CONTENT, BY_TAIL), 1, 0.8)
        hint = f"; did you mean {meant[0]}?" if meant else ""
        reason = f"the record has no field {self.by!r} to split by{hint}"
        chunk = chunk.rejecting(self.may_reject(chunk), reason)
        return self._by_hashes(chunk, _field_hashes(chunk, self.by))

    def _by_tail(self, chunk: Chunk) -> list[Chunk]:
        """Cuts the share, rounded up, off the end of each document. Its first token stays."""
        ids, eod_id = ids_column(chunk.table), self.unpacking.eod_id
        if ids.pad is not None or has_seq_lengths(chunk):
            raise JobError("`split_by=tail` needs documents, and these rows are padded or packed.")
        columns = [ids, *aligned_columns(chunk.table, ids.name)]
        chunk = reject_misaligned(chunk, ids.name, columns[1:])
        documents = Ragged.from_arrow(chunk.table[ids.name])
        lengths = documents.lengths
        # Rounded first, since 30 * 0.1 is above 3.
        tails = np.ceil(np.round(lengths * self.fraction, 6)).astype(np.int64)
        heads = np.maximum(lengths - tails, np.minimum(lengths, 1))
        every, cut = np.arange(len(heads)), np.flatnonzero(heads < lengths)
        starts = _ranges(chunk.table, columns, every, np.zeros_like(heads), heads)
        ends = _ranges(chunk.table, columns, cut, heads[cut], lengths[cut])
        if eod_id is not None and not _is_only_record(chunk):
            # The tail took the EOD, and without one the starts would run into each other.
            lost_eod = ends_with(documents, eod_id) & (heads < lengths)
            starts = with_eods(starts, ids, eod_id, lost_eod.astype(np.int64))
        if len(cut) > 1:
            chunk = chunk.noting(_MANY_DOCUMENTS)
        train, validation = chunk.divided([(starts, every), (ends, cut)])
        places = chunk.places.cut(cut, heads[cut], lengths[cut] - heads[cut])
        return [train.ending_at(heads), replace(validation, split=VALIDATION, places=places)]

    def _by_hashes(self, chunk: Chunk, hashes: Array) -> list[Chunk]:
        seed = mixed(np.array([self.seed], np.uint64))
        return self._by_seeded_hashes(chunk, mixed(mixed(hashes) ^ seed))

    def _by_seeded_hashes(self, chunk: Chunk, hashes: Array) -> list[Chunk]:
        is_validation = hashes / 2**64 < self.fraction
        sides = (np.flatnonzero(flags) for flags in (~is_validation, is_validation))
        train, validation = chunk.divided((take_rows(chunk.table, rows), rows) for rows in sides)
        return [train, replace(validation, split=VALIDATION)]

    def _file_hash(self, origin: SourceFile) -> int:
        # A lone database is named by its folder, which is the root itself.
        root, path = self.root, origin.path
        name = path.removeprefix(root) if root is not None and path.startswith(root) else ""
        text = f"{self.seed} {origin.start} {name}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def _content_hashes(chunk: Chunk) -> Array:
    """Gives each row the hash of its record's content, or of its group if the source made groups.

    Columns that only tell where a record came from are no part of its content.
    """
    records = chunk.places.record_ordinals()
    groups = chunk.places.group_hashes
    if groups is not None:
        if (groups == ABSENT).any():
            place = chunk.places.reject(int(np.argmax(groups == ABSENT)), "")
            raise JobError(_UNKNOWN_GROUP.format(place.source))
        return groups[np.searchsorted(records, records)]  # that of each record's first row
    numbered = {one.column for one in chunk.numbered}
    columns = [
        column
        for column in columns_of(chunk.table)
        if not (column.is_auxiliary or column.name in numbered or column.role == WHOLE_RECORD)
        and (column.role != METADATA or column.name in chunk.kept_content)
    ]
    hashes = row_hashes(chunk.table, columns)
    # A row that a mixture repeats at once looks like a record of two rows.
    hashes[1:][(hashes[1:] == hashes[:-1]) & (records[1:] == records[:-1])] = 0
    totals = np.zeros(len(records), np.uint64)
    np.add.at(totals, records, hashes)
    return totals[records]


def _field_hashes(chunk: Chunk, name: str) -> Array:
    """Gives each row the hash of its record's field: from a column, or else from the source."""
    if column := spelling_of(name, chunk.table.column_names):
        records = chunk.places.record_ordinals()
        return field_hashes(chunk.table[column])[np.searchsorted(records, records)]
    if chunk.places.split_hashes is None:
        names = ", ".join(ordinary_names(chunk.table))
        raise JobError(f"There is no column {name!r} to split by. The rows have: {names}.")
    return chunk.places.split_hashes


def _packed_like(original: Chunk, sequences: Chunk) -> Chunk:
    """Packs sequences into rows with the width, columns and padding that the original had."""
    if not sequences.table.num_rows:
        return sequences
    ids = ids_column(original.table)
    width = int(Ragged.from_arrow(original.table[ids.name]).lengths.max())
    chunk = packed(sequences, ids.name, width)
    table = chunk.table if has_seq_lengths(original) else chunk.table.drop_columns("seq_lengths")
    if ids.pad is not None:
        table = padded_rows(table, [ids, *aligned_columns(table, ids.name)], width)
    return replace(chunk, table=table, places=replace(chunk.places, are_pieces=False))


def _is_only_record(chunk: Chunk) -> bool:
    is_whole_input = chunk.ends_source and not any(chunk.key.path) and all(chunk.key.is_last)
    return is_whole_input and chunk.table.num_rows == 1


def _ranges(
    table: pa.Table, columns: list[Column], rows: Array, starts: Array, stops: Array
) -> pa.Table:
    """Takes some rows, and keeps of each of `columns` only a range. The first holds the ids."""
    arrays = ranges_of(table, columns, rows, starts, stops - starts)
    if NUM_WORDS.name in table.column_names:  # the words are shared as the tokens are
        lengths = np.maximum(Ragged.from_arrow(table[columns[0].name]).lengths[rows], 1)
        words = table[NUM_WORDS.name].to_numpy()[rows]
        arrays[NUM_WORDS] = pa.array(words * stops // lengths - words * starts // lengths)
    return with_columns(take_rows(table, rows), arrays)
