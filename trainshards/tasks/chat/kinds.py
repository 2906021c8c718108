"""The kinds of post-training rows, each of which has its own columns."""

import enum
from collections.abc import Sequence

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import IGNORED_LABEL, LABELS, MESSAGES, RAGGED, TOKENS, Column

# The verdict on a labelled answer.
IS_GOOD = Column("label", "bool")
# Prompts for RL hold messages and no ids, since their trainers apply the template themselves.
PROMPT = Column("prompt", "string", role=MESSAGES)
ANSWER, PROMPT_LENGTH = Column("answer", "string"), Column("prompt_length", "int32")


class Kind(enum.Enum):
    """What a row stands for. Each value is the word that error messages use."""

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
        """The prefix of each of its columns of ids and labels.

        Labelled answers have a prefix too, so that no trainer takes a bad one for a conversation.
        """
        named = {Kind.PAIRS: ("chosen_", "rejected_"), Kind.LABELLED: ("kto_",), Kind.PROMPTS: ()}
        return named.get(self, ("",))

    @property
    def ids(self) -> list[str]:
        """The names of its columns of ids."""
        return [f"{prefix}input_ids" for prefix in self.prefixes]


def id_and_label_columns(prefix: str = "") -> tuple[Column, Column]:
    """Declares a column of ids, and the column of their unshifted labels."""
    ids = Column(f"{prefix}input_ids", "int32", RAGGED, TOKENS)
    return ids, Column(f"{prefix}labels", "int32", RAGGED, LABELS, ids.name, IGNORED_LABEL)


def trained_counts(is_trained: Ragged) -> Array:
    """Counts the trained tokens of each row, but for its first token, which nothing predicts."""
    before, offsets = offsets_of(is_trained.values), is_trained.offsets
    return before[offsets[1:]] - before[np.minimum(offsets[:-1] + 1, offsets[1:])]


def count_tokens(chunk: Chunk, is_trained: Ragged) -> Chunk:
    """Adds rows to the chunk's counts of tokens, given for each token whether it is trained."""
    kept, trained = len(is_trained.values), trained_counts(is_trained).sum()
    # With the zeros, the summary lists these counts even if no later step adds to them.
    return chunk.counting(tokens_kept=kept, tokens_trained=trained, tokens_padded=0, tokens_cut=0)
