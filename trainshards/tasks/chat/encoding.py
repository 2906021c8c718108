"""Conversations to ids and labels, whatever their length."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.errors import BadRecordError
from trainshards.core.notices import Notice
from trainshards.tasks.chat.messages import THOUGHT_TAGS, Conversation, Message
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.renderer import Pieces, Rendered, Renderer
from trainshards.tasks.chat.roles import ASSISTANT
from trainshards.tasks.chat.template import ChatTemplate
from trainshards.tasks.chat.tools import Tool
from trainshards.tasks.chat.vocabulary import added_tokens
from trainshards.tokenizer.added import definition_for_text, tokens_in_text
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.spans import SpanEncoder

_encoders: dict[Any, "ChatEncoder"] = {}


class Sequences(NamedTuple):
    """Rows of ids. `is_trained` has a flag for each id, and `owners` each row's conversation."""

    ids: Ragged
    is_trained: Array
    owners: Array

    def taken(self, rows: Array, lengths: Array | None = None) -> "Sequences":
        """These rows, cut to `lengths`."""
        lengths = self.ids.lengths[rows] if lengths is None else lengths
        flags = Ragged(self.is_trained, self.ids.offsets).ranges(rows, 0, lengths)
        return Sequences(self.ids.ranges(rows, 0, lengths), flags.values, self.owners[rows])

    def joined(self, other: "Sequences") -> "Sequences":
        """The rows of both, in the order of their conversations."""
        values = np.concatenate([self.ids.values, other.ids.values])
        both = Sequences(
            Ragged.from_lengths(values, np.concatenate([self.ids.lengths, other.ids.lengths])),
            np.concatenate([self.is_trained, other.is_trained]),
            np.concatenate([self.owners, other.owners]),
        )
        return both.taken(np.argsort(both.owners, kind="stable"))

    def trained_counts(self) -> Array:
        """For each row. Its first token does not count, since nothing predicts it."""
        before, offsets = offsets_of(self.is_trained), self.ids.offsets
        return before[offsets[1:]] - before[np.minimum(offsets[:-1] + 1, offsets[1:])]


@dataclass
class ChatEncoder:
    """Renders conversations and tokenizes their rows.

    Attributes:
        side_renderer: For a side of a pair, and for a labelled answer.
        turn_ids: Those of the tokens that open and close turns.
        notices: What the tokenizer had to say so far.
    """

    renderer: Renderer
    side_renderer: Renderer
    spans: SpanEncoder
    turn_ids: list[int]
    backend: str
    notices: dict[Notice, None] = field(default_factory=dict)

    def hidden(self, conversation: Conversation) -> Conversation:
        """With the tokens that could open or close a turn kept as text."""
        return conversation._replace(
            messages=list(map(self._hidden_message, conversation.messages)),
            tools=self._hidden(conversation.tools),
            rejected=conversation.rejected
            and list(map(self._hidden_message, conversation.rejected)),
        )

    def _hidden_message(self, message: Message) -> Message:
        hidden = self._hidden(message)
        if message["role"] == ASSISTANT:  # the template finds the reasoning by these
            hidden["content"] = self.spans.hide(message["content"], but=THOUGHT_TAGS)
        for call in hidden.get("tool_calls", ()):
            function = call["function"]  # JSON's escapes may spell a token
            if (safe := self._hidden(parsed := json.loads(function["arguments"]))) != parsed:
                function["arguments"] = json.dumps(safe, ensure_ascii=False)
        return hidden

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden, value))
        return self.spans.hide(value) if isinstance(value, str) else value

    def render(self, conversation: Conversation) -> Rendered:
        """A pair gives two rows, the chosen first. Raises BadRecordError."""
        messages, tools, rejected = conversation[:3]
        if rejected is None and conversation.label is None:
            return self.renderer.render(messages, tools)
        if rejected is None:
            return self._render_side(messages, tools, len(messages) - 1)
        sides = [self._render_side(one, tools, conversation.fork) for one in (messages, rejected)]
        shorter, longer = sorted((side.rows[0][0] for side in sides), key=len)
        if not longer.startswith(shorter):
            raise BadRecordError(
                "the chat template writes the prompt differently for the two sides"
            )
        return Rendered([side.rows[0] for side in sides], sides[0].counts | sides[1].counts)

    def _render_side(self, messages: list[Message], tools: list[Tool], fork: int) -> Rendered:
        """One row, in which the answers from the place `fork` on are trained."""
        shared = (m | {"weight": 0} if m["role"] == ASSISTANT else m for m in messages[:fork])
        return self.side_renderer.render([*shared, *messages[fork:]], tools)

    def encode(self, rendered: Sequence[list[Pieces]], owners: Sequence[int]) -> Sequences:
        """Takes the rows of each of the conversations `owners`."""
        rows = [row for own in rendered for row in own]
        marked, notices = self.spans.encode(rows, self.backend)
        self.notices |= dict.fromkeys(notices)
        repeated = np.repeat(np.array(owners, np.int64), list(map(len, rendered)))
        return Sequences(*marked, repeated)


def chat_encoder(
    tokenizer: SavedTokenizer, template: ChatTemplate, options: MaskOptions, backend: str
) -> ChatEncoder:
    """Makes one for each process and setting."""
    key = tokenizer.fingerprint, template, options, backend
    if key not in _encoders:
        added = added_tokens(tokenizer)
        renderer = Renderer(template, added, options)
        _encoders[key] = ChatEncoder(
            renderer,
            Renderer(template, added, replace(options, train_on="assistant"), in_one_row=True),
            SpanEncoder(
                definition_for_text(tokenizer),
                renderer.habits.turn_tokens,
                tokens_in_text(tokenizer),
            ),
            [added[token] for token in renderer.habits.turn_tokens],
            backend,
        )
    return _encoders[key]
