"""Turns a model's logits on SQuAD's `dev` features into answers, and scores those."""

import json
import re
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from trainshards.catalog.dataset import Dataset, as_dataset
from trainshards.core.arrays import Array
from trainshards.core.errors import JobError, require_at_least
from trainshards.storage.locations import PathLike
from trainshards.tasks.squad.options import DecodingOptions

_NEEDED = (
    *("char_starts", "char_ends", "is_max_context", "context", "answers"),
    *("input_ids", "cls_index", "example_index", "qas_id"),
)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


@dataclass(frozen=True)
class SquadScore:
    """The answers and scores that `score_squad` returns.

    All attributes but `metrics` are keyed by the question's id. If several questions have the id
    "a", the later ones are keyed "a#2", "a#3" and so on.

    Attributes:
        metrics: `exact` and `f1` as percentages, and `total`, the number of questions. The same
            three follow the prefixes `HasAns_` and `NoAns_`, for the questions with and without an
            answer. If there are any, `rejected` counts the questions that the job rejected, which
            are not scored, and `repeated_ids` those that repeat an id.
        predictions: The predicted answer's text. An empty string predicts that there is no answer.
        n_best: The best answers in falling order, each a dict of `text`, `probability`,
            `start_logit` and `end_logit`.
        null_odds: The score of giving no answer, minus that of the best answer. It is empty without
            `version_2_with_negative`.
    """

    metrics: dict[str, float]
    predictions: dict[str, str]
    n_best: dict[str, list[dict[str, Any]]]
    null_odds: dict[str, float]


def score_squad(
    features: Dataset | PathLike,
    start_logits: npt.ArrayLike,
    end_logits: npt.ArrayLike,
    *,
    unique_ids: npt.ArrayLike | None = None,
    split: str = "dev",
    max_answer_length: int | None = None,
    n_best_size: int | None = None,
    null_score_diff_threshold: float | None = None,
    version_2_with_negative: bool | None = None,
) -> SquadScore:
    """Turns a model's logits into answers, and scores them by SQuAD's exact match and F1.

    Each of the last four options defaults to the value that the `squad` job recorded in the output.
    Unless the job was given others, those are 30, 20, 0.0 and `False`.

    Args:
        features: The output folder of `beam-jobs squad --mode dev`, or the data set that
            `trainshards.open` gives for it.
        start_logits: The logits for the start of the answer, as an array with a row for each row of
            `features` and a column for each position.
        end_logits: The logits for the end of the answer, in the same shape.
        unique_ids: The `unique_id` of each row of logits. Give it if they are not in the order of
            `features`, or if a distributed evaluation repeated some.
        split: The split to read, if `features` is a path.
        max_answer_length: The most tokens in an answer.
        n_best_size: The number of best starts and ends to try in each row, and of answers to list
            for each question.
        null_score_diff_threshold: Predict no answer if its score exceeds that of the best answer by
            more than this. It applies only with `version_2_with_negative`.
        version_2_with_negative: Whether a question may have no answer, as in SQuAD 2.0.

    Returns:
        A `SquadScore`.

    Raises:
        JobError: If `features` lacks the columns that `--mode dev` writes, or the logits have the
            wrong shape or hold NaN, or if a shard fails its checksum.
    """
    dataset = features if isinstance(features, Dataset) else as_dataset(features, split)
    require_at_least(1, max_answer_length=max_answer_length, n_best_size=n_best_size)
    for shard in dataset._shards:
        shard.check_contents()

    def setting(name: str, given: Any) -> Any:
        default = getattr(DecodingOptions, name)
        return dataset.settings.get(name, default) if given is None else given

    longest = setting("max_answer_length", max_answer_length)
    most = setting("n_best_size", n_best_size)
    threshold = setting("null_score_diff_threshold", null_score_diff_threshold)
    allows_null = setting("version_2_with_negative", version_2_with_negative)
    found: dict[Any, list[Candidate]] = defaultdict(list)
    nulls: dict[Any, list[Candidate]] = defaultdict(list)
    questions = {}
    for row, starts, ends in _with_logits(dataset, start_logits, end_logits, unique_ids):
        # Outputs that were joined repeat their positions, and may repeat their ids.
        position = int(np.ravel(row["example_index"])[0])
        number = position, row["qas_id"], row["answers"], zlib.crc32(row["context"].encode())
        questions[number] = row["qas_id"], json.loads(row["answers"])
        found[number] += candidates_in(row, starts, ends, most, longest)
        nulls[number].append(null_candidate(row, starts, ends))
    score, pairs = SquadScore({}, {}, {}, {}), []
    ids = [id for _, (id, _) in sorted(questions.items())]
    for name, (number, (_, gold)) in zip(_distinct(ids), sorted(questions.items()), strict=True):
        null = min(nulls[number], key=lambda one: one.score) if allows_null else None
        best = max(found[number], key=lambda one: one.score, default=None)
        text = best.text if best else ""
        if null and best:
            score.null_odds[name] = null.score - best.score
            text = "" if score.null_odds[name] > threshold else text
        score.predictions[name], score.n_best[name] = text, best_answers(found[number], null, most)
        pairs.append((text, gold))
    score.metrics.update(squad_metrics(pairs))
    if dataset.manifest and (rejected := dataset.manifest["counts"]["records_rejected"]):
        score.metrics["rejected"] = rejected
    if repeated := len(ids) - len(set(ids)):
        score.metrics["repeated_ids"] = repeated
    return score


def _distinct(ids: list[str]) -> Iterator[str]:
    """Makes ids unique by numbering their repeats, and skips any name that is itself an id."""
    given, uses = set(ids), Counter[str]()
    for id in ids:
        uses[id] += 1
        while uses[id] > 1 and f"{id}#{uses[id]}" in given:
            uses[id] += 1
        yield f"{id}#{uses[id]}" if uses[id] > 1 else id


def _with_logits(
    dataset: Dataset, start_logits: Any, end_logits: Any, unique_ids: Any
) -> Iterator[tuple[dict[str, Any], Array, Array]]:
    """Yields each row with its start and end logits. Raises JobError if they do not match."""
    id_column = "unique_ids" if "unique_ids" in dataset.columns else "unique_id"
    if missing := [name for name in (*_NEEDED, id_column) if name not in dataset.columns]:
        raise JobError(f"{dataset.path} has no column {missing[0]!r}, as squad --mode dev gives.")
    starts, ends = np.asarray(start_logits), np.asarray(end_logits)
    width = len(dataset[0]["input_ids"])
    # A distributed evaluation may repeat rows, which their ids then tell.
    shape = (len(dataset) if unique_ids is None else np.size(unique_ids), width)
    if starts.shape != shape or ends.shape != shape:
        raise JobError(f"The logits have the shapes {starts.shape} and {ends.shape}, not {shape}.")
    if np.isnan(starts).any() or np.isnan(ends).any():
        raise JobError("The logits hold NaN.")
    given_ids = [] if unique_ids is None else np.ravel(unique_ids).tolist()
    places = {id: place for place, id in enumerate(given_ids)}
    seen = set()
    for index, row in enumerate(dataset):
        id = int(np.ravel(row[id_column])[0])
        if id in seen and unique_ids is not None:
            raise JobError(f"Two rows have unique_id {id}. Give the logits in the rows' order.")
        seen.add(id)
        place = index if unique_ids is None else places.get(id)
        if place is None:
            raise JobError(f"There are no logits for unique_id {id}.")
        yield row, starts[place].astype(np.float64), ends[place].astype(np.float64)


def squad_metrics(pairs: Sequence[tuple[str, Sequence[str]]]) -> dict[str, float]:
    """Gives SQuAD's exact match and F1 in percent, from each prediction and its gold answers."""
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
