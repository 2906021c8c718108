"""Stops a job whose inputs train on text that another of them holds out for validation.

Inputs that were split by content, with one seed and share, cannot overlap in that way. Others can.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainshards.catalog.manifest import are_conversations, origin_of
from trainshards.catalog.outputs import Output
from trainshards.catalog.records import OPENING, read_records, records_in
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.columns import columns_of
from trainshards.core.contents import row_hashes
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among, sequence_lengths, sequences_of

_FEWEST_TOKENS = 16  # shorter sequences, such as the rest of a cut document, are equal by chance


@dataclass(frozen=True)
class HeldOut:
    """The validation shards of some outputs, each with the folder of its output."""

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
        entries = records_in(chunk.table) if chunk.table.num_rows else None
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
