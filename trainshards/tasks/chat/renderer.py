"""Conversations to texts whose trained parts are known.

Finding the answers takes several renderings for each. So that is done once for each sequence of
roles, on stand-ins, which gives an outline. A conversation is then rendered once. If its texts, put
into the outline, give exactly that rendering, the outline's spans are its own. If not, the template
has looked into the texts, and the spans are found anew.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from trainshards.core.chunk import total_of
from trainshards.core.errors import BadRecordError
from trainshards.tasks.chat import omissions
from trainshards.tasks.chat.answers import AnswerFinder, Row, require_small_enough
from trainshards.tasks.chat.habits import Habits
from trainshards.tasks.chat.messages import THOUGHT_TAGS, Message, is_trained
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.standins import MARK, REASONING, TOOLS, Turn, stand_ins
from trainshards.tasks.chat.template import ChatTemplate
from trainshards.tasks.chat.tools import Tool

NO_STOP = "records_without_stop_token"
NOTICES = omissions.NOTICES | {
    NO_STOP: "Warning: the chat template leaves some answers without a stop token, so a model does "
    "not learn to stop there. `append_stop_token=True` adds one where an answer ends its row. "
    f"Records: {total_of(NO_STOP)}."
}
_MOST_CHARACTERS_KEPT = 2**24

# A row's text, cut so that every second piece is trained. The first is not.
Pieces = list[str]


class Rendered(NamedTuple):
    """A conversation's rows, and the names of the counts that it adds to."""

    rows: list[Pieces]
    counts: frozenset[str]


class _Outline(NamedTuple):
    """For each row: its number of messages, its pieces as format strings, and what was appended."""

    rows: list[tuple[int, list[str], str]]
    counts: frozenset[str]


class Renderer:
    """Keeps the outlines that it has made."""

    def __init__(
        self, template: ChatTemplate, added_tokens: Collection[str], options: MaskOptions
    ) -> None:
        self.template, self.habits = template, Habits.of(template, added_tokens)
        self._options = options
        self._outlines: dict[Any, _Outline | str] = {}
        self._characters_kept = 0
        self._stop = re.compile("|".join(map(re.escape, self.habits.stops)) or "(?!)")
        eos = template.special_tokens.get("eos_token", "")
        self.stop_token = self.habits.stops[0] if self.habits.stops else eos

    def render(self, messages: Sequence[Message], tools: list[Tool]) -> Rendered:
        """Raises BadRecordError if the template refuses the conversation or spoils it."""
        outline = self._outline(messages, bool(tools))
        given = self.habits.form.given(messages)
        if outline.rows and (rows := self._filled(outline, given)):
            return Rendered(rows, outline.counts)
        found = self._rows(given, tools)
        rows = [self._pieces(row)[0] for row in found]
        is_lost = self._loses_a_thought(messages, found)
        return Rendered(
            rows, outline.counts | {omissions.REASONING_DROPPED} if is_lost else outline.counts
        )

    def _outline(self, messages: Sequence[Message], has_tools: bool) -> _Outline:
        key = has_tools, *(m["role"] if len(m) == 2 else Turn.of(m) for m in messages)
        if (outline := self._outlines.get(key)) is None:
            if self._characters_kept > _MOST_CHARACTERS_KEPT:
                self._outlines, self._characters_kept = {}, 0
            self._characters_kept += 100 * len(messages)
            try:
                outline = self._new_outline(list(map(Turn.of, messages)), has_tools)
            except BadRecordError as error:
                outline = str(error)
            self._outlines[key] = outline
        if isinstance(outline, str):
            raise BadRecordError(outline)
        return outline

    def _new_outline(self, turns: list[Turn], has_tools: bool) -> _Outline:
        messages = self.habits.form.given(stand_ins(turns))
        rows = self._rows(messages, TOOLS if has_tools else [])
        if self._options.train_on != "all":
            omissions.require_only_answers(rows, turns)
        counts = omissions.omissions_in(rows, turns, self._trained(messages), has_tools)
        self._characters_kept += sum(len(row.text) for row in rows)

        def slot(match: re.Match[str]) -> str:
            return f"{{{int(match[2]) + (len(turns) if match[1] == REASONING else 0)}}}"

        formats = []
        for row in rows:
            pieces, lacks_stop = self._pieces(row)
            escaped = (piece.replace("{", "{{").replace("}", "}}") for piece in pieces)
            appended = "".join(pieces)[len(row.text) :]
            formats.append((row.messages, [MARK.sub(slot, one) for one in escaped], appended))
            counts |= {NO_STOP} if lacks_stop else set()
        is_plain = not (has_tools or any(turn.calls for turn in turns))
        return _Outline(formats if is_plain else [], frozenset(counts))

    def _filled(self, outline: _Outline, messages: list[Message]) -> list[Pieces] | None:
        texts = [message["content"] for message in messages]
        texts += [message.get("reasoning_content", "") for message in messages]
        rows, rendered = [], []
        for count, formats, appended in outline.rows:
            text = self.template.render(messages[:count], []) + appended
            pieces = [one.format(*texts) for one in formats]
            if "".join(pieces) != text:
                texts = [one.strip() for one in texts]  # as many templates do
                pieces = [one.format(*texts) for one in formats]
                if "".join(pieces) != text:
                    return None
            rows.append(pieces)
            rendered.append(text)
            require_small_enough(rendered)
        return rows

    def _trained(self, messages: Sequence[Message]) -> list[int]:
        turns = [index for index, message in enumerate(messages) if is_trained(message)]
        return turns[-1:] if self._options.train_on == "last" else turns

    def _rows(self, messages: list[Message], tools: list[Tool]) -> list[Row]:
        if self._options.train_on != "all":
            finder = AnswerFinder(self.template, self.habits, messages, tools)
            return finder.rows(self._trained(messages))
        if any("weight" in message for message in messages):
            raise BadRecordError("a turn has the weight 0, and `train_on=all` would train it")
        text = self.template.render(messages, tools)
        return [Row(len(messages), text, [(0, len(text))])]

    def _pieces(self, row: Row) -> tuple[Pieces, bool]:
        """Takes each answer's stop token into its span. Also says whether one has none."""
        text, habits, bounds, lacks_stop = row.text, self.habits, [0], False
        for start, stop in row.spans:
            if habits.closing_is_eos and text[stop:] == habits.closing:
                stop = len(text)
            elif match := self._stop.match(text, stop):
                stop = match.end()
            elif not habits.end_mark.strip():
                if stop == len(text) and self._options.append_stop_token and self.stop_token:
                    text, stop = text + self.stop_token, stop + len(self.stop_token)
                else:
                    lacks_stop = True
            bounds += [max(start, bounds[-1]), stop]
        ends = [*bounds[1:], len(text)]
        return [text[start:stop] for start, stop in zip(bounds, ends, strict=True)], lacks_stop

    def _loses_a_thought(self, messages: Sequence[Message], rows: list[Row]) -> bool:
        """Whether the template cut out reasoning that a trained answer holds in its own text.

        Raises BadRecordError if it cut more than that.
        """
        opening, closing = THOUGHT_TAGS
        answers = (messages[turn]["content"] for turn in self._trained(messages))
        divided = [answer.split(closing) for answer in answers if closing in answer]
        trained = "".join(row.text[slice(*span)] for row in rows for span in row.spans)
        if any(part.strip() not in trained for parts in divided for part in parts[1:-1]):
            raise BadRecordError(f"the chat template cuts an answer at a second {closing}")
        return any(parts[0].replace(opening, "").strip() not in trained for parts in divided)
