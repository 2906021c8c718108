"""Exact match and F1, as SQuAD's evaluation defines them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def squad_metrics(pairs: Sequence[tuple[str, Sequence[str]]]) -> dict[str, float]:
    """Takes each question's prediction and its gold answers. Scores are percentages."""
    groups: dict[str, list[tuple[bool, float]]] = {"": [], "HasAns_": [], "NoAns_": []}
    for prediction, answers in pairs:
        predicted, golds = _words(prediction), list(filter(None, map(_words, answers))) or [[]]
        scores = predicted in golds, max(_f1(predicted, gold) for gold in golds)
        groups[""].append(scores)
        groups["HasAns_" if answers else "NoAns_"].append(scores)
    metrics: dict[str, float] = {}
    for prefix, group in groups.items():
        if group:
            exact, f1 = (100 * sum(column) / len(group) for column in zip(*group, strict=True))
            metrics |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": len(group)}
    return metrics


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if predicted or gold else 1.0
