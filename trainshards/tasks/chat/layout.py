"""What a trainer reads of conversations, and the rows from which it makes its columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    RAGGED,
    TOKENS,
    Column,
    make_table,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import kept_in, with_kept
from trainshards.formats.base import Format
from trainshards.formats.parquet import Parquet
from trainshards.ops.pad import padded_column
from trainshards.ops.unpack import trainers_columns
from trainshards.tasks.chat.kinds import ANSWER, Kind, id_and_label_columns

Arrays = dict[Column, pa.Array]
IDS, UNSHIFTED_LABELS = id_and_label_columns()


class Packs(NamedTuple):
    """Rows without padding, from which a trainer makes its columns. Each has one or more sequences.

    Attributes:
        labels: The unshifted label of each id, as one flat array.
        seq_lengths: For each row, the lengths of its sequences.
        length: The trainer's sequence length.
    """

    ids: Ragged
    labels: Array
    seq_lengths: Ragged
    is_packed: bool
    length: int
    pad_id: int

    def shifted_labels(self) -> Array:
        """Gives each token the label of the next one. The last token of a sequence gets none."""
        labels = np.roll(self.labels, -1)
        labels[np.cumsum(self.seq_lengths.values) - 1] = IGNORED_LABEL
        return labels

    def labels_within_sequences(self) -> Array:
        """Gives the unshifted labels, without that of each sequence's first token.

        Otherwise the last token of the sequence before it would be trained to predict it.
        """
        labels = self.labels.astype(np.int32)
        labels[np.cumsum(self.seq_lengths.values) - self.seq_lengths.values] = IGNORED_LABEL
        return labels

    def as_they_are(self, values: dict[Column, Array]) -> Arrays:
        """Cuts each flat array, which has a value for each id, into rows without padding."""
        return {column: Ragged(one, self.ids.offsets).to_arrow() for column, one in values.items()}

    def padded(self, values: dict[Column, Array], width: int) -> Arrays:
        """Cuts each flat array into rows, and pads those to `width` with their column's pad."""
        arrays: Arrays = {}
        for column, one in values.items():
            declared = replace(column, pad=self.pad_id) if column.role == TOKENS else column
            arrays |= padded_column(declared, one, self.ids.offsets[:-1], self.ids.lengths, width)
        return arrays


@dataclass(frozen=True)
class TrainerLayout:
    """What one trainer reads of conversations, pairs and prompts.

    Attributes:
        format: Its file format, set up with the file names and sizes that it needs.
        fits: The values of `fit` that it takes, with its default first.
        columns: Makes its columns from conversations. With None, they stay as they are.
        padded_fits: The values of `fit` with which its rows are padded.
        kinds: The kinds of rows that it takes.
        prompts: Makes its columns from prompts for RL. With None, they stay as they are.
        masks_within_pairs: Whether it can leave a tool's result within a pair's side untrained.
        unseen_ids: How many of a packed sequence's ids it takes off, before the model sees them.
        unused_places: How much shorter than its sequence length a row must be.
        most_sequences: The most sequences that it takes in a packed row.
        masks_by_pad_id: Whether it takes every token with the pad's id for padding.
        pair_columns: Makes the columns that it needs beside a pair's ids and labels.
        takes_kept: Whether it leaves alone the columns that it does not know.
    """

    name: str
    format: Format
    fits: tuple[str, ...]
    columns: Callable[[Packs], Arrays] | None = None
    padded_fits: tuple[str, ...] = ("pad",)
    kinds: tuple[Kind, ...] = (Kind.CONVERSATIONS,)
    prompts: Callable[[Chunk], Chunk] | None = None
    masks_within_pairs: bool = True
    unseen_ids: int = 0
    unused_places: int = 0
    most_sequences: int | None = None
    masks_by_pad_id: bool = False
    pair_columns: Callable[[pa.Table], Arrays] | None = None
    takes_kept: bool = True

    def table_of(self, packs: Packs, source: pa.Table) -> pa.Table:
        """Makes the trainer's columns, and adds the kept ones of `source`, which has the same rows.

        Raises JobError if the trainer would fail on those.
        """
        assert self.columns
        kept = kept_in(source)
        if kept and not self.takes_kept:
            raise JobError(
                f"{self.name} puts every column in its batches, and would fail on "
                f"{next(iter(kept)).name!r}. Make the rows without `keep`."
            )
        return with_kept(make_table(self.columns(packs)), kept)

    def pads(self, fit: str | None) -> bool:
        """Whether its rows are padded with this `fit`. None stands for its default."""
        return (fit or self.fits[0]) in self.padded_fits


ANY_TRAINER = TrainerLayout("any trainer", Parquet(), ("none", "pack", "pad"), kinds=tuple(Kind))


def mask_of_ones(name: str, ids: Ragged) -> Arrays:
    """Makes the attention mask for the column of ids with this name, whose rows have no padding."""
    mask = Column(name.replace(IDS.name, "attention_mask"), "int32", RAGGED, ATTENTION, name, 0)
    return {mask: Ragged(np.ones(len(ids.values), np.uint8), ids.offsets).to_arrow()}


def is_laid_out(columns: Sequence[Column]) -> bool:
    """Whether `chat`'s rows have one trainer's own columns, and so cannot be laid out anew."""
    kind = Kind.of(columns)
    if kind is Kind.PROMPTS:
        return ANSWER.name not in (column.name for column in columns)
    if kind is Kind.CONVERSATIONS:
        return bool(trainers_columns(columns))
    return bool(with_role(columns, ATTENTION))
