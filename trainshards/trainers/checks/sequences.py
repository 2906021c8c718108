"""What the fine-tuning trainers share: the columns to write, and the rules for checking them.

These trainers find a column by its name, whatever its role says, and so do the rules.
"""

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of, ranks_within
from trainshards.core.columns import IGNORED_LABEL, RAGGED, SEQ_NUMBERS, Column
from trainshards.core.sequences import row_totals
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import IDS, UNSHIFTED_LABELS, Arrays, Packs, mask_of_ones
from trainshards.trainers.checks.output import Lists, Problems

SIDES = Kind.PAIRS.prefixes
PAIR_COLUMNS = [side + name for side in SIDES for name in ("input_ids", "labels")]
# It is 1 on a row's first sequence, 2 on its second, and so on, and 0 on its padding.
NUMBERED_MASK = Column("attention_mask", "int32", RAGGED, SEQ_NUMBERS, IDS.name, 0)


def ids_and_labels(packs: Packs) -> dict[Column, Array]:
    """Gives the ids and their unshifted labels, with none for a sequence's first token."""
    return {IDS: packs.ids.values, UNSHIFTED_LABELS: packs.labels_within_sequences()}


def unpacked_columns(packs: Packs) -> Arrays:
    """Lays out rows of one sequence as ids, labels and an attention mask of ones."""
    return packs.as_they_are(ids_and_labels(packs)) | mask_of_ones(IDS.name, packs.ids)


def sequence_numbers(packs: Packs) -> Array:
    """Gives the values of `NUMBERED_MASK`, without padding."""
    return np.repeat(1 + ranks_within(packs.seq_lengths.lengths)[1], packs.seq_lengths.values)


def length_rule(lists: Lists, name: str, prefix: str = "") -> tuple[str, Array]:
    """Flags the rows in which a column lacks one value for each id."""
    differs = lists[prefix + name].lengths != lists[f"{prefix}input_ids"].lengths
    return f"{prefix + name!r} is not as long as the ids", differs


def trains_first_token(lists: Lists) -> Array:
    """Flags the rows whose first token has a label, which is wrong once a trainer packs them."""
    labels, offsets = lists["labels"]
    return labels[offsets[:-1]] != IGNORED_LABEL


def label_rules(lists: Lists, prefix: str = "") -> Problems:
    """Checks that the labels are unshifted, as a model that shifts them itself needs."""
    name = f"{prefix}labels"
    ids, labels = lists[f"{prefix}input_ids"], lists[name]
    yield "a row is empty", ids.lengths == 0
    yield length_rule(lists, "labels", prefix)
    is_other = (labels.values != IGNORED_LABEL) & (labels.values != ids.values)
    yield f"{name!r} are not the ids in their places, as if shifted", ids.rows_with(is_other)


def numbering_rules(lists: Lists) -> Problems:
    """Checks the labels, and an attention mask like `NUMBERED_MASK`."""
    yield from label_rules(lists)
    yield length_rule(lists, "attention_mask")
    mask, is_trained = lists["attention_mask"], lists["labels"].values != IGNORED_LABEL
    numbers = mask.values.astype(np.int64)
    before = np.roll(numbers, 1)
    is_first = np.zeros(len(numbers), bool)
    is_first[mask.offsets[:-1]] = True
    goes_on = (before > 0) & ((numbers == before) | (numbers == before + 1))
    is_sound = np.where(is_first, numbers == 1, goes_on | (numbers == 0))
    yield "'attention_mask' does not run 1, 2, ... and then 0", mask.rows_with(~is_sound)
    # A row's very first label is harmless, since the model's shift drops it.
    is_wrong = is_trained & ~is_first & ((numbers != before) | (numbers == 0))
    yield "padding, or a sequence's first token, is trained", mask.rows_with(is_wrong)


def pair_rules(lists: Lists, trains_all: bool = True) -> Problems:
    """Checks that both sides of each preference pair start with the same untrained prompt.

    Args:
        lists: The columns of `PAIR_COLUMNS`.
        trains_all: Whether the trainer trains all that follows the prompt, whatever the labels say.
    """
    starts = []
    for side in SIDES:
        yield from label_rules(lists, side)
        labels = lists[f"{side}labels"]
        trained = row_totals(Ragged(labels.values != IGNORED_LABEL, labels.offsets))
        yield f"nothing of the {side[:-1]} side is trained", trained == 0
        places = np.flatnonzero(labels.values != IGNORED_LABEL)
        starts.append(places[offsets_of(trained)[:-1]] - labels.offsets[:-1])
        problem = f"the trained tokens of the {side[:-1]} side are not one run at its end"
        yield problem, (starts[-1] + trained != labels.lengths) & trains_all
    yield "the prompt has another length on each side", starts[0] != starts[1]
    rows = np.arange(len(starts[0]))
    one, other = (lists[f"{side}input_ids"].ranges(rows, 0, starts[0]) for side in SIDES)
    yield "the prompt has other ids on each side", one.rows_with(one.values != other.values)
