"""The options of the BERT recipe, with the names of create_pretraining_data.py."""

from dataclasses import dataclass
from typing import Any

from trainshards.core.options import Options, option

DEFAULT_SEED = 12345
SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[MASK]")
SPECIAL_TOKENS_PER_ROW = 3
_USUAL_PREDICTIONS = 20


def _probability(default: float, meaning: str) -> Any:
    return option(default, meaning, metavar="F", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class BertOptions(Options):
    """How sentences are paired, and how the pairs are masked."""

    do_lower_case: bool | None = option(
        None,
        "lower-case the text and strip its accents (default: unless the vocabulary has capitals)",
    )
    do_whole_word_mask: bool = option(False, "mask either all the pieces of a word or none")
    max_seq_length: int = option(
        128, "the number of ids in a row", at_least=SPECIAL_TOKENS_PER_ROW + 2, at_most=2**16
    )
    max_predictions_per_seq: int | None = option(
        None,
        "the most tokens to predict in a row (default: 20, or more if a full row's share is more)",
        at_least=1,
        at_most=2**16,
    )
    dupe_factor: int = option(
        10,
        "the number of passes over the text, each with new pairs and masks",
        at_least=1,
        at_most=2**20,
    )
    masked_lm_prob: float = _probability(0.15, "the share of a row's tokens to predict")
    short_seq_prob: float = _probability(
        0.1, "the chance that a pass over a document aims at shorter rows"
    )

    @property
    def max_pair_length(self) -> int:
        """The room that [CLS] and two [SEP] leave for text."""
        return self.max_seq_length - SPECIAL_TOKENS_PER_ROW

    @property
    def most_predictions(self) -> int:
        """The most tokens to predict in a row: `max_predictions_per_seq`, or else its default.

        That is the script's 20, unless a full row's share of tokens is well above it.
        """
        wanted = round(self.max_seq_length * self.masked_lm_prob)
        usual = _USUAL_PREDICTIONS if 0.9 * wanted <= _USUAL_PREDICTIONS else wanted
        return self.max_predictions_per_seq or usual
