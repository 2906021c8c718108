"""Renders conversations into texts whose trained parts are known, and notes what is dropped.

Finding the answers takes several renderings for each of them. So that is done once for each
sequence of roles, on placeholders, and the result is cached as format strings. A conversation is
then rendered once. If its texts, put into the format strings, give exactly that rendering, the
cached spans are its own. If not, the template has looked into the texts, and the spans are found
anew. A placeholder that is missing from the output also shows what the template drops.

Conversations with the same roles get their one rendering together, as `many.py` describes.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trainshards.core.chunk import UNUSED_FIELD
from trainshards.core.errors import BadRecordError, JobError
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    THOUGHT_TAGS,
    TOOL,
    Message,
    Tool,
    is_trained,
    split_reasoning,
)
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.rendering.answers import AnswerFinder, Row, require_small_enough
from trainshards.tasks.chat.rendering.template import ChatTemplate
from trainshards.tasks.chat.rendering.traits import (
    ARGUMENT,
    CALL_NAME,
    CONTENT,
    PLACEHOLDER,
    PLACEHOLDER_TOOLS,
    REASONING,
    TOOL_NAME,
    TemplateTraits,
    Turn,
    placeholder,
    placeholder_messages,
)

NO_STOP = "records_without_stop_token"
_NAME_UNUSED = f"{UNUSED_FIELD}message.name"
_MOST_CHARACTERS_KEPT = 2**24
_MOST_MESSAGES_TOGETHER = 64

# A row's text, cut so that every second piece is trained. The first is not.
Pieces = list[str]

SYSTEM_DROPPED, TOOLS_DROPPED = "records_system_dropped", "records_tools_dropped"
REASONING_DROPPED, TEXT_DROPPED = "records_reasoning_dropped", "records_text_dropped"
ENDING_DROPPED = "records_ending_dropped"
# For each count: its word in `allow_dropping`, and what is dropped. If the rest of a record would
# make no sense without the dropped part, as with a tool's result, the record is rejected instead.
_DROPPED = {
    SYSTEM_DROPPED: ("system", "a system message"),
    TOOLS_DROPPED: ("tools", "the list of tools"),
    REASONING_DROPPED: ("reasoning", "the reasoning of an answer that is trained"),
    TEXT_DROPPED: ("text", "the text beside a tool call, or an earlier message"),
}
# What the summary says about each count.
RENDER_NOTICES = {
    name: f"The rows lack {what}, as `allow_dropping` lets them. Records: {{total}}."
    for name, (_, what) in _DROPPED.items()
} | {
    ENDING_DROPPED: "Messages after the last trained answer were left out, since the template "
    "would rewrite that answer. Records that had some: {total}.",
    NO_STOP: "Warning: the chat template leaves some answers without a stop token, so a model does "
    "not learn to stop there. `append_stop_token` adds one only where an answer ends its row. "
    "Records: {total}.",
}


class Rendered(NamedTuple):
    """A conversation's rows, and the names of the counts that it adds to."""

    rows: list[Pieces]
    counts: frozenset[str]


class _CachedRendering(NamedTuple):
    """The rendering of placeholders for one sequence of roles.

    Each row has its number of messages, its pieces as format strings, and any stop token that was
    appended. There are no rows if the conversation has tools.
    """

    rows: list[tuple[int, list[str], str]]
    counts: frozenset[str]


class Renderer:
    """Renders conversations with one template. With `in_one_row`, each gives a single row."""

    def __init__(
        self,
        template: ChatTemplate,
        added_tokens: Collection[str],
        options: MaskOptions,
        in_one_row: bool = False,
    ) -> None:
        self.template, self.traits = template, TemplateTraits.of(template, added_tokens)
        self._options, self._in_one_row = options, in_one_row
        self._cache: dict[Any, _CachedRendering | str] = {}
        self._characters_kept = 0
        self._stop = re.compile("|".join(map(re.escape, self.traits.stops)) or "(?!)")
        eos = template.special_tokens.get("eos_token", "")
        self.stop_token = self.traits.stops[0] if self.traits.stops else eos

    def render(self, messages: Sequence[Message], tools: list[Tool]) -> Rendered:
        """Gives a conversation's rows. Raises BadRecordError if the template spoils it."""
        return unless_bad(next(self.render_all([(messages, tools)])))

    def render_all(
        self, conversations: Sequence[tuple[Sequence[Message], list[Tool]]]
    ) -> Iterator[Rendered | BadRecordError]:
        """Yields what `render` gives or raises for each conversation's messages and tools."""
        if self._options.inline_reasoning or self.traits.wants_reasoning_field:
            conversations = [(list(map(self._with_thought_placed, m)), t) for m, t in conversations]
        known = self._rendered_together(conversations)
        for index, (messages, tools) in enumerate(conversations):
            try:
                yield self._render(messages, tools, *known.pop(index, (None, {})))
            except BadRecordError as error:
                yield error

    def _rendered_together(
        self, conversations: Sequence[tuple[Sequence[Message], list[Tool]]]
    ) -> dict[int, tuple[_CachedRendering, dict[int, str]]]:
        """For some conversations, gives the cached rendering, and real ones by number of messages.

        It leaves out long conversations, whose rows would fill the memory if all were kept at once.
        """
        alike = defaultdict(list)
        for index, (messages, tools) in enumerate(conversations):
            if not tools and len(messages) <= _MOST_MESSAGES_TOGETHER:
                # The template can see the order of a message's fields too.
                key = (_shape_of(messages), *map(tuple, messages))
                alike[key].append(index)
        known: dict[int, tuple[_CachedRendering, dict[int, str]]] = {}
        size = 0
        for group in alike.values():
            if len(group) == 1:
                continue
            with suppress(BadRecordError):
                cached = self._cached(conversations[group[0]][0], False)
                given = [self.traits.form.given(conversations[index][0]) for index in group]
                known |= {index: (cached, {}) for index in group}
                for count, _, _ in cached.rows:
                    if size > _MOST_CHARACTERS_KEPT:
                        return known
                    texts = self.template.render_together([one[:count] for one in given])
                    size += sum(map(len, texts.values()))
                    for number, text in texts.items():
                        known[group[number]][1][count] = text
        return known

    def _render(
        self,
        messages: Sequence[Message],
        tools: list[Tool],
        cached: _CachedRendering | None,
        known: Mapping[int, str],
    ) -> Rendered:
        cached = cached or self._cached(messages, bool(tools))
        given, counts = self.traits.form.given(messages), cached.counts
        rows = self._filled(cached, given, known)
        if not rows:
            found = self._rows(given, tools, known)
            rows = [self._pieces(row, messages)[0] for row in found]
            if self._loses_a_thought(messages, found):
                counts |= {REASONING_DROPPED}
        for message in messages:
            is_named = len(message) > 2 and "name" in message and message["role"] != TOOL
            if is_named and message["name"] not in "".join(rows[-1]):  # as with most templates
                return Rendered(rows, counts | {_NAME_UNUSED})
        return Rendered(rows, counts)

    def _with_thought_placed(self, message: Message) -> Message:
        """Moves an answer's reasoning into its text or into its field, as the template needs it."""
        thought, bare = split_reasoning(message) if message["role"] == ASSISTANT else ("", message)
        if not thought:
            return message
        if self.traits.wants_reasoning_field:
            return bare | {"reasoning_content": thought}
        opening, closing = THOUGHT_TAGS
        return bare | {"content": f"{opening}\n{thought}\n{closing}\n\n{bare['content']}"}

    def _cached(self, messages: Sequence[Message], has_tools: bool) -> _CachedRendering:
        """Gives the rendering of placeholders for messages of this shape, which is made once."""
        key = has_tools, _shape_of(messages)
        cached = self._cache.get(key)
        if cached is None:
            if self._characters_kept > _MOST_CHARACTERS_KEPT:
                self._cache, self._characters_kept = {}, 0
            self._characters_kept += 100 * len(messages)  # about what the key takes
            try:
                cached = self._render_placeholders(list(map(Turn.of, messages)), has_tools)
            except BadRecordError as error:
                cached = str(error)  # the reason applies to every conversation of this shape
            self._cache[key] = cached
        if isinstance(cached, str):
            raise BadRecordError(cached)
        return cached

    def _render_placeholders(self, turns: list[Turn], has_tools: bool) -> _CachedRendering:
        messages = self.traits.form.given(placeholder_messages(turns))
        rows = self._rows(messages, PLACEHOLDER_TOOLS if has_tools else [], {})
        if self._options.train_on != "all":
            _require_only_answers(rows, turns)
        counts = _dropped_in(rows, turns, self._trained(messages), has_tools)
        self._characters_kept += sum(len(row.text) for row in rows)

        # The format strings take the messages' contents, and then their reasonings.
        def slot(match: re.Match[str]) -> str:
            return f"{{{int(match[2]) + (len(turns) if match[1] == REASONING else 0)}}}"

        formats = []
        for row in rows:
            pieces, lacks_stop = self._pieces(row, messages)
            escaped = (piece.replace("{", "{{").replace("}", "}}") for piece in pieces)
            appended = "".join(pieces)[len(row.text) :]
            formats.append(
                (row.messages, [PLACEHOLDER.sub(slot, one) for one in escaped], appended)
            )
            if lacks_stop:
                counts.add(NO_STOP)
        # Tools and calls are written as JSON, for which no slot can stand.
        is_plain = not (has_tools or any(turn.calls for turn in turns))
        return _CachedRendering(formats if is_plain else [], frozenset(counts))

    def _filled(
        self, cached: _CachedRendering, messages: list[Message], known: Mapping[int, str]
    ) -> list[Pieces] | None:
        """Puts the real texts into the cached rows. Gives None if the template writes otherwise.

        `known` has the real renderings of the first so many messages, where they are made already.
        """
        texts = [message["content"] for message in messages]
        texts += [message.get("reasoning_content", "") for message in messages]
        rows, rendered = [], []
        for count, formats, appended in cached.rows:
            text = (known.get(count) or self.template.render(messages[:count], [])) + appended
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
        """Gives the indices of the answers to train."""
        turns = [index for index, message in enumerate(messages) if is_trained(message)]
        return turns[-1:] if self._options.train_on == "last" else turns

    def _rows(
        self, messages: list[Message], tools: list[Tool], known: Mapping[int, str]
    ) -> list[Row]:
        if self._options.train_on != "all":
            finder = AnswerFinder(self.template, self.traits, messages, tools, known)
            turns = self._trained(messages)
            return [finder.in_one_row(turns)] if self._in_one_row else finder.rows(turns)
        if any("weight" in message for message in messages):
            raise BadRecordError("a turn has the weight 0, and `train_on=all` would train it")
        text = self.template.render(messages, tools)
        return [Row(len(messages), text, [(0, len(text))])]

    def _pieces(self, row: Row, messages: Sequence[Message]) -> tuple[Pieces, bool]:
        """Cuts a row into pieces, with each answer's stop token among the trained text.

        It also says whether an answer is left without a stop token.
        """
        text, traits, bounds, lacks_stop = row.text, self.traits, [0], False
        last = messages[row.messages - 1]
        appended = self.stop_token if self._options.append_stop_token else ""
        if appended and traits.stops and "tool_calls" in last:  # the model hands over to the tool
            appended = traits.stops[-1]
        for start, stop in row.spans:
            if traits.closing_is_eos and text[stop:] == traits.closing:
                stop = len(text)
            elif match := self._stop.match(text, stop):
                stop = match.end()
            elif not traits.end_mark.strip():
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


def unless_bad(found: Rendered | BadRecordError) -> Rendered:
    """Gives a result of `render_all`, or raises it if it is an error."""
    if isinstance(found, BadRecordError):
        raise found
    return found


def _shape_of(messages: Sequence[Message]) -> tuple[str | Turn, ...]:
    # A message of only a role and a content is the usual one, and its role is a quicker key.
    return tuple([m["role"] if len(m) == 2 else Turn.of(m) for m in messages])


def require_drops_allowed(
    first_files: Mapping[str, str], allowed: Collection[str], dropper: str
) -> None:
    """Raises JobError if something was dropped that `allow_dropping` does not name.

    `first_files` maps the name of each count to the first file that adds to it. `dropper` is the
    subject of the error's sentences.
    """
    lost = {n: _DROPPED[n] for n in _DROPPED if n in first_files and _DROPPED[n][0] not in allowed}
    if not lost:
        return
    lines = [f"{dropper} drops {what} (in {first_files[n]})." for n, (_, what) in lost.items()]
    if REASONING_DROPPED in lost:
        lines.append(
            "To keep the reasoning, set `inline_reasoning`, or turn the template's thinking on "
            "with `template_arguments`."
        )
    words = ",".join([*allowed, *(word for word, _ in lost.values())])
    lines.append(
        f"Choose another `chat_template`, or accept the loss with `allow_dropping` {words}"
    )
    raise JobError("\n".join(lines))


def _dropped_in(
    rows: Sequence[Row], turns: Sequence[Turn], trained: Sequence[int], has_tools: bool
) -> set[str]:
    """Looks for each placeholder in the rows, and gives the names of the counts for those missing.

    It raises BadRecordError if an answer, a tool call or a tool's result is missing.
    """
    written = [_placeholders_in(row.text) for row in rows]
    anywhere, everywhere = set.union(*written), set.intersection(*written)
    in_spans = _placeholders_in(_in_spans(rows))
    dropped = {ENDING_DROPPED} if rows[-1].messages < len(turns) else set()
    if has_tools and placeholder(TOOL_NAME, 0) not in everywhere:
        dropped.add(TOOLS_DROPPED)
    is_trained = set(trained)
    for index, turn in enumerate(turns[: rows[-1].messages]):
        if index in is_trained:
            dropped.update(_lost_from_answer(turn, index, in_spans))
        elif turn.calls:
            _require_calls(turn, index, anywhere)
        elif turn.has_content and placeholder(CONTENT, index) not in anywhere:
            if turn.role == TOOL:
                raise BadRecordError("the chat template drops the results of tools")
            dropped.add(SYSTEM_DROPPED if turn.role == SYSTEM else TEXT_DROPPED)
    return dropped


def _require_only_answers(rows: Sequence[Row], turns: Sequence[Turn]) -> None:
    """Raises BadRecordError if a trained span holds text that is not the assistant's."""
    for kind, index, _ in PLACEHOLDER.findall(_in_spans(rows)):
        if kind == TOOL_NAME or turns[int(index)].role != ASSISTANT:
            raise BadRecordError("the chat template mixes other messages into an answer")


def _lost_from_answer(turn: Turn, index: int, found: set[str]) -> Iterator[str]:
    _require_calls(turn, index, found)
    if turn.has_reasoning and placeholder(REASONING, index) not in found:
        yield REASONING_DROPPED
    if turn.has_content and placeholder(CONTENT, index) not in found:
        if not turn.calls:
            raise BadRecordError("the chat template drops an answer")
        yield TEXT_DROPPED


def _require_calls(turn: Turn, index: int, found: set[str]) -> None:
    for number in range(turn.calls):
        if (
            not {placeholder(CALL_NAME, index, number), placeholder(ARGUMENT, index, number)}
            <= found
        ):
            which = "all but the first tool call of a turn" if number else "tool calls"
            raise BadRecordError(f"the chat template drops {which}")


def _in_spans(rows: Sequence[Row]) -> str:
    return " ".join(row.text[slice(*span)] for row in rows for span in row.spans)


def _placeholders_in(text: str) -> set[str]:
    return {match[0] for match in PLACEHOLDER.finditer(text)}
