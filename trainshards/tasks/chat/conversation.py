"""A conversation in the form of OpenAI's API, which every stage after reading works on."""

from typing import Any, NamedTuple

from trainshards.core.errors import BadRecordError

MAX_MESSAGES = 30_000
USER, ASSISTANT, SYSTEM, TOOL, CALL = "user", "assistant", "system", "tool", "call"
Tool = dict[str, Any]
Call = dict[str, Any]
# A message has `role` and `content`. It may have `reasoning_content`, `tool_calls`, `name`,
# `tool_call_id` and `weight`, which is there only if it is 0.
Message = dict[str, Any]
THOUGHT_TAGS = ("<think>", "</think>")  # data sets put them into the answer itself


class Conversation(NamedTuple):
    """The content of one record: a conversation, a pair, a labelled answer or a prompt for RL.

    Attributes:
        rejected: In a preference pair, the whole conversation of the worse side.
        label: Whether the last answer is a good one, if the record says so.
        reference: In a prompt for RL, the answer that a reward compares with. It may be empty.
    """

    messages: list[Message]
    tools: list[Tool]
    rejected: list[Message] | None = None
    label: bool | None = None
    reference: str | None = None

    @property
    def first_question(self) -> str:
        """The text of the user's first message. Records that share it go to the same split."""
        for message in self.messages:
            if message["role"] == USER:
                return str(message["content"].strip())
        return str(self.messages[0]["content"].strip())

    @property
    def fork(self) -> int:
        """In a pair, the index of the first answer in which the two sides may differ."""
        chosen, rejected, place = self.messages, self.rejected or [], 0
        while place < min(len(chosen), len(rejected)) - 1 and chosen[place] == rejected[place]:
            place += 1
        while place and chosen[place]["role"] == TOOL:  # one call had two results
            place -= 1
        return place


def is_trained(message: Message) -> bool:
    """Whether a message is an assistant's turn whose training is not turned off."""
    return message["role"] == ASSISTANT and "weight" not in message


def split_reasoning(answer: Message) -> tuple[str, Message]:
    """Gives an answer's reasoning, from its field or its tags, and the answer without it."""
    opening, closing = THOUGHT_TAGS
    bare = {n: v for n, v in answer.items() if n not in ("reasoning_content", "thinking")}
    if "reasoning_content" in answer:
        return answer["reasoning_content"].strip(), bare
    thought, found, rest = (answer.get("content") or "").partition(closing)
    if not found or opening in thought.lstrip()[1:]:  # tags in the middle are no reasoning
        return "", answer
    return thought.strip().removeprefix(opening).strip(), bare | {"content": rest.lstrip("\n")}


def check_conversation(conversation: Conversation) -> None:
    """Raises BadRecordError if a conversation would teach nothing, or an empty answer."""
    messages, rejected = conversation.messages, conversation.rejected
    if conversation.reference is not None:
        if not messages or messages[-1]["role"] != USER or not messages[-1]["content"].strip():
            raise BadRecordError("the prompt does not end with a question of the user's")
        return
    answers = [message for message in messages if message["role"] == ASSISTANT]
    if not answers:
        raise BadRecordError("the conversation has no assistant turn")
    if conversation.label is not None and not is_trained(messages[-1]):
        raise BadRecordError("the conversation has a label, and does not end with a trained answer")
    if rejected is not None:
        _check_pair(messages, rejected, conversation.fork)
        answers += (message for message in rejected if message["role"] == ASSISTANT)
    trained = [answer for answer in answers if "weight" not in answer]
    if not trained:
        raise BadRecordError("every assistant turn has the weight 0, so nothing is trained")
    for answer in trained:
        said = answer["content"].strip()
        is_only_a_thought = said.endswith(THOUGHT_TAGS[1]) and said.startswith(THOUGHT_TAGS[0])
        if (not said or is_only_a_thought) and "tool_calls" not in answer:
            raise BadRecordError("an answer is empty")


def _check_pair(chosen: list[Message], rejected: list[Message], fork: int) -> None:
    """Requires two different sides that, after `fork`, have only tool use and a final answer."""
    if chosen == rejected:
        raise BadRecordError("the two sides of the pair are equal")
    for side in (chosen, rejected):
        if not side or side[-1]["role"] != ASSISTANT:
            raise BadRecordError("a side of the pair does not end with an assistant turn")
        if not is_trained(side[-1]):
            raise BadRecordError("an answer of the pair has the weight 0")
        if not all(step["role"] == TOOL or "tool_calls" in step for step in side[fork:-1]):
            raise BadRecordError("the two sides of the pair differ before their final answers")


def require_few_messages(messages: int) -> None:
    """Raises BadRecordError if a conversation has more than MAX_MESSAGES messages."""
    if messages > MAX_MESSAGES:
        raise BadRecordError(f"the chat has over {MAX_MESSAGES:,} messages; cut it into several")
