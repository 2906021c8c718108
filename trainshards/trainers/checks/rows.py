"""What an output's rows ask of a trainer of language models.

Shards from elsewhere record nothing about their labels and masks, so the values are read.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from trainshards.catalog.manifest import origin_of, schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    MASK,
    SHIFTED_MASK,
    SPAN_START,
    TARGETS,
    Column,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among
from trainshards.formats.base import without_lengths

_MOST_PADDING = 0.01  # leaves room for the last rows of `--fit concat`


class TrainingRows:
    """Raises JobError for rows that are not meant for predicting the next token.

    Attributes:
        pad: The id that short rows were filled with, if they were.
        width: The length of every row, if they have one.
    """

    def __init__(self, output: Output, trainer: str) -> None:
        self.output, self.trainer = output, trainer
        self.settings, self.columns = origin_of(output.manifest)[1], schema_of(output.manifest)
        if not output.manifest["counts"]["rows_written"]:
            raise JobError(f"{trainer} needs rows, and this output has none.")
        self.ids = self._ids_column()
        labels = [*with_role(self.columns, LABELS), *filter(_holds_shifted_labels, self.columns)]
        self.labels = next(iter(labels), None)
        self.mask = next(iter(with_role(self.columns, MASK, SHIFTED_MASK)), None)
        if self.labels and self.labels.aligned_with != self.ids.name:
            raise self._other_task(self.labels)
        self.pad = self._unattended_id() if self.ids.pad is None else self.ids.pad
        shortest, longest = output.manifest["lengths"][self.ids.name]
        self.width = longest if shortest == longest else None

    def _ids_column(self) -> Column:
        others = with_role(self.columns, TARGETS, SPAN_START)
        if others := [column for column in others if not _holds_shifted_labels(column)]:
            raise self._other_task(others[0])
        if (found := ids_among(self.columns)) is None:
            names = ", ".join(column.name for column in self.columns)
            raise JobError(f"{self.trainer} needs one column of token ids, and these are: {names}.")
        return found

    def _unattended_id(self) -> int | None:
        """Rows from elsewhere show their padding only by the attention mask."""
        for column in with_role(self.columns, ATTENTION):
            for ids, attended, _ in self._beside_ids(column):
                if not attended.all():
                    return int(ids[attended == 0][0])
        return None

    def _other_task(self, column: Column) -> JobError:
        return JobError(
            f"{self.trainer} predicts the next token of a row, and column {column.name!r} is "
            "for another task. The loaders of trainshards read such rows."
        )

    @property
    def special_ids(self) -> dict[str, int | None]:
        """Those of the saved tokenizer, by their roles."""
        return dict((self.output.manifest["tokenizer"] or {}).get("ids", {}))

    @property
    def continue_each_other(self) -> bool:
        """Whether they were cut from one running text, and are still in its order."""
        manifest = self.output.manifest
        is_shuffled = self.settings.get("shuffle") or manifest["settings"].get("shuffle")
        is_cut = self.width is not None and self.settings.get("fit") == "concat"
        return is_cut and not is_shuffled and not manifest["counts_by_source"]

    @property
    def eod_id(self) -> int | None:
        """As the job recorded it, or else the tokenizer's."""
        ids = self.special_ids
        choices = self.settings.get("eod_id"), ids.get("eos"), ids.get("sep")
        return next((choice for choice in choices if choice is not None), None)

    @property
    def only_ids(self) -> list[str]:
        """The flags with which a conversion leaves the other columns out."""
        held = without_lengths(self.columns) if self.ids.pad is not None else self.columns
        return ["--columns", self.ids.name] if len(held) > 1 else []

    def required_width(self) -> int:
        """Raises JobError if the rows differ in length, or hold nothing to predict."""
        if self.width is None or self.width < 2:
            raise JobError(
                f"{self.trainer} needs rows of one length, 2 or more, in column {self.ids.name!r}. "
                "lm_corpus, codegeex and convert write such rows with --seq_length, and so does "
                "`chat --for`."
            )
        return self.width

    def require_no_selection(self) -> None:
        """For a trainer that reads the ids alone."""
        if column := self.selection:
            raise JobError(
                f"{self.trainer} reads only the ids, so it would ignore column {column.name!r} "
                "and train on the tokens that it leaves out. MindFormers' legacy models and "
                "CodeGeeX's fork of Megatron read the labels of `codegeex --with_labels`."
            )

    def padding_faults(self, remedy: str) -> list[str]:
        """For a trainer that trains on padding. A pad after another token may end a document."""
        counts = self.output.manifest["counts"]
        if counts.get("tokens_padded", 1) <= _MOST_PADDING * counts.get("tokens_kept", 0):
            return []
        padding = tokens = 0
        for (ids,) in self.lists(self.ids) if self.pad is not None else ():
            is_pad = ids.values == self.pad
            padding += int((is_pad[1:] & is_pad[:-1]).sum())
            tokens += len(is_pad)
        last_row = (self.width or 0) if self.settings.get("fit") == "concat" else 0
        if padding <= max(_MOST_PADDING * tokens, last_row):
            return []
        return [
            f"{self.trainer} trains on every token of a corpus, and {padding / tokens:.1%} of "
            f"these are padding. {remedy}"
        ]

    def boundary_faults(self, most_pieces: int | None = None) -> list[str]:
        """For a trainer that joins the rows. All must end with a boundary, or all start with one.

        Where no special id is recorded, the ids at the ends of the first row count as boundaries.
        """
        known = self.eod_id, self.pad, self.special_ids.get("bos")
        marks = [id for id in known if id is not None]
        if not marks and "append_eod" not in self.settings:  # nothing says that rows are documents
            return []
        rows = open_starts = open_ends = 0
        for (ids,) in itertools.islice(self.lists(self.ids), most_pieces):
            firsts = ids.values[ids.offsets[:-1][ids.lengths > 0]]
            lasts = ids.values[ids.offsets[1:][ids.lengths > 0] - 1]
            marks = marks or [*firsts[:1].tolist(), *lasts[:1].tolist()]
            rows += len(firsts)
            open_starts += int(np.isin(firsts, marks, invert=True).sum())
            open_ends += int(np.isin(lasts, marks, invert=True).sum())
        if rows < 2 or not (open_starts and open_ends):
            return []
        return [
            f"{self.trainer} joins all rows, and {open_ends:,} of {rows:,} do not end with an EOD, "
            "so they would run into unrelated text. `convert --for` this trainer ends each "
            "document, and each piece of one."
        ]

    @cached_property
    def vocabulary_size(self) -> int:
        """That of the saved tokenizer. Without one, the rows are read for their largest id."""
        if size := (self.output.manifest["tokenizer"] or {}).get("vocab_size"):
            return int(size)
        return 1 + max(int(ids.values.max(initial=0)) for (ids,) in self.lists(self.ids))

    @cached_property
    def selection(self) -> Column | None:
        """The mask or the labels, if they say more than that padding has no loss."""
        if self.mask_selects:
            return self.mask
        if self.labels and any(
            ((labels != ids) & ((labels != IGNORED_LABEL) | (ids != self._filler))).any()
            for ids, labels, _ in self._beside_ids(self.labels)
        ):
            return self.labels
        return None

    @cached_property
    def mask_selects(self) -> bool:
        """Whether there is a loss mask that leaves out more than padding."""
        return self.mask is not None and any(
            ((mask == 0) & (ids != self._filler)).any()
            for ids, mask, _ in self._beside_ids(self.mask)
        )

    @cached_property
    def labels_are_shifted(self) -> bool:
        """Whether more labels are the next token than the token in their own place."""
        lead = 0
        for ids, labels, is_last in self._beside_ids(self.labels) if self.labels else ():
            lead += int(((labels == np.roll(ids, -1)) & ~is_last).sum())
            lead -= int(((labels == ids) & ~is_last).sum())
        return lead > 0

    def lists(self, *columns: Column) -> Iterator[list[Ragged]]:
        """These columns of the training split, a piece at a time."""
        entries = [shard for shard in self.output.manifest["shards"] if shard["split"] == "train"]
        for shard in self.output.shards(entries):
            for table in shard.open().tables():
                yield [Ragged.from_arrow(table[column.name]) for column in columns]

    @property
    def _filler(self) -> int | None:
        return self.eod_id if self.pad is None else self.pad

    def _beside_ids(self, column: Column) -> Iterator[tuple[Array, Array, Array]]:
        """Flat arrays: the ids, the column, and whether each place is its row's last."""
        for ids, other in self.lists(self.ids, column):
            if not np.array_equal(ids.lengths, other.lengths):
                raise JobError(f"Columns {self.ids.name!r} and {column.name!r} differ in length.")
            is_last = np.zeros(len(ids.values), bool)
            is_last[ids.offsets[1:][ids.lengths > 0] - 1] = True
            yield ids.values.astype(np.int64), other.values, is_last


def _holds_shifted_labels(column: Column) -> bool:
    return column.role == TARGETS and column.pad == IGNORED_LABEL
