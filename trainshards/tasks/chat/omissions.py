"""Finds what a template leaves out of a conversation, by looking for its stand-ins."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from trainshards.core.errors import BadRecordError, JobError
from trainshards.tasks.chat.answers import Row
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, TOOL
from trainshards.tasks.chat.standins import (
    ARGUMENT,
    CALL_NAME,
    CONTENT,
    MARK,
    REASONING,
    TOOL_NAME,
    Turn,
    mark,
)

SYSTEM_DROPPED, TOOLS_DROPPED = "records_system_dropped", "records_tools_dropped"
REASONING_DROPPED, TEXT_DROPPED = "records_reasoning_dropped", "records_text_dropped"
ENDING_DROPPED = "records_ending_dropped"
# By the name of each count. A loss that would make the rest senseless rejects the record instead.
_LOSSES = {
    SYSTEM_DROPPED: ("system", "a system message"),
    TOOLS_DROPPED: ("tools", "the list of tools"),
    REASONING_DROPPED: ("reasoning", "the reasoning of an answer that is trained"),
    TEXT_DROPPED: ("text", "the text beside a tool call, or an earlier message"),
}
NOTICES = {
    name: f"The rows lack {what}, as `allow_dropping` lets them. Records: {{total}}."
    for name, (_, what) in _LOSSES.items()
} | {
    ENDING_DROPPED: "Messages after the last trained answer were left out, since the template "
    "would rewrite that answer. Records that had some: {total}."
}


def require_allowed(
    first_places: Mapping[str, str], allowed: Collection[str], dropper: str | None = None
) -> None:
    """Raises JobError for a loss that the user has not accepted.

    `first_places` maps the name of each count to the first file that adds to it.
    """
    lost = {n: _LOSSES[n] for n in _LOSSES if n in first_places and _LOSSES[n][0] not in allowed}
    if not lost:
        return
    dropper = dropper or "The chat template"
    lines = [f"{dropper} drops {what} (in {first_places[n]})." for n, (_, what) in lost.items()]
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


def omissions_in(
    rows: Sequence[Row], turns: Sequence[Turn], trained: Sequence[int], has_tools: bool
) -> set[str]:
    """The names of the counts for what rows of stand-ins lack. Raises BadRecordError if vital."""
    written = [_marks_in(row.text) for row in rows]
    anywhere, everywhere = set.union(*written), set.intersection(*written)
    in_spans = _marks_in(_in_spans(rows))
    omissions = {ENDING_DROPPED} if rows[-1].messages < len(turns) else set()
    if has_tools and mark(TOOL_NAME, 0) not in everywhere:
        omissions.add(TOOLS_DROPPED)
    is_trained = set(trained)
    for index, turn in enumerate(turns[: rows[-1].messages]):
        if index in is_trained:
            omissions.update(_lost_from_answer(turn, index, in_spans))
        elif turn.calls:
            _require_calls(turn, index, anywhere)
        elif turn.has_content and mark(CONTENT, index) not in anywhere:
            if turn.role == TOOL:
                raise BadRecordError("the chat template drops the results of tools")
            omissions.add(SYSTEM_DROPPED if turn.role == SYSTEM else TEXT_DROPPED)
    return omissions


def require_only_answers(rows: Sequence[Row], turns: Sequence[Turn]) -> None:
    """Raises BadRecordError if anybody else's text lies in a span."""
    for kind, index, _ in MARK.findall(_in_spans(rows)):
        if kind == TOOL_NAME or turns[int(index)].role != ASSISTANT:
            raise BadRecordError("the chat template mixes other messages into an answer")


def _lost_from_answer(turn: Turn, index: int, found: set[str]) -> Iterator[str]:
    _require_calls(turn, index, found)
    if turn.has_reasoning and mark(REASONING, index) not in found:
        yield REASONING_DROPPED
    if turn.has_content and mark(CONTENT, index) not in found:
        if not turn.calls:
            raise BadRecordError("the chat template drops an answer")
        yield TEXT_DROPPED


def _require_calls(turn: Turn, index: int, found: set[str]) -> None:
    for number in range(turn.calls):
        if not {mark(CALL_NAME, index, number), mark(ARGUMENT, index, number)} <= found:
            which = "all but the first tool call of a turn" if number else "tool calls"
            raise BadRecordError(f"the chat template drops {which}")


def _in_spans(rows: Sequence[Row]) -> str:
    return " ".join(row.text[slice(*span)] for row in rows for span in row.spans)


def _marks_in(text: str) -> set[str]:
    return {match[0] for match in MARK.finditer(text)}
