"""Decides whether a field that the job did not use may be left out.

A field is taken to matter unless something shows that it does not: it is a measurement, an id or a
time, it is a few words under a name such as `source` or `topic`, or it repeats the conversation. So
a field that nobody has seen before stops the job, instead of being dropped in silence.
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
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import ASSISTANT, Conversation
from trainshards.tasks.chat.reading.messages import ROLES
from trainshards.tasks.chat.reading.record import IN_CALL, IN_MESSAGE, IN_PART, is_empty


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Words in a field's name. Its last word decides: `source_id` is an id, and `source_text` is not.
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
_TRAINING_WORDS = _words(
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


def classify_unused(
    fields: Iterable[tuple[str, Any]], conversation: Conversation, ignorable: Collection[str]
) -> list[Unused]:
    """Decides for each unused name and value whether it matters. Those in `ignorable` never do."""
    found = []
    for name, value in fields:
        may_go = _is_ignorable(name, ignorable) or _is_harmless(name, value)
        may_go = may_go or _repeats(name, value, conversation)
        found.append(Unused(name, None if may_go else one_line(repr(value)[:50])))
    return found


def _is_ignorable(name: str, ignorable: Collection[str]) -> bool:
    """Whether a field, or an object that it lies in, is among the ignorable ones."""
    if not ignorable:
        return False
    name = name.casefold()
    bare = name.removeprefix(IN_MESSAGE).removeprefix(IN_PART).removeprefix(IN_CALL)
    return bare in ignorable or any(f"{name}.".startswith(f"{one}.") for one in ignorable)


class _NameTraits(NamedTuple):
    """What the words of a field's name say about it."""

    is_id: bool
    is_source: bool
    is_grade: bool
    is_measure: bool
    affects_training: bool
    is_answer: bool


@functools.lru_cache(4096)
def _name_traits(name: str) -> _NameTraits:
    """Cuts a name such as `meta.promptIds` into words, and looks them up in the lists above."""
    own = name.rpartition(".")[2]
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*\d*|[^\x00-\x7f]+", own) or [""]
    forms = [
        {word, word.rstrip("0123456789"), word.removesuffix("s"), word.replace("ies", "y")}
        for word in map(str.lower, words)
    ]
    anywhere, last = set.union(*forms), forms[-1]
    # `image_id` and `train_split` only describe a record, but `image_url` is a part of it.
    is_metadata = bool(last & (_IDS | _SOURCES | {"score"}) - {"url", "path", "file", "link"})
    affects_training = bool(anywhere & _TRAINING_WORDS) and not (
        is_metadata and "token" not in anywhere
    )
    affects_training |= name in synonyms.OF_A_RECORD or own == "input_ids"
    return _NameTraits(
        is_id=bool(_HARMLESS_NAME.fullmatch(name) or (last & _IDS and not affects_training)),
        is_source=bool(last & _SOURCES or anywhere & {"timestamp"}),
        is_grade=bool(last & _GRADES),
        is_measure=bool(anywhere & (_SOURCES | _GRADES)) or name == "column_1",  # pandas' index
        affects_training=affects_training,
        is_answer=bool(anywhere & _ANSWERS),
    )


def _is_harmless(name: str, value: Any) -> bool:
    """Whether a field's name and value show that it only describes its record."""
    traits = _name_traits(name)
    if traits.is_id:
        return "key" not in name or not _PROSE.search(str(value)[:_LONGEST_LABEL])
    if traits.affects_training or isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return _is_measurement(traits, value)
    is_named = traits.is_source or traits.is_grade
    if isinstance(value, list):
        return is_named and all(is_empty(one) or _is_harmless(name, one) for one in value)
    if isinstance(value, dict):
        return is_named and not _affects_training(value)
    text = str(value).strip()
    return len(text) <= _LONGEST_LABEL and _is_harmless_text(name, text)


def _is_measurement(name: _NameTraits, number: float) -> bool:
    """Whether a number is harmless. 0, 1 and -1 may be verdicts, unless the name says not."""
    return name.is_measure or number not in (0, 1, -1)


@functools.lru_cache(4096)  # sources and categories repeat
def _is_harmless_text(name: str, text: str) -> bool:
    traits = _name_traits(name)
    if _NUMBER.fullmatch(text):
        return _is_measurement(traits, float(text))
    if name.endswith((".role", ".from")):  # beside a content that a path has reached
        return text.lower() in ROLES
    if name in ("message.type", "message.status"):  # these may also mark a thought or a failure
        return text in ("message", "text", "completed")
    if _PROSE.search(text) or (not traits.is_source and _VERDICT.search(text)):
        return False
    return traits.is_source or traits.is_grade or bool(_STAMP.fullmatch(text))


def _affects_training(value: Any) -> bool:
    """Whether an object such as `metadata` holds a flag like `weight`, or a part of the prompt."""
    if isinstance(value, list):
        return any(map(_affects_training, value))
    if not isinstance(value, dict):
        return False
    for key, item in value.items():
        traits = _name_traits(f".{key}")  # with the dot, `question` is no field of a record
        matters = traits.affects_training and not (
            traits.is_id or traits.is_answer or is_empty(item)
        )
        if matters or _affects_training(item):
            return True
    return False


def _repeats(name: str, value: Any, conversation: Conversation) -> bool:
    """Whether a field's text is in the conversation already, so that nothing is lost without it.

    It counts if it is in a prompt, if it is in an answer and is named like one, or if it is the
    field `text` and holds the whole conversation.
    """
    own = value.strip() if isinstance(value, str) else ""
    if _VERDICT.fullmatch(own) or own in "01":  # which is also true of the empty text
        return False
    messages = (*conversation.messages, *(conversation.rejected or ()))
    texts = [one["content"] for one in messages if one["role"] != ASSISTANT]
    if _name_traits(name).is_answer or name.startswith(IN_MESSAGE):
        texts += (m.get(part, "") for m in messages for part in ("content", "reasoning_content"))
    # A word such as "error" may lie in a text by chance, so it has to be a whole line.
    is_long = len(own) >= _SHORTEST_QUOTE
    if any(own in (text if is_long else map(str.strip, text.split("\n"))) for text in texts):
        return True
    lines = (line.strip() for one in messages for line in one["content"].split("\n"))
    return name.casefold() == "text" and all(line in own for line in lines)  # as Alpaca has it


def count_unused(chunk: Chunk, by_row: Sequence[Sequence[Unused]]) -> Chunk:
    """Counts the unused fields of each row's record. Raises JobError if one of them matters."""
    counts: Counter[str] = Counter()
    harmful: dict[str, tuple[str, int]] = {}
    for row, fields in enumerate(by_row):
        for name, sample in fields:
            counts[name] += 1
            if sample is not None:
                harmful.setdefault(name, (sample, row))
    if harmful:
        raise _unused_error(chunk, harmful)
    shown: Counter[str] = Counter()
    for number, (name, count) in enumerate(counts.items()):
        name = one_line(name[:_LONGEST_NAME]) if number < _MOST_NAMES else "further fields"
        shown[UNUSED_FIELD + name] += count
    return chunk.counting(**shown)


def _unused_error(chunk: Chunk, harmful: dict[str, tuple[str, int]]) -> JobError:
    """Makes the error for fields that matter. `harmful` has a sample and a row for each name."""
    names = list(harmful)[:20]
    lines = [
        f"  {one_line(name)}: {sample} (in {one_line(chunk.places.reject(row, '').source)})"
        for name, (sample, row) in zip(names, harmful.values(), strict=False)
    ]
    listed = one_line(shlex.quote(",".join(names)))
    if mappable := [name for name in names if not name.startswith((IN_PART, IN_CALL))]:
        meanings = _OF_A_MESSAGE if mappable[0].startswith(IN_MESSAGE) else _OF_A_RECORD
        entry = one_line(shlex.quote(f"{mappable[0]}=NAME"))
        lines.append(
            f"Say what a field is with `map_fields` {entry}, where NAME may be {meanings}."
        )
    headline = (
        "Records have fields that the job does not use, and that could change what is trained or "
        "what the model sees:"
    )
    return JobError(
        "\n".join([headline, *lines, f"To train without them, set `ignore_fields` {listed}"])
    )
