"""What deduplication compares of a conversation.

Its turns are not enough. Many questions on one passage, many inputs under one instruction and many
pairs with one good answer are all nearly the same text, and yet each teaches something else. So two
conversations must also end in like answers.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from trainshards.cleaning.texts import text_of
from trainshards.tasks.chat.conversation import ASSISTANT, SYSTEM, USER, Conversation, Message

# An answer of fewer bytes, such as a label or a number, fits many questions. A system message of
# more may be what it answers.
_SHORT = 100
_NO_MEANING = re.compile(r"""\s+|[.,?;:'"“”‘’。，？！](?!\d)""")


class Compared(NamedTuple):
    """The texts that stand for one record.

    Attributes:
        exact: What is equal in exact duplicates.
        near: What is alike in near duplicates.
        good, bad: The last answer to learn from and the last to avoid, each of which may be empty.
    """

    exact: str
    near: str
    good: str
    bad: str


def compared(rows: Sequence[Conversation]) -> Compared:
    """Takes the conversations of one record. Only a pair that is read for KTO has two."""
    exact, near, good, bad = [], [], list[str](), list[str]()
    for row in rows:
        messages = [*row.messages]
        if row.reference or messages[-1]["role"] == USER:  # a prompt for RL
            messages.append({"role": ASSISTANT, "content": row.reference})
        texts, others = list(map(text_of, messages)), list(map(text_of, row.rejected or ()))
        systems = (text for one, text in zip(messages, texts, strict=True) if one["role"] == SYSTEM)
        context = [text for text in systems if not _is_short(text)]
        turns = [(one, text) for one, text in zip(messages, texts, strict=True) if _is_turn(one)]
        question, answer = ["", "", *(text for _, text in turns)][-2:]
        (bad if row.label is False else good).append(_ending(answer, [*context, question]))
        bad += (_ending(text, []) for text in others[-1:])
        near += [*(text for _, text in turns), *others]
        roles = [(one["role"], "weight" in one, text) for one, text in turns]
        exact.append([roles, others, row.label is False, context if _is_short(answer) else []])
    return Compared(json.dumps(exact), *map("\n\n".join, (near, good, bad)))


def _is_turn(message: Message) -> bool:
    return bool(message["role"] != SYSTEM)


def _is_short(text: str) -> bool:
    return len(text) < _SHORT and len(text.encode()) < _SHORT


def _ending(answer: str, asked: list[str]) -> str:
    """Gives a long answer as it is. A short one becomes one word, with what it was asked.

    So those must be the same, down to signs and operators, but for case and punctuation.
    """
    if not _is_short(answer):
        return answer
    plain = (_NO_MEANING.sub("", text.casefold()) for text in (*asked, answer))
    return hashlib.sha256("\n".join(plain).encode()).hexdigest()
