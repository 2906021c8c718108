"""Decides whether a field that the job did not use may be left out.

A field is taken to matter unless something shows that it does not: it is a measurement, an id or a
time, it is a few words under a name such as `source` or `topic`, or it repeats the conversation. So
a spelling that nobody has listed stops the job, and is never trained past.
"""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from trainshards.core.chunk import UNUSED_FIELD, Chunk
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.tasks.chat import spellings
from trainshards.tasks.chat.fields import IN_CALL, IN_MESSAGE, IN_PART, is_empty
from trainshards.tasks.chat.messages import Conversation
from trainshards.tasks.chat.roles import ASSISTANT, is_role


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Words in a field's name. The last says what a text is: `source_id`, but `source_text`.
_IDS = _words(
    "id qid uid uuid guid idx index hash md5 sha1 sha256 fingerprint signature "
    "key pk identifier 编号"
)
_SOURCES = _words(
    "source src resource origin dataset subset split corpus url uri link file filename path repo "
    "license author annotator model generator provider version language lang locale country 来源 "
    "time timestamp ts date datetime created updated modified published at day year 时间"
)
_GRADES = _words(
    "score rating rank reward vote upvote quality confidence probability rate similarity view "
    "helpfulness correctness coherence complexity verbosity toxicity 评分 "
    "num n number count length len size duration latency temperature seed turn round "
    "category subcategory type kind class task subject topic domain tag level difficulty ability "
    "skill style genre format name group batch 类别 "
    "meta metadata info usage moderation header"
)
# With one of these anywhere in its name, even a number may decide what is trained or seen.
_STEERING = _words(
    "loss weight mask masked train training trainable label kto target answer truth gold expected "
    "system context correct good bad accepted kwargs token image img photo picture video audio"
)
_ANSWERS = _words(
    "answer response solution output completion reasoning thinking chosen rejected truth target"
)
_HARMLESS_NAME = re.compile(
    r"(.*\.)?(parallel_tool_calls|cache_control|annotations|citations|finish_reasons?|stop_reason)"
    r"|(.*\.)?(\w+_)?tokens|Unnamed: \d+|__index_level_\d+__|id_\w+"
)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_STAMP = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+ ?[\w+:-]*)?|[\da-fA-F-]{16,}")
_VERDICT = re.compile(
    r"(?i)(?<![a-z])(bad|rejected|negative|wrong|incorrect|undesirable|dislike|down|failed)(?![a-z])"
    r"|^(true|false|yes|no|差|坏|错误)$"
)
# Several lines, many words, a sentence's end, or code.
_PROSE = re.compile(
    r"\n|(\S+\s+){12}|[^\x00-\x7f]{20}|\s.*[.?!:;]$|[\u3002\uff1f\uff01]|\s.*(\):|[=;{])"
)
_LONGEST_LABEL, _LONGEST_NAME, _MOST_NAMES = 500, 60, 200
_SHORTEST_QUOTE = 20
_OF_A_MESSAGE = "loss (true trains the turn), masked (true does not), reasoning or content"
_OF_A_RECORD = (
    "context, system, reasoning, tools, tool_calls, ground_truth, kto_tag (true for a good answer) "
    "or is_bad (true for a bad one)"
)


class Unused(NamedTuple):
    """A field that was not used. `sample` is the start of its value if it matters, or else None."""

    name: str
    sample: str | None


def judged(
    fields: Iterable[tuple[str, Any]], conversation: Conversation, spared: Collection[str]
) -> list[Unused]:
    """Says of each name and value whether it matters. Those in `spared` never do."""
    found = []
    for name, value in fields:
        may_go = _is_spared(name, spared) or _is_harmless(name, value)
        if may_go or _repeats(name, value, conversation):
            found.append(Unused(name, None))
        else:
            found.append(Unused(name, one_line(repr(value)[:50])))
    return found


def _is_spared(name: str, spared: Collection[str]) -> bool:
    if not spared:
        return False
    name = name.casefold()
    bare = name.removeprefix(IN_MESSAGE).removeprefix(IN_PART).removeprefix(IN_CALL)
    return bare in spared or any(f"{name}.".startswith(f"{one}.") for one in spared)


class _Name(NamedTuple):
    """What the words of a field's name say about it."""

    is_id: bool
    is_source: bool
    is_grade: bool
    is_measure: bool
    is_steering: bool
    is_answer: bool


@functools.lru_cache(4096)
def _read_name(name: str) -> _Name:
    own = name.rpartition(".")[2]
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*\d*|[^\x00-\x7f]+", own) or [""]
    forms = [
        {word, word.rstrip("0123456789"), word.removesuffix("s"), word.replace("ies", "y")}
        for word in map(str.lower, words)
    ]
    anywhere, last = set.union(*forms), forms[-1]
    is_kept_apart = bool(last & (_IDS | _SOURCES | {"score"}) - {"url", "path", "file", "link"})
    is_steering = bool(anywhere & _STEERING) and not (is_kept_apart and "token" not in anywhere)
    is_steering |= name in spellings.OF_A_RECORD or own == "input_ids"
    return _Name(
        is_id=bool(_HARMLESS_NAME.fullmatch(name) or (last & _IDS and not is_steering)),
        is_source=bool(last & _SOURCES or anywhere & {"timestamp"}),
        is_grade=bool(last & _GRADES),
        is_measure=bool(anywhere & (_SOURCES | _GRADES)) or name == "column_1",  # pandas' index
        is_steering=is_steering,
        is_answer=bool(anywhere & _ANSWERS),
    )


def _is_harmless(name: str, value: Any) -> bool:
    said = _read_name(name)
    if said.is_id:
        return "key" not in name or not _PROSE.search(str(value)[:_LONGEST_LABEL])
    if said.is_steering or isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return _is_measurement(said, value)
    is_named = said.is_source or said.is_grade
    if isinstance(value, list):
        return is_named and all(is_empty(one) or _is_harmless(name, one) for one in value)
    if isinstance(value, dict):
        return is_named and not _steers(value)
    text = str(value).strip()
    return len(text) <= _LONGEST_LABEL and _is_harmless_text(name, text)


def _is_measurement(name: _Name, number: float) -> bool:
    """0, 1 and -1 may say whether an answer is good, unless the name says otherwise."""
    return name.is_measure or number not in (0, 1, -1)


@functools.lru_cache(4096)  # sources and categories repeat
def _is_harmless_text(name: str, text: str) -> bool:
    said = _read_name(name)
    if _NUMBER.fullmatch(text):
        return _is_measurement(said, float(text))
    if name.endswith((".role", ".from")):  # beside a content that a path has reached
        return is_role(text)
    if name in ("message.type", "message.status"):  # these may also mark a thought or a failure
        return text in ("message", "text", "completed")
    if _PROSE.search(text) or (not said.is_source and _VERDICT.search(text)):
        return False
    return said.is_source or said.is_grade or bool(_STAMP.fullmatch(text))


def _steers(value: Any) -> bool:
    """Whether an object such as `metadata` holds a mark, or a part of the prompt."""
    if isinstance(value, list):
        return any(map(_steers, value))
    if not isinstance(value, dict):
        return False
    for key, item in value.items():
        said = _read_name(f".{key}")  # with the dot, `question` is no field of a record
        is_mark = said.is_steering and not (said.is_id or said.is_answer or is_empty(item))
        if is_mark or _steers(item):
            return True
    return False


def _repeats(name: str, value: Any, conversation: Conversation) -> bool:
    """Whether a text is in the prompts, is an answer under an answer's name, or is all of them."""
    if not isinstance(value, str) or _VERDICT.fullmatch(own := value.strip()) or own in "01":
        return False
    messages = (*conversation.messages, *(conversation.rejected or ()))
    texts = [one["content"] for one in messages if one["role"] != ASSISTANT]
    if _read_name(name).is_answer or name.startswith(IN_MESSAGE):
        texts += (m.get(part, "") for m in messages for part in ("content", "reasoning_content"))
    # A word such as "error" may lie in a text by chance, so it has to be a whole line.
    is_long = len(own) >= _SHORTEST_QUOTE
    if any(own in (text if is_long else map(str.strip, text.split("\n"))) for text in texts):
        return True
    lines = (line.strip() for one in messages for line in one["content"].split("\n"))
    return name.casefold() == "text" and all(line in own for line in lines)  # as Alpaca has it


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
    listed = one_line(shlex.quote(",".join(names)))
    for name in (name for name in names if not name.startswith((IN_PART, IN_CALL))):
        meanings = _OF_A_MESSAGE if name.startswith(IN_MESSAGE) else _OF_A_RECORD
        entry = one_line(shlex.quote(f"{name}=NAME"))
        lines.append(
            f"Say what a field is with `map_fields` {entry}, where NAME may be {meanings}."
        )
        break
    headline = (
        "Records have fields that the job does not use, and that could change what is trained or "
        "what the model sees:"
    )
    return JobError(
        "\n".join([headline, *lines, f"To train without them, set `ignore_fields` {listed}"])
    )
