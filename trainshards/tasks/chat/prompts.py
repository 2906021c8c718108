"""Prompts for RL. Their trainers apply the template themselves, so the rows hold messages."""

from collections.abc import Sequence

import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.columns import MESSAGES, Column
from trainshards.core.errors import BadRecordError
from trainshards.formats.parquet.nesting import messages_as_text
from trainshards.tasks.chat import omissions
from trainshards.tasks.chat.messages import THOUGHT_TAGS, Conversation
from trainshards.tasks.chat.renderer import Rendered
from trainshards.tasks.chat.roles import SYSTEM
from trainshards.tasks.chat.template import ChatTemplate

PROMPT = Column("prompt", "string", role=MESSAGES)
ANSWER, PROMPT_LENGTH = Column("answer", "string"), Column("prompt_length", "int32")


def rendered_prompt(
    conversation: Conversation, hidden: Conversation, template: ChatTemplate
) -> Rendered:
    """What the model will see, as one row. Raises BadRecordError if a trainer would spoil it.

    `hidden` is the conversation with its special tokens kept as text.
    """
    messages = conversation.messages
    if any(message.keys() - {"role", "content", "weight"} for message in messages):
        raise BadRecordError("a prompt for RL can hold only roles and texts, and no tool calls")
    if hidden.messages != messages:
        raise BadRecordError(
            "the prompt spells a special token, and the trainer would take it for that token; "
            "name it in `special_tokens` if that is meant"
        )
    text = template.render(messages, [], prompts=True)
    # These trainers take their tools from their own configuration.
    losses = {omissions.TOOLS_DROPPED} if conversation.tools else set()
    for message in messages:
        # A template may take the reasoning out of an earlier answer.
        if message["content"].rpartition(THOUGHT_TAGS[1])[2].strip() not in text:
            is_system = message["role"] == SYSTEM
            losses.add(omissions.SYSTEM_DROPPED if is_system else omissions.TEXT_DROPPED)
    return Rendered([[text]], frozenset(losses))


def prompt_columns(conversations: Sequence[Conversation], lengths: Array) -> dict[Column, pa.Array]:
    """As TRL's GRPOTrainer reads them. It hands all but the prompt to the reward."""
    return {
        PROMPT: pa.array([messages_as_text(one.messages) for one in conversations], pa.string()),
        ANSWER: pa.array([one.reference for one in conversations], pa.string()),
        PROMPT_LENGTH: pa.array(lengths, pa.int32()),
    }
