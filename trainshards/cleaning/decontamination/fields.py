"""Finds the fields that hold a benchmark's text, and the texts by which each item is known."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from trainshards.core.arrays import Ragged
from trainshards.core.field_paths import follow
from trainshards.inputs.records.parser import Fields
from trainshards.kernels.overlap import are_long_enough

QUESTIONS = (
    *("question", "questions", "question_content", "question_stem", "question_text", "stem"),
    *("prompt", "instruct_prompt", "complete_prompt", "instruction", "input", "inputs"),
    *("input_text", "problem", "problem_statement", "query", "goal", "ctx", "text", "content"),
    *(
        "turns",
        "sentence",
        "sentence1",
        "sentence2",
        "premise",
        "hypothesis",
        "query_text",
        "问题",
        "题目",
    ),
)
_BODY = "body"  # states the problem, as in SVAMP, so that the question may be a stock phrase
PASSAGES = ("context", "context_text", "passage", "paragraph", "article", "story", _BODY)
_CHOICES = (
    *("choices", "options", "endings", "option1", "option2", "sol1", "sol2"),
    *"abcdefghij",
)
_ANSWERS = ("answer", "answers", "best_answer", "target")
_LEAST_UNNAMED_BYTES = 40  # of a text in a field whose name says nothing
_ABOUT_THE_ITEM = re.compile(
    r"(?i)\.|solution|answer|response|output|completion|explanation|rationale|reasoning|reference"
    r"|test|code|patch|declaration|hint|meta|canary|source|url|(\b|_)id$"
)
_DOUBTFUL_SHARE = 0.1  # of the items

Part = tuple[str, str]
"""A field's path, without the numbers of lists, and one text in it."""


class Other(NamedTuple):
    """A long text that is neither a question nor a passage. It may be too large to keep."""

    path: str
    length: int
    hash: int


class Parts(NamedTuple):
    """The texts in one item, by what they are to it."""

    questions: list[Part]
    passages: list[Part]
    choices: list[Part]
    answers: list[Part]
    others: list[Other]


def parts_of(record: Fields, named: Sequence[str]) -> Parts:
    """Takes the `named` fields if the record has any, or else those with the usual names.

    Without those too, it takes each field with a sentence in it.
    """
    parts = Parts([], [], [], [], [])
    for name in named:
        value, steps_left = follow(record, name)
        parts.questions.extend((name, text) for _, text in _strings(value, "") if not steps_left)
    strings = list(_strings(record, ""))
    for part in () if parts.questions else strings:
        if (role := _role(part[0])) is not None:
            parts[:-1][role].append(part)
    long = [(path, text) for path, text in strings if len(_utf8(text)) >= _LEAST_UNNAMED_BYTES]
    if not (parts.questions or parts.passages):
        parts.questions.extend(part for part in long if _role(part[0]) is None)
    taken = {text for _, text in parts.questions + parts.passages}
    parts.others.extend(Other(path, len(t), hash(t)) for path, t in long if t not in taken)
    return parts


def texts_of(items: Sequence[Parts]) -> tuple[list[list[str]], list[str]]:
    """Gives the texts to search for, of each of a benchmark's items, and the fields they are from.

    Each passage and each question stands alone if it can. Where no question can, the questions are
    joined with the choices, or else with the answer. A question never stands without its body. An
    item that is too short gets no text.
    """
    uses = Counter(text for item in items for text in {text for _, text in item.questions})
    long = _long_ones([*uses, *{text for item in items for _, text in item.passages}])
    candidates = []
    for item in items:
        # What other items have too is an instruction or a stock phrase, if this one has more.
        most = min((uses[text] for _, text in item.questions), default=0)
        most = min(most, 2) if item.choices else most
        own = [[part] for part in item.questions if part[1] in long and uses[part[1]] <= most]
        whole = [*item.questions, *(item.choices or item.answers[:1])]
        groups = own or [whole] * bool(item.questions)
        for body in (part for part in item.passages if part[0].casefold() == _BODY):
            asked = sum(len(text) for _, text in item.questions)
            is_main = body[1] in long and 2 * len(body[1]) >= asked
            groups = [] if is_main else [[body, *item.questions, *item.choices]]
        groups += [[part] for part in item.passages]
        candidates.append({"\n".join(text for _, text in group): group for group in groups})
    long |= _long_ones(list({text for own in candidates for text in own} - long))
    texts = [[text for text in own if text in long] for own in candidates]
    paths = (path for own in candidates for group in own.values() for path, _ in group)
    return texts, list(dict.fromkeys(paths))


def long_fields(items: Sequence[Parts]) -> list[str]:
    """Gives the fields that hold a sentence in some item."""
    questions = (part for item in items for part in item.questions)
    paths = [path for path, text in questions if len(_utf8(text)) >= _LEAST_UNNAMED_BYTES]
    return list(dict.fromkeys([*paths, *(other.path for item in items for other in item.others)]))


def rivals_of(items: Sequence[Parts], texts: Sequence[list[str]]) -> list[str]:
    """Gives the fields of unknown meaning that may hold the items, rather than their `texts` do.

    Such a field often has more text than the item has of its own. One that seems to be about the
    item, such as a solution, counts only where most items have no text of their own at all.
    """
    uses = Counter(text for own in texts for text in own)
    other_uses = Counter(other for item in items for other in set(item.others))
    longer, alone = Counter[str](), Counter[str]()
    for item, own in zip(items, texts, strict=True):
        passages, lengths = {text for _, text in item.passages}, {}
        for other in (one for one in item.others if _role(one.path) is None):
            # What far more items share than share this field's text is an instruction.
            length = sum(len(t) for t in own if t in passages or uses[t] <= 2 * other_uses[other])
            if other.length > length:
                lengths[other.path] = length
        longer.update(path for path in lengths if not _ABOUT_THE_ITEM.search(path))
        alone.update(path for path, length in lengths.items() if not length)
    return [
        path
        for path in longer + alone
        if longer[path] > _DOUBTFUL_SHARE * len(items) or 2 * alone[path] > len(items)
    ]


def as_bytes(texts: Sequence[str]) -> Ragged:
    """Gives texts as rows of UTF-8."""
    return Ragged.from_arrow(pa.array(map(_utf8, texts), pa.large_binary(), size=len(texts)))


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # JSON can hold half of a surrogate pair


def _long_ones(texts: list[str]) -> set[str]:
    flags = are_long_enough(as_bytes(texts)).tolist()
    return {text for text, is_long in zip(texts, flags, strict=True) if is_long}


def _strings(value: Any, path: str) -> Iterator[Part]:
    if isinstance(value, str):
        if value:
            yield path, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _strings(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, path)


@functools.lru_cache(1024)
def _role(path: str) -> int | None:
    """Gives the index of the list in `Parts` that a field belongs to, if any."""
    *above, name = path.casefold().split(".")
    if above and name == "text" and above[-1] in _CHOICES + _ANSWERS:  # as in ARC and SQuAD
        name = above.pop()
    # Anything deeper, such as the input of a test case, is about the item and not the item itself.
    if not set(above).issubset((*QUESTIONS, *PASSAGES, "messages")):
        return None
    roles = enumerate((QUESTIONS, PASSAGES, _CHOICES, _ANSWERS))
    return next((role for role, names in roles if name in names), None)
