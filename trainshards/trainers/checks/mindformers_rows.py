"""Rows with shifted labels, for those of MindFormers' models that neither cut nor shift a row."""

from collections.abc import Iterator

import numpy as np

from trainshards.core.arrays import Array, Ragged, join_rows, ranks_within
from trainshards.core.columns import (
    IGNORED_LABEL,
    POSITIONS,
    RAGGED,
    SEQ_ENDS,
    SHIFTED_MASK,
    TARGETS,
    Column,
)
from trainshards.core.errors import JobError
from trainshards.formats.mindrecord import MindRecord
from trainshards.ops.pad import padded_column
from trainshards.tasks.chat.layout import IDS, Arrays, Packs, TrainerLayout
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.rows import TrainingRows

COLUMNS = ("input_ids", "labels", "loss_mask", "position_ids")
ENDS = "actual_seq_len"
_ENDS_PER_ROW = 128  # the default of compressed_eod_mask_length
_LABELS = Column("labels", "int32", RAGGED, TARGETS, IDS.name, IGNORED_LABEL)
_MASK = Column("loss_mask", "int32", RAGGED, SHIFTED_MASK, IDS.name, 0)
_POSITIONS = Column("position_ids", "int32", RAGGED, POSITIONS, IDS.name)


def _shifted_columns(packs: Packs) -> Arrays:
    labels, lengths, width = packs.shifted_labels(), packs.seq_lengths, packs.length
    mask = (labels != IGNORED_LABEL).view(np.uint8)
    arrays = packs.padded({IDS: packs.ids.values, _LABELS: labels, _MASK: mask}, width)
    # The padding counts as one more sequence, as in MindFormers' own packing.
    padding = Ragged.from_matrix((width - packs.ids.lengths)[:, np.newaxis])
    positions = ranks_within(join_rows(lengths, padding).values)[1]
    arrays[_POSITIONS] = Ragged.from_matrix(positions.reshape(-1, width)).to_arrow()
    if packs.is_packed:
        ends = np.cumsum(lengths.values) - np.repeat(packs.ids.offsets[:-1], lengths.lengths)
        column = Column(ENDS, "int32", RAGGED, SEQ_ENDS, pad=width)
        arrays |= padded_column(column, ends, lengths.offsets[:-1], lengths.lengths, _ENDS_PER_ROW)
    return arrays


LAYOUT = TrainerLayout(
    "MindFormers",
    MindRecord(),
    ("pad", "pack"),
    _shifted_columns,
    padded_fits=("pad", "pack"),
    most_sequences=_ENDS_PER_ROW - 1,  # the padding needs an end too
)


def are_packed(rows: TrainingRows) -> bool:
    """Whether they have the ends of their sequences."""
    return ENDS in sequences.names_in(rows.output)


def faults_of(rows: TrainingRows) -> list[str]:
    """Reads all the rows, which may be from elsewhere. Raises JobError if a column is missing."""
    names = {column.name for column in rows.columns}
    if missing := [name for name in COLUMNS if name not in names]:
        raise JobError(f"With shifted labels, {rows.trainer} also needs: {', '.join(missing)}.")
    if rows.labels and rows.mask and _differ(rows.lists(rows.labels, rows.mask)):
        return [
            "The loss mask does not match the labels of -100. The labels are shifted, and "
            f"{rows.trainer} needs the mask to be shifted with them."
        ]
    if not are_packed(rows):
        return []
    return sequences.row_faults(rows.output, [*COLUMNS, ENDS], _packing_rules)


def _differ(labels_and_masks: Iterator[list[Ragged]]) -> bool:
    """Labels without any -100 leave it all to the mask."""
    for labels, mask in labels_and_masks:
        is_trained = labels.values != IGNORED_LABEL
        if not (is_trained.all() or np.array_equal(is_trained, mask.values != 0)):
            return True
    return False


def _packing_rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    """For rows that have the ends of their sequences."""
    ends, width = lists[ENDS], lists["input_ids"].lengths
    yield f"{ENDS!r} has no single length", ends.lengths != max(1, ends.lengths[0])
    matrix = ends.values.astype(np.int64).reshape(len(width), -1)
    rises = (np.diff(matrix, axis=1) >= 0).all(axis=1) & (matrix[:, 0] > 0)
    yield (
        f"{ENDS!r} does not rise from above 0 to the row's length",
        ~rises | (matrix[:, -1] != width),
    )
    lasts = lists["labels"].offsets[:-1, np.newaxis] + matrix - 1
    is_trained = lists["loss_mask"].values[lasts] != 0
    yield "a sequence's last token is trained to predict the next", is_trained.any(axis=1)
