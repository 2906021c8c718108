"""Finds the likeliest answers in a window, and ranks those of a question."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array


class Candidate(NamedTuple):
    """A possible answer. Empty text stands for no answer."""

    text: str
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        """The sum of the two logits, by which candidates are ranked."""
        return self.start_logit + self.end_logit


def candidates_in(
    row: Mapping[str, Any], starts: Array, ends: Array, most: int, longest: int
) -> list[Candidate]:
    """Pairs a window's `most` best starts and ends into spans of up to `longest` tokens.

    A span counts only in the window that has the most text around its first token.
    """
    firsts, lasts = (np.argsort(-logits, kind="stable")[:most] for logits in (starts, ends))
    firsts, lasts = firsts[row["is_max_context"][firsts] == 1], lasts[row["char_ends"][lasts] >= 0]
    lengths = lasts + 1 - firsts[:, np.newaxis]
    first_places, last_places = np.nonzero((lengths > 0) & (lengths <= longest))
    firsts, lasts = firsts[first_places], lasts[last_places]
    columns = (row["char_starts"][firsts], row["char_ends"][lasts], starts[firsts], ends[lasts])
    spans = zip(*(column.tolist() for column in columns), strict=True)
    return [
        Candidate(row["context"][start:end], *logits)
        for start, end, *logits in spans
        if start < end
    ]


def null_candidate(row: Mapping[str, Any], starts: Array, ends: Array) -> Candidate:
    """Gives the candidate for no answer, which has the logits of the CLS token."""
    place = np.ravel(row["cls_index"])[0]
    return Candidate("", float(starts[place]), float(ends[place]))


def best_answers(
    found: Sequence[Candidate], null: Candidate | None, most: int
) -> list[dict[str, Any]]:
    """Lists the `most` best distinct texts with their probabilities. Any `null` is listed too."""
    by_text: dict[str, Candidate] = {}
    for candidate in sorted([*found, null] if null else found, key=lambda one: -one.score):
        if len(by_text) < most or candidate is null:
            by_text.setdefault(candidate.text, candidate)
    scores = np.array([candidate.score for candidate in by_text.values()]).clip(-1e30, 1e30)
    weights = np.exp(scores - scores.max(initial=-np.inf))
    return [
        {"probability": float(weight / weights.sum()), **candidate._asdict()}
        for candidate, weight in zip(by_text.values(), weights, strict=True)
    ]
