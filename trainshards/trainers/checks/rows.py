"""What a language model's rows hold: their ids, labels, masks, padding and ends of documents.

Shards from other tools record nothing about their labels and masks, so the values are read.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from trainshards.catalog.outputs import Output
from trainshards.core import columns as roles
from trainshards.core.arrays import Array, Ragged
from trainshards.core.columns import IGNORED_LABEL, Column, with_role
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among
from trainshards.formats.base import without_lengths
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.output import CheckedOutput, Files

_MOST_PADDING = 0.01  # leaves room for the last rows of `--fit concat`


class TrainingRows(CheckedOutput):
    """An output whose rows are for predicting the next token. Any other raises JobError.

    Attributes:
        ids: The column of token ids.
        labels: The column of labels, shifted or not, if there is one.
        mask: The loss mask's column, if there is one.
        pad: The id that short rows were filled with, if they were.
        width: The length of every row, if all have the same.
        special_ids: The saved tokenizer's ids for "bos", "eos", "pad" and the like.
        is_shuffled: Whether a job has shuffled the rows, or mixed them from several sources.
    """

    def __init__(self, output: Output, trainer: str, choice: str) -> None:
        super().__init__(output, trainer, choice)
        if not self.manifest["counts"]["rows_written"]:
            raise JobError(f"{trainer} needs rows, and this output has none.")
        shifted = [c for c in with_role(self.columns, roles.TARGETS) if c.pad == IGNORED_LABEL]
        for column in with_role(self.columns, roles.TARGETS, roles.SPAN_START):
            if column not in shifted:
                raise self._other_task(column)
        if (ids := ids_among(self.columns)) is None:
            names = ", ".join(self.names)
            raise JobError(f"{trainer} needs one column of token ids, and these are: {names}.")
        self.ids = ids
        self.labels = next(iter(with_role(self.columns, roles.LABELS) + shifted), None)
        self.mask = next(iter(with_role(self.columns, roles.MASK, roles.SHIFTED_MASK)), None)
        if self.labels and self.labels.aligned_with != ids.name:
            raise self._other_task(self.labels)
        self.pad = self._unattended_id() if ids.pad is None else ids.pad
        shortest, longest = self.manifest["lengths"][ids.name]
        self.width = longest if shortest == longest else None
        self.special_ids = (self.manifest["tokenizer"] or {}).get("ids", {})
        was_asked = self.settings.get("shuffle") or self.manifest["settings"].get("shuffle")
        self.is_shuffled = bool(was_asked or self.manifest["counts_by_source"])

    def _unattended_id(self) -> int | None:
        """Finds the pad of another tool's rows, which only their attention mask shows."""
        for column in with_role(self.columns, roles.ATTENTION):
            for ids, attended in self._beside_ids(column):
                if not attended.all():
                    return int(ids.values[attended == 0][0])
        return None

    def _other_task(self, column: Column) -> JobError:
        return JobError(
            f"{self.trainer} predicts the next token of a row, and column {column.name!r} is "
            "for another task. The loaders of trainshards read such rows."
        )

    @property
    def eod_id(self) -> int | None:
        """The id that ends a document: the job's, or else the tokenizer's EOS or separator."""
        ids = self.special_ids
        choices = self.settings.get("eod_id"), ids.get("eos"), ids.get("sep")
        return next((choice for choice in choices if choice is not None), None)

    @property
    def filler(self) -> int | None:
        """The pad, or the EOD if no pad is recorded, since other tools pad with that."""
        return self.eod_id if self.pad is None else self.pad

    @property
    def seq_length(self) -> int | None:
        """The length that padded rows were fitted to, or else the job's `seq_length`."""
        if self.pad is not None and self.width:
            return self.width - 1
        return self.settings.get("seq_length")

    @property
    def only_ids(self) -> list[str]:
        """The flags with which a conversion drops the other columns, if there are any."""
        held = without_lengths(self.columns) if self.ids.pad is not None else self.columns
        return ["--columns", self.ids.name] if len(held) > 1 else []

    def required_width(self) -> int:
        """Gives the rows' one length. Raises JobError if they differ, or hold only one id."""
        if self.width is None or self.width < 2:
            raise JobError(
                f"{self.trainer} needs rows of one length, 2 or more, in column {self.ids.name!r}. "
                "lm_corpus, codegeex and convert write such rows with --seq_length, and so does "
                "`chat --for`."
            )
        return self.width

    def require_no_selection(self) -> None:
        """Raises JobError if a trainer that reads only the ids would train on masked tokens."""
        if self.selection:
            raise JobError(
                f"{self.trainer} reads only the ids, so it would ignore column "
                f"{self.selection.name!r} and train on the tokens that it leaves out. MindFormers' "
                "legacy models and CodeGeeX's fork of Megatron read the labels of "
                "`codegeex --with_labels`."
            )

    def as_running_text(self, format: str) -> tuple[Files, TrainerCheck]:
        """Starts the check for a trainer that joins the rows in order, and cuts its own samples."""
        self.require_no_selection()
        files = self.files(format, *self.only_ids)
        faults = self.padding_faults("The lm_corpus job writes documents without it.")
        # Rows that were cut from one text need no EOD at their ends while they keep their order.
        is_cut = self.width is not None and self.settings.get("fit") == "concat"
        joined = None if is_cut and not self.is_shuffled else self
        return files, TrainerCheck(faults=faults, joined=joined)

    def padding_faults(self, remedy: str) -> list[str]:
        """Gives a fault if a trainer that trains on padding would get more than a little."""
        counts = self.manifest["counts"]
        has_little = counts.get("tokens_padded", 1) <= _MOST_PADDING * counts.get("tokens_kept", 0)
        if has_little or self.pad is None:
            return []
        padding = tokens = 0
        for (ids,) in self.lists(self.ids):
            is_pad = ids.values == self.pad
            # The first pad of a run may be the EOD that ends a document.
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
        """Gives a fault unless all rows end with a special token, or all start with one.

        Where no special id is recorded, the first row's first and last id count as special.

        Args:
            most_pieces: How many pieces of the training split to read. The default is all.
        """
        known = self.eod_id, self.pad, self.special_ids.get("bos")
        marks = [id for id in known if id is not None]
        if not marks and "append_eod" not in self.settings:  # nothing says that rows are documents
            return []
        rows = open_starts = open_ends = 0
        for firsts, lasts in itertools.islice(self.first_and_last_ids(), most_pieces):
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

    def first_and_last_ids(self) -> Iterator[tuple[Array, Array]]:
        """Reads the ids at both ends of the training rows that have any, a piece at a time."""
        for (ids,) in self.lists(self.ids):
            yield ids.values[ids.offsets[:-1][ids.lengths > 0]], ids.values[_last_places(ids)]

    @cached_property
    def vocabulary_size(self) -> int:
        """The saved tokenizer's size. Without a tokenizer, the rows are read for the largest id."""
        if size := (self.manifest["tokenizer"] or {}).get("vocab_size"):
            return int(size)
        return 1 + max(int(ids.values.max(initial=0)) for (ids,) in self.lists(self.ids))

    @cached_property
    def selection(self) -> Column | None:
        """The mask or the labels, if they say more than that padding has no loss."""
        if self.mask_selects:
            return self.mask
        for ids, labels in self._beside_ids(self.labels):
            is_masked_padding = (labels == IGNORED_LABEL) & (ids.values == self.filler)
            if ((labels != ids.values) & ~is_masked_padding).any():
                return self.labels
        return None

    @cached_property
    def mask_selects(self) -> bool:
        """Whether there is a loss mask that leaves out more than padding."""
        pieces = self._beside_ids(self.mask)
        return any(((mask == 0) & (ids.values != self.filler)).any() for ids, mask in pieces)

    @cached_property
    def labels_are_shifted(self) -> bool:
        """Whether more labels are the next token than the token in their own place."""
        lead = 0
        for ids, labels in self._beside_ids(self.labels):
            votes = (labels == np.roll(ids.values, -1)).astype(np.int8) - (labels == ids.values)
            votes[_last_places(ids)] = 0  # the next token is in another row
            lead += int(votes.sum())
        return lead > 0

    def lists(self, *columns: Column) -> Iterator[list[Ragged]]:
        """Reads these columns of the training split, a piece at a time."""
        for table in self.tables("train"):
            yield [Ragged.from_arrow(table[column.name]) for column in columns]

    def _beside_ids(self, column: Column | None) -> Iterator[tuple[Ragged, Array]]:
        """Reads the ids, and a column's value for each of them. Without a column it gives none."""
        if column is None:
            return
        for ids, other in self.lists(self.ids, column):
            if not np.array_equal(ids.lengths, other.lengths):
                raise JobError(f"Columns {self.ids.name!r} and {column.name!r} differ in length.")
            yield Ragged(ids.values.astype(np.int64), ids.offsets), other.values


def _last_places(rows: Ragged) -> Array:
    """Gives the index of each row's last value. Empty rows are left out."""
    return rows.offsets[1:][rows.lengths > 0] - 1
