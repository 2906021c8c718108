"""Renders and tokenizes conversations, and flags their trained tokens, whatever their length."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.core.errors import BadRecordError
from trainshards.core.notices import Notice
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    THOUGHT_TAGS,
    Conversation,
    Message,
)
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.rendering.renderer import (
    SYSTEM_DROPPED,
    TEXT_DROPPED,
    TOOLS_DROPPED,
    Pieces,
    Rendered,
    Renderer,
    unless_bad,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate, added_tokens
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.spans import SpanEncoder
from trainshards.tokenizer.special_tokens import definition_for_text, tokens_in_text

_encoders: dict[Any, "ChatEncoder"] = {}


class Sequences(NamedTuple):
    """Rows of ids. `is_trained` has a flag for each id, and `owners` each row's conversation."""

    ids: Ragged
    is_trained: Ragged
    owners: Array

    def taken(self, rows: Array, most: int | None = None) -> "Sequences":
        """Gives the rows with these indices, each cut to its first `most` tokens."""
        ids, is_trained = self.ids.take(rows, most), self.is_trained.take(rows, most)
        return Sequences(ids, is_trained, self.owners[rows])

    def joined(self, other: "Sequences") -> "Sequences":
        """Gives the rows of both, in the order of their conversations."""
        ids = Ragged.stacked([self.ids, other.ids])
        is_trained = Ragged.stacked([self.is_trained, other.is_trained])
        owners = np.concatenate([self.owners, other.owners])
        return Sequences(ids, is_trained, owners).taken(np.argsort(owners, kind="stable"))

    def without(self, owners: Collection[int]) -> "Sequences":
        """Leaves out all rows of these conversations."""
        return self.taken(np.flatnonzero(~np.isin(self.owners, list(owners)))) if owners else self


class ChatEncoder:
    """Renders conversations and tokenizes their rows.

    Attributes:
        spans: Tokenizes texts, and tells which tokens reach into their trained pieces.
        turn_ids: The ids of the tokens that open and close turns.
        notices: The tokenizer's notices so far, as an ordered set.
    """

    def __init__(
        self, tokenizer: SavedTokenizer, template: ChatTemplate, options: MaskOptions, backend: str
    ) -> None:
        added = added_tokens(tokenizer)
        self._renderer, self._backend = Renderer(template, added, options), backend
        # In a side of a pair and in a labelled answer, the weights alone say what is trained.
        for_sides = replace(options, train_on="assistant")
        self._side_renderer = Renderer(template, added, for_sides, in_one_row=True)
        turn_tokens, definition = self._renderer.traits.turn_tokens, definition_for_text(tokenizer)
        self.spans = SpanEncoder(definition, turn_tokens, tokens_in_text(tokenizer))
        self.turn_ids = [added[token] for token in turn_tokens]
        self.notices: dict[Notice, None] = {}

    def hidden(self, conversation: Conversation) -> Conversation:
        """Replaces the special tokens in a conversation's texts with aliases.

        The template then cannot take them for its own, and `encode` tokenizes them as plain text.
        """
        messages, tools, rejected = conversation[:3]
        return conversation._replace(
            messages=list(map(self._hidden_message, messages)),
            tools=self._hidden(tools),
            rejected=rejected and list(map(self._hidden_message, rejected)),
        )

    def _hidden_message(self, message: Message) -> Message:
        hidden = self._hidden(message)
        if message["role"] == ASSISTANT:  # the template finds the reasoning by these
            hidden["content"] = self.spans.hide(message["content"], but=THOUGHT_TAGS)
        for call in hidden.get("tool_calls", ()):
            function = call["function"]  # JSON's escapes may spell a token
            parsed = json.loads(function["arguments"])
            if (safe := self._hidden(parsed)) != parsed:
                function["arguments"] = json.dumps(safe, ensure_ascii=False)
        return hidden

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden, value))
        return self.spans.hide(value) if isinstance(value, str) else value

    def render(self, conversation: Conversation) -> Rendered:
        """Renders a conversation of any kind but RL. A pair gives two rows, the chosen first."""
        return unless_bad(next(self.render_all([conversation])))

    def render_all(
        self, conversations: Sequence[Conversation]
    ) -> Iterator[Rendered | BadRecordError]:
        """Yields what `render` gives or raises for each conversation."""
        are_whole = [one.rejected is None and one.label is None for one in conversations]
        kinds = list(zip(conversations, are_whole, strict=True))
        wholes = self._renderer.render_all([one[:2] for one, is_whole in kinds if is_whole])
        sides = self._side_renderer.render_all(
            [(side, one.tools) for one, is_whole in kinds if not is_whole for side in _sides(one)]
        )
        for one, is_whole in kinds:
            if one.rejected is None:
                yield next(wholes if is_whole else sides)
            else:
                yield _as_pair(next(sides), next(sides))

    def render_prompts(
        self, prompts: Sequence[tuple[Conversation, Conversation]]
    ) -> Iterator[Rendered | BadRecordError]:
        """Like `render_all`, for prompts for RL. Each comes as read, and as `hidden` makes it."""
        for prompt, hidden in prompts:
            try:
                yield self._render_prompt(prompt, hidden)
            except BadRecordError as error:
                yield error

    def _render_prompt(self, conversation: Conversation, hidden: Conversation) -> Rendered:
        """Renders a prompt for RL as the model will see it, so that it can be measured.

        The trainer will apply the template itself, so this raises BadRecordError for whatever it
        would spoil. `hidden` is the conversation after `hidden()`.
        """
        messages = conversation.messages
        if any(message.keys() - {"role", "content", "weight"} for message in messages):
            raise BadRecordError("a prompt for RL can hold only roles and texts, and no tool calls")
        if hidden.messages != messages:
            raise BadRecordError(
                "the prompt spells a special token, and the trainer would take it for that token; "
                "name it in `special_tokens` if that is meant"
            )
        text = self._renderer.template.render(messages, [], prompts=True)
        # These trainers take their tools from their own configuration.
        dropped = {TOOLS_DROPPED} if conversation.tools else set()
        for message in messages:
            # A template may take the reasoning out of an earlier answer.
            if message["content"].rpartition(THOUGHT_TAGS[1])[2].strip() not in text:
                is_system = message["role"] == SYSTEM
                dropped.add(SYSTEM_DROPPED if is_system else TEXT_DROPPED)
        return Rendered([[text]], frozenset(dropped))

    def encode(self, rendered: Sequence[list[Pieces]], owners: Sequence[int]) -> Sequences:
        """Tokenizes the rows of several conversations, whose numbers are `owners`."""
        rows = [row for own in rendered for row in own]
        ids, is_trained, notices = self.spans.encode(rows, self._backend)
        self.notices |= dict.fromkeys(notices)
        repeated = np.repeat(np.array(owners, np.int64), list(map(len, rendered)))
        return Sequences(ids, is_trained, repeated)


def _sides(conversation: Conversation) -> Iterator[list[Message]]:
    """Yields a labelled conversation, or both sides of a pair, with earlier answers untrained."""
    messages, _, rejected = conversation[:3]
    fork = len(messages) - 1 if rejected is None else conversation.fork
    for side in [messages] if rejected is None else [messages, rejected]:
        shared = (m | {"weight": 0} if m["role"] == ASSISTANT else m for m in side[:fork])
        yield [*shared, *side[fork:]]


def _as_pair(*found: Rendered | BadRecordError) -> Rendered | BadRecordError:
    """Joins the rows of a pair's two sides, which must start with the same prompt."""
    try:
        chosen, rejected = map(unless_bad, found)
    except BadRecordError as error:
        return error
    shorter, longer = sorted((chosen.rows[0][0], rejected.rows[0][0]), key=len)
    if not longer.startswith(shorter):
        return BadRecordError("the chat template writes the prompt differently for the two sides")
    return Rendered([chosen.rows[0], rejected.rows[0]], chosen.counts | rejected.counts)


def chat_encoder(
    tokenizer: SavedTokenizer, template: ChatTemplate, options: MaskOptions, backend: str
) -> ChatEncoder:
    """Gives the encoder for these settings. Each process makes it once, and so keeps its caches."""
    key = tokenizer.fingerprint, template, options, backend
    if key not in _encoders:
        _encoders[key] = ChatEncoder(tokenizer, template, options, backend)
    return _encoders[key]
