"""Decides whether a field that the job did not use may be left out.

A field is taken to matter unless something shows that it does not: its name says that it is an id,
a source, a score, a time or a category, its value is a measurement, or it only repeats the
conversation. So a spelling that nobody has listed stops the job, and is never trained past.
"""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trainshards.core.chunk import UNUSED_FIELD, Chunk
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.tasks.chat import spellings
from trainshards.tasks.chat.fields import IN_MESSAGE, IN_PART, as_switch
from trainshards.tasks.chat.messages import Conversation
from trainshards.tasks.chat.roles import is_role


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name is judged by its last word, which says what the field is: `source_id`, but `source_text`.
_IDS = _words("id qid uid uuid guid idx index hash md5 sha1 sha256 fingerprint signature")
_BOOKKEEPING = _words(
    "source src origin dataset subset split corpus url uri link file filename path repo license "
    "author annotator model generator provider version language lang locale country "
    "score rating rank reward vote upvote like quality confidence probability "
    "helpfulness correctness coherence complexity verbosity toxicity "
    "time timestamp ts date datetime created updated modified at year duration latency "
    "count length len size usage temperature seed meta metadata info moderation"
)
_FIRST_WORDS = _words("score rating num n timestamp date created updated")
_CATEGORIES = _words(
    "category type kind class task subject topic domain tag level difficulty ability skill "
    "style genre format name turn round group batch"
)
# With one of these, even a number or a file's name may decide what is trained or seen.
_STEERING = _words("loss weight mask masked train label image img photo picture video audio")
_VERDICTS = _words("bad rejected negative wrong incorrect undesirable dislike failed unsafe")
_HARMLESS = re.compile(
    r"(.*\.)?(parallel_tool_calls|cache_control|annotations|citations|finish_reason|stop_reason)"
    r"|Unnamed: \d+|__index_level_\d+__"
)
_LONGEST_CATEGORY, _LONGEST_NAME, _MOST_NAMES = 80, 60, 200


class Unused(NamedTuple):
    """A field that was not used. `sample` is the start of its value if it matters, or else None."""

    name: str
    sample: str | None


def judged(
    fields: Iterable[tuple[str, Any]], conversation: Conversation, named: Collection[str]
) -> list[Unused]:
    """`named` has the fields that the user has spoken for, in lower case."""
    return [
        Unused(name, None)
        if _is_named(name, named) or _is_harmless(name, value) or _repeats(value, conversation)
        else Unused(name, one_line(repr(value)[:50]))
        for name, value in fields
    ]


def _is_named(name: str, named: Collection[str]) -> bool:
    if not named:
        return False
    name = name.casefold()
    bare = name.removeprefix(IN_MESSAGE).removeprefix(IN_PART)
    return bare in named or any(f"{name}.".startswith(f"{one}.") for one in named)


def _is_harmless(name: str, value: Any) -> bool:
    kind = _kind_of(name)
    if kind in ("id", "steering"):
        return kind == "id"
    if isinstance(value, bool) or (isinstance(value, str) and _is_verdict(value)):
        return False
    if kind == "bookkeeping":
        return True
    if kind == "category":
        values = value if isinstance(value, list) else [value]
        return all(len(str(one)) <= _LONGEST_CATEGORY for one in values)
    if name.endswith((".role", ".from")):  # beside a content that a path has reached
        return isinstance(value, str) and is_role(value)
    with suppress(ValueError, TypeError, OverflowError):
        # 0, 1 and -1 may say whether an answer is good. pandas numbers rows in a nameless column.
        return float(value) not in (0, 1, -1) or name == "column_1"
    return False


@functools.lru_cache(4096)
def _kind_of(name: str) -> str | None:
    if _HARMLESS.fullmatch(name):
        return "id"
    if name in spellings.OF_A_RECORD:
        return "steering"
    own = name.rpartition(".")[2]
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Za-z][a-z]*[0-9]*", own)]
    last = words[-1] if words else ""
    forms = {last, last.rstrip("0123456789"), last.removesuffix("s"), last.replace("ies", "y")}
    if forms & _IDS and "token" not in words and "input" not in words:
        return "id"
    if _STEERING.intersection(word.removesuffix("s") for word in words) or "loss" in words:
        return "steering"
    if forms & _BOOKKEEPING or _FIRST_WORDS.intersection(words[:1]):
        return "bookkeeping"
    return "category" if forms & _CATEGORIES else None


def _is_verdict(text: str) -> bool:
    return len(text) < 16 and (
        text.strip().lower() in _VERDICTS or (as_switch(text) is not None and not text[0].isdigit())
    )


def _repeats(value: Any, conversation: Conversation) -> bool:
    """Whether a text is a part of the conversation, or all of it written out."""
    if not isinstance(value, str) or as_switch(value) is not None or _is_verdict(value):
        return False
    texts, own = list(_texts_in(conversation)), value.strip()
    if any(own in text for text in texts):
        return True
    return len(texts) > 1 and all(line in own for text in texts for line in text.split("\n"))


def _texts_in(conversation: Conversation) -> Iterator[str]:
    for message in (*conversation.messages, *(conversation.rejected or ())):
        yield message["content"].strip()
        if "reasoning_content" in message:
            yield message["reasoning_content"].strip()
    if conversation.reference:
        yield conversation.reference


def accounted(chunk: Chunk, by_row: Sequence[Sequence[Unused]]) -> Chunk:
    """Counts the unused fields of each row's record. Raises JobError if one of them matters."""
    counts: Counter[str] = Counter()
    mattering: dict[str, tuple[str, int]] = {}
    for row, fields in enumerate(by_row):
        for name, sample in fields:
            counts[name] += 1
            if sample is not None:
                mattering.setdefault(name, (sample, row))
    if mattering:
        raise _refusal(chunk, mattering)
    shown: Counter[str] = Counter()
    for number, (name, count) in enumerate(counts.items()):
        name = one_line(name[:_LONGEST_NAME]) if number < _MOST_NAMES else "further fields"
        shown[UNUSED_FIELD + name] += count
    return chunk.counting(**shown)


def _refusal(chunk: Chunk, mattering: dict[str, tuple[str, int]]) -> JobError:
    names = list(mattering)[:20]
    lines = [
        f"  {one_line(name)}: {sample} (in {one_line(chunk.places.reject(row, '').source)})"
        for name, (sample, row) in zip(names, mattering.values(), strict=False)
    ]
    first, listed = one_line(names[0]), one_line(shlex.quote(",".join(names)))
    if first.startswith((IN_MESSAGE, IN_PART)):
        meanings = "loss (false keeps a turn from being trained), masked, reasoning or content"
    else:
        meanings = "context, system, reasoning, tools, or kto_tag (false marks a bad answer)"
    return JobError(
        "\n".join(
            [
                "Records have fields that the job does not use, and that could change what is "
                "trained or what the model sees:",
                *lines,
                f"Say what a field is with `map_fields` {shlex.quote(f'{first}=NAME')}, where NAME "
                f"may be {meanings}.",
                f"To train without them, set `ignore_fields` {listed}",
            ]
        )
    )
