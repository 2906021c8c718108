"""The step that applies the rules of quality to the records for which they hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from trainshards.cleaning.filter import Case, Filter, Verdict
from trainshards.cleaning.quality.language import is_another_language, is_code
from trainshards.cleaning.quality.rules import LOOPING_ANSWER, RULES, Rule
from trainshards.cleaning.texts import holds_conversations, record_texts
from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.findings import Finding, nearest
from trainshards.inputs.languages import tag_for_suffix
from trainshards.kernels.prose import measure
from trainshards.storage.signatures import suffix_of
from trainshards.tasks.chat.conversation import is_trained
from trainshards.tasks.chat.reading.parser import LABEL

_SHORTEST_LOOP = 300  # characters
_SUFFIXES_OF_PROSE = (".md", ".html", ".htm", ".tex")
_ON_CONVERSATIONS = (
    "The rules of `quality` were made for web pages, so a conversation is dropped only if an "
    "answer keeps repeating itself."
)
_ON_CODE = "The rules of `quality` were made for English prose, so they judged no source code."


@dataclass(frozen=True)
class Quality(Filter):
    """Drops each record for the first rule that it breaks.

    English documents must pass all rules, and those in other languages only the rules that hold for
    any. Code is kept. Conversations have one rule of their own.

    Attributes:
        rules: Names of `RULES`.
        source_code: The source has declared that all its records are code.
    """

    name = "quality"

    rules: tuple[str, ...]
    column: str = "text"
    source_code: bool = False

    def judge(self, chunk: Chunk) -> Verdict:
        """Also counts the records to which the English rules were not applied."""
        if holds_conversations(chunk):
            return _judge_answers(chunk)
        texts = Ragged.from_arrow(record_texts(chunk, self.column))
        if self.source_code:
            return Verdict(counts={"code_not_judged": len(texts.lengths)}, notices=[_ON_CODE])
        measures = measure(texts, with_ngrams="gopher" in self.rules)
        code = is_code(measures) | _are_source_files(chunk)
        foreign = is_another_language(measures) & ~code
        tests = (
            (rule, rule.value(measures), ~code if rule.for_any_language else ~code & ~foreign)
            for name in self.rules
            for rule in RULES[name]
        )
        counts = {"code_not_judged": code.sum(), "not_judged_as_english": foreign.sum()}
        verdict = _verdict(tests, len(code))
        return replace(verdict, counts={name: int(n) for name, n in counts.items() if n})


def _verdict(tests: Iterable[tuple[Rule, Array, Array]], count: int) -> Verdict:
    """Takes each rule with its value for every record, and flags for those that it applies to."""
    tests, is_kept = list(tests), np.ones(count, bool)
    dropped, borderline = list[Case](), list[Case]()
    for rule, values, applies in tests:
        records = np.flatnonzero(is_kept & applies & (rule.margins(values) < 0))
        dropped += _cases(rule, values, records)
        is_kept[records] = False
    for rule, values, applies in tests:
        records = np.flatnonzero(is_kept & applies)
        borderline += _cases(rule, values, records[nearest(rule.margins(values[records]))])
    return Verdict(dropped=sorted(dropped, key=lambda case: case.record), borderline=borderline)


def _cases(rule: Rule, values: Array, records: Array) -> Iterator[Case]:
    for record, value in zip(records.tolist(), values[records].round(6).tolist(), strict=True):
        yield Case(record, rule.reason, Finding(rule.name, value, rule.threshold))


def _are_source_files(chunk: Chunk) -> Array:
    """Flags the records that are whole files, and have a programming language's extension."""
    suffixes = [suffix_of(one.path) if one.unit == "file" else "" for one in chunk.places.origins]
    flags = [bool(tag_for_suffix(one)) and one not in _SUFFIXES_OF_PROSE for one in suffixes]
    return np.array(flags)[chunk.places.origin_ids[chunk.places.first_rows()]]


def _judge_answers(chunk: Chunk) -> Verdict:
    """A conversation's value is that of its worst answer. Short answers and code are not judged."""
    records = chunk.places.record_ordinals()
    answers = list(_long_answers(chunk.table))
    measures = measure(
        Ragged.from_arrow(pa.array([text for _, text in answers], pa.large_string()))
    )
    is_prose = ~is_code(measures)
    owners = records[[row for row, _ in answers]][is_prose]
    values = np.zeros(records[-1] + 1)
    np.maximum.at(values, owners, LOOPING_ANSWER.value(measures)[is_prose])
    applies = np.bincount(owners, minlength=len(values)) > 0
    verdict = _verdict([(LOOPING_ANSWER, values, applies)], len(values))
    counts = {"conversations_not_judged": int((~applies).sum())}
    return replace(verdict, counts=counts, notices=[_ON_CONVERSATIONS])


def _long_answers(table: pa.Table) -> Iterator[tuple[int, str]]:
    """Yields answers and their reasoning, each with its row, unless they are labelled as bad."""
    import orjson  # reading shards does not need it

    has_labels = LABEL.name in table.column_names
    labels = table[LABEL.name].to_pylist() if has_labels else [None] * table.num_rows
    for row, (messages, label) in enumerate(
        zip(table["messages"].to_pylist(), labels, strict=True)
    ):
        for answer in filter(is_trained, [] if label is False else orjson.loads(messages)):
            for text in (answer.get("reasoning_content"), answer.get("content")):
                if text and len(text) >= _SHORTEST_LOOP:
                    yield row, text
