"""The kinds of post-training rows, each of which has its own columns."""

import enum
from collections.abc import Sequence

from trainshards.core.columns import IGNORED_LABEL, LABELS, MESSAGES, RAGGED, TOKENS, Column

IS_GOOD = Column("label", "bool")


class Kind(enum.Enum):
    """The values are words for messages."""

    CONVERSATIONS = "conversations"
    PAIRS = "preference pairs"
    LABELLED = "labelled answers"
    PROMPTS = "prompts for RL"

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Kind":
        """Tells the kind of some rows from their columns."""
        if any(column.role == MESSAGES for column in columns):
            return cls.PROMPTS
        names = {column.name for column in columns}
        kinds = (one for one in (cls.PAIRS, cls.LABELLED) if one.ids[0] in names)
        return next(kinds, cls.CONVERSATIONS)

    @property
    def prefixes(self) -> tuple[str, ...]:
        """One for each column of ids. With a name of its own, no bad answer passes for SFT."""
        return {"PAIRS": ("chosen_", "rejected_"), "LABELLED": ("kto_",), "PROMPTS": ()}.get(
            self.name, ("",)
        )

    @property
    def ids(self) -> list[str]:
        """The names of its columns of ids."""
        return [f"{prefix}input_ids" for prefix in self.prefixes]


def id_and_label_columns(prefix: str = "") -> tuple[Column, Column]:
    """The ids of a sequence, and its labels, which are not shifted."""
    ids = Column(f"{prefix}input_ids", "int32", RAGGED, TOKENS)
    return ids, Column(f"{prefix}labels", "int32", RAGGED, LABELS, ids.name, IGNORED_LABEL)
