"""Conversations to texts whose trained parts are known.

Finding the answers takes several renderings for each. So that is done once for each sequence of
roles, on stand-ins, which gives an outline. A conversation is then rendered once. If its texts, put
into the outline, give exactly that rendering, the outline's spans are its own. If not, the template
has looked into the texts, and the spans are found anew.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from trainshards.core.chunk import UNUSED_FIELD
from trainshards.core.errors import BadRecordError
from trainshards.tasks.chat import omissions
from trainshards.tasks.chat.answers import AnswerFinder, Row, require_small_enough
from trainshards.tasks.chat.habits import Habits
from trainshards.tasks.chat.messages import THOUGHT_TAGS, Message, is_trained, parted_thought
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.roles import ASSISTANT, TOOL
from trainshards.tasks.chat.standins import MARK, REASONING, TOOLS, Turn, stand_ins
from trainshards.tasks.chat.template import ChatTemplate
from trainshards.tasks.chat.tools import Tool

NO_STOP = "records_without_stop_token"
NOTICES = omissions.NOTICES | {
    NO_STOP: "Warning: the chat template leaves some answers without a stop token, so a model does "
    "not learn to stop there. `append_stop_token` adds one only where an answer ends its row. "
    "Records: {total}."
}
_NAME_UNUSED = f"{UNUSED_FIELD}message.name"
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
    """Keeps the outlines that it has made. With `in_one_row`, no conversation gives several."""

    def __init__(
        self,
        template: ChatTemplate,
        added_tokens: Collection[str],
        options: MaskOptions,
        in_one_row: bool = False,
    ) -> None:
        self.template, self.habits = template, Habits.of(template, added_tokens)
        self._options, self._in_one_row = options, in_one_row
        self._outlines: dict[Any, _Outline | str] = {}
        self._characters_kept = 0
        self._stop = re.compile("|".join(map(re.escape, self.habits.stops)) or "(?!)")
        eos = template.special_tokens.get("eos_token", "")
        self.stop_token = self.habits.stops[0] if self.habits.stops else eos

    def render(self, messages: Sequence[Message], tools: list[Tool]) -> Rendered:
        """Raises BadRecordError if the template refuses the conversation or spoils it."""
        if self._options.inline_reasoning or self.habits.reasons_apart:
            messages = list(map(self._with_thought_placed, messages))
        outline = self._outline(messages, bool(tools))
        given, counts = self.habits.form.given(messages), outline.counts
        if not (rows := self._filled(outline, given)):
            found = self._rows(given, tools)
            rows = [self._pieces(row, messages)[0] for row in found]
            if self._loses_a_thought(messages, found):
                counts |= {omissions.REASONING_DROPPED}
        for message in messages:
            is_named = len(message) > 2 and "name" in message and message["role"] != TOOL
            if is_named and message["name"] not in "".join(rows[-1]):  # as with most templates
                return Rendered(rows, counts | {_NAME_UNUSED})
        return Rendered(rows, counts)

    def _with_thought_placed(self, message: Message) -> Message:
        """Moves an answer's reasoning into its text, or out of it, to where it is written."""
        thought, bare = parted_thought(message) if message["role"] == ASSISTANT else ("", message)
        if not thought:
            return message
        if self.habits.reasons_apart:
            return bare | {"reasoning_content": thought}
        opening, closing = THOUGHT_TAGS
        return bare | {"content": f"{opening}\n{thought}\n{closing}\n\n{bare['content']}"}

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
            pieces, lacks_stop = self._pieces(row, messages)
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
            turns = self._trained(messages)
            return [finder.in_one_row(turns)] if self._in_one_row else finder.rows(turns)
        if any("weight" in message for message in messages):
            raise BadRecordError("a turn has the weight 0, and `train_on=all` would train it")
        text = self.template.render(messages, tools)
        return [Row(len(messages), text, [(0, len(text))])]

    def _pieces(self, row: Row, messages: Sequence[Message]) -> tuple[Pieces, bool]:
        """Takes each answer's stop token into its span. Also says whether one has none."""
        text, habits, bounds, lacks_stop = row.text, self.habits, [0], False
        last = messages[row.messages - 1]
        appended = self.stop_token if self._options.append_stop_token else ""
        if appended and "tool_calls" in last:  # the model hands over to the tool
            appended = habits.stops[-1] if habits.stops else appended
        for start, stop in row.spans:
            if habits.closing_is_eos and text[stop:] == habits.closing:
                stop = len(text)
            elif match := self._stop.match(text, stop):
                stop = match.end()
            elif not habits.end_mark.strip():
                if stop == len(text) and last["role"] != ASSISTANT:
                    pass  # `train_on=all` has a span over an open question
                elif stop == len(text) and appended:
                    text, stop = text + appended, stop + len(appended)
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
