"""Finds the text that a template writes for each answer.

An answer is what the conversation with it adds to the conversation before it, when that is rendered
with the generation prompt. While each rendering continues the last, the answers share a row. Where
the template rewrites history a new row starts, so that a model trains on what it will see in use.

Some templates write a finished exchange otherwise than the model met it. Mistral's drops the system
message once the question is answered, and R1's drops the thought that its generation prompt opens.
Such an answer's row is put together from the generation prompt and the answer.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from trainshards.core.errors import BadRecordError
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    THOUGHT_TAGS,
    Message,
    Tool,
    split_reasoning,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate, TemplateError
from trainshards.tasks.chat.rendering.traits import TemplateTraits

_MOST_MESSAGES_RENDERED = 2**19
_MOST_RETRIES = 3
_SHORTEST_ENDING, _LONGEST_ENDING = 4, 32
_MOST_CHARACTERS = 2**25
_TOO_MANY_ROWS = (
    "the template rewrites earlier turns, so each answer needs a row with all before it, and this "
    "conversation is too long for that; cut it into several, or use `train_on=last`"
)

Span = tuple[int, int]


class Row(NamedTuple):
    """The text of one row, the number of messages that it covers, and its trained spans."""

    messages: int
    text: str
    spans: list[Span]


@dataclass(frozen=True)
class AnswerFinder:
    """Finds the answers in one conversation. Raises TemplateError where the template fails.

    Attributes:
        known: The renderings of its first so many messages, where they are made already.
    """

    template: ChatTemplate
    traits: TemplateTraits
    messages: Sequence[Message]
    tools: list[Tool]
    known: Mapping[int, str]

    def rows(self, turns: Sequence[int]) -> list[Row]:
        """Gives the rows that train the answers with the indices `turns`.

        A span ends before any text that the template writes only at the end of a conversation.
        """
        count = len(self.messages)
        whole = Row(count, self.known.get(count) or self._render(self.messages), [])
        if len(turns) > 2:
            with suppress(TemplateError):
                if spans := self._spans_by_windows(whole.text):
                    return [whole._replace(spans=[spans[turn] for turn in turns])]
        return self._rows_by_prefixes(turns, whole)

    def _rows_by_prefixes(self, turns: Sequence[int], whole: Row) -> list[Row]:
        """Renders each answer with all that comes before it, which takes quadratic time."""
        if sum(turns) > _MOST_MESSAGES_RENDERED:
            raise BadRecordError(_TOO_MANY_ROWS)
        rows: list[Row] = []
        for turn in turns:
            known = whole.text if turn + 1 == whole.messages else self.known.get(turn + 1)
            text, span = self._answer(self.messages[: turn + 1], known)
            earlier = rows.pop().spans if rows and self._continues(text, rows[-1]) else []
            rows.append(Row(turn + 1, text, [*earlier, span]))
            require_small_enough([row.text for row in rows])
        if self._continues(whole.text, rows[-1]):
            rows[-1] = whole._replace(spans=rows[-1].spans)
        return rows

    def _spans_by_windows(self, whole: str) -> dict[int, Span] | None:
        """Finds the spans in linear time. Gives None if the template rewrites earlier turns.

        Each answer is rendered after only the conversation's opening and the previous answer. What
        it adds there must be what comes next in `whole`, the real rendering.
        """
        messages = self.messages
        answers = [index for index, message in enumerate(messages) if message["role"] == ASSISTANT]
        spans, done, opening, retries = dict[int, Span](), 0, answers[0], _MOST_RETRIES
        for previous, turn in itertools.pairwise([answers[0], *answers]):
            added, start = self._added(messages[:opening], previous, turn)
            if not (added and whole.startswith(added, done)) and retries:
                # Some templates write a second tool call, say, otherwise than the first.
                opening, retries = previous, retries - 1
                added, start = self._added(messages[:opening], previous, turn)
            if not (added and whole.startswith(added, done)):
                return None
            spans[turn] = (done + start, done + len(added))
            done += len(added)
        return spans

    def _added(self, opening: Sequence[Message], previous: int, turn: int) -> tuple[str, int]:
        """Gives the text from the previous answer's end to this one's, and this one's start."""
        window = [*opening, *self.messages[previous : turn + 1]]
        known = self._body(self._render(window[: len(opening) + 1])) if turn > previous else ""
        text, (start, stop) = self._answer(window)
        return text[len(known) : stop] if text.startswith(known) else "", start - len(known)

    def in_one_row(self, turns: Sequence[int]) -> Row:
        """Like `rows`, but keeps all answers in one row, as a side of a pair needs.

        An earlier answer that the template rewrites is trained as it stands in that row.
        """
        last = self.rows(turns)[-1]
        spans = []
        for turn in turns[: len(turns) - len(last.spans)]:
            start = len(commonprefix([last.text, self._render(self.messages[:turn], True)]))
            # A message's own text cannot hold the mark, since special tokens in it are hidden.
            mark = self.traits.end_mark if self.traits.end_mark.strip() else ""
            found = [last.text.find(one, start) for one in ([mark] if mark else self.traits.stops)]
            ends = [end + len(mark) for end in found if 0 <= end < last.spans[0][0]]
            if not ends:
                raise BadRecordError(
                    "the chat template rewrites the steps within a side of the pair"
                )
            spans.append((start, min(ends)))
        return last._replace(spans=[*spans, *last.spans])

    def _answer(self, messages: Sequence[Message], known: str | None = None) -> tuple[str, Span]:
        """Gives the row for messages that end with an answer, and that answer's span in it.

        `known` is their rendering, if that is made already.
        """
        text, before = known or self._render(messages), messages[:-1]
        prompt = self._render(before, prompts=True) if before else ""
        if before and text.startswith(prompt):  # the usual case
            start = len(prompt)
        else:
            text, start = self._mended_answer(messages, text, prompt)
        return text, (start, len(self._body(text)))

    def _mended_answer(
        self, messages: Sequence[Message], text: str, prompt: str
    ) -> tuple[str, int]:
        """Handles a rendering `text` that does not start with the generation prompt `prompt`.

        It gives the text that the model will see and write in use, and where its answer starts.
        """
        before = messages[:-1]
        # Two other answers show where the template's own words end, whatever this one starts with.
        others = (self._render([*before, {"role": ASSISTANT, "content": one}]) for one in "AB")
        header = commonprefix([text, *others])
        if not before:
            return text, len(header)
        thought, bare = split_reasoning(messages[-1])
        if thought and prompt.rstrip().endswith(THOUGHT_TAGS[0]) and thought not in text:
            # As with R1: the prompt opens a thought, and the finished turn has lost it.
            gap = "\n" if prompt.endswith("\n") else ""
            said = self._render([*before, bare])
            said = said[len(commonprefix([said, header])) :].lstrip("\n")
            return f"{prompt}{thought}{gap}{THOUGHT_TAGS[1]}{gap}{gap}{said}", len(prompt)
        asked = self._body(self._render(before))
        if not header.startswith(asked):
            # As with Mistral: the question is written otherwise once it has an answer.
            place = _end_of(asked, header)
            if place is None:
                return text, len(header)
            text, header = asked + text[place:], asked + header[place:]
        # The generation prompt may open a thought, which the finished turn writes otherwise.
        return text, max(len(asked), len(commonprefix([header, prompt])))

    def _render(self, messages: Sequence[Message], prompts: bool = False) -> str:
        return self.template.render(messages, self.tools, prompts)

    def _body(self, text: str) -> str:
        """Takes off what the template writes only after the last message."""
        return text.removesuffix(self.traits.closing)

    def _continues(self, text: str, row: Row) -> bool:
        return text.startswith(self._body(row.text))


def _end_of(asked: str, header: str) -> int | None:
    """Finds where the last characters of `asked` end in `header`, which differs before them."""
    for size in range(min(_LONGEST_ENDING, len(asked)), _SHORTEST_ENDING - 1, -1):
        if (found := header.rfind(asked[-size:], max(0, len(header) - 4 * _LONGEST_ENDING))) >= 0:
            return found + size
    return None


def require_small_enough(texts: Sequence[str]) -> None:
    """Raises BadRecordError if one conversation's rows would fill the memory."""
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        raise BadRecordError(_TOO_MANY_ROWS)
