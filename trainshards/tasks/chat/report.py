"""Tells the user, before a run, what the template does to earlier turns, reasoning and tools."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from trainshards.core.errors import BadRecordError, UsageError
from trainshards.tasks.chat import omissions
from trainshards.tasks.chat.habits import EXCHANGE, TOOL_USE
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.renderer import Rendered, Renderer
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, USER
from trainshards.tasks.chat.standins import TOOLS, Turn, stand_ins
from trainshards.tasks.chat.template import ChatTemplate

_REASONED = (Turn(USER), Turn(ASSISTANT, has_reasoning=True))


def report_on(
    template: ChatTemplate, added_tokens: Collection[str], masks: MaskOptions
) -> list[str]:
    """One message of several lines, and any warnings."""
    renderer = Renderer(template, added_tokens, replace(masks, train_on="assistant"))
    findings = {
        "Earlier turns": _history(renderer),
        "Reasoning": _reasoning(renderer),
        "Tools": _tools(renderer),
        "System message": _system(renderer),
        "End of an answer": _ending(renderer),
    }
    question = stand_ins(EXCHANGE)
    if template.render(question, []) != replace(template, date="1999-12-31").render(question, []):
        findings["Today's date"] = f"is written, as {template.date}; `date` sets it"
    if header := _unprompted_header(renderer):
        findings["Role's header"] = f"{header!r} is trained, since no generation prompt writes it"
    lines = [f"  {topic + ':':18}{finding}." for topic, finding in findings.items()]
    return ["\n".join(["The chat template:", *lines]), *_warnings(renderer, added_tokens)]


def require_system(template: ChatTemplate, added_tokens: Collection[str]) -> None:
    """Raises UsageError if the template refuses every conversation with a system message."""
    renderer = Renderer(template, added_tokens, MaskOptions())
    if isinstance(found := _tried(renderer, Turn(SYSTEM), *EXCHANGE), str):
        raise UsageError(f"leave `system` out: {found}")


def _tried(renderer: Renderer, *turns: Turn) -> Rendered | str:
    try:
        return renderer.render(stand_ins(turns), TOOLS if any(t.calls for t in turns) else [])
    except BadRecordError as error:
        return f"such records are rejected, since {error}".rstrip(".")


def _history(renderer: Renderer) -> str:
    if isinstance(found := _tried(renderer, *EXCHANGE, *EXCHANGE), str):
        return found
    if len(found.rows) == 1:
        return "stay as they were written, so a conversation is one row"
    return "are rewritten, so each answer gets a row of its own"


def _reasoning(renderer: Renderer) -> str:
    if isinstance(found := _tried(renderer, *_REASONED, *_REASONED), str):
        return found
    if omissions.REASONING_DROPPED in found.counts:
        return "`reasoning_content` is dropped"
    if len(found.rows) == 1:
        return "is kept in every turn"
    return "is kept only in the last turn, so each answer that has some ends a row"


def _tools(renderer: Renderer) -> str:
    if isinstance(found := _tried(renderer, *TOOL_USE), str):
        return found
    if omissions.TOOLS_DROPPED in found.counts:
        return "calls and results are written, but not the list of tools"
    return "their list, calls and results are written"


def _system(renderer: Renderer) -> str:
    if isinstance(found := _tried(renderer, Turn(SYSTEM), *EXCHANGE), str):
        return found
    is_dropped = omissions.SYSTEM_DROPPED in found.counts
    return "is dropped" if is_dropped else "is written"


def _ending(renderer: Renderer) -> str:
    habits = renderer.habits
    if habits.end_mark.strip():
        return f"{habits.end_mark!r}, which is trained"
    if habits.stops:
        return f"no mark; the next turn's {habits.stops[0]!r} stops it, and is trained"
    return "no mark"


def _unprompted_header(renderer: Renderer) -> str:
    question, answer = stand_ins(EXCHANGE)
    asked, prompt = (renderer.template.render([question], [], one) for one in (False, True))
    if asked != prompt or isinstance(found := _tried(renderer, *EXCHANGE), str):
        return ""
    return found.rows[0][1].partition(answer["content"])[0].strip()


def _warnings(renderer: Renderer, added_tokens: Collection[str]) -> Iterator[str]:
    stop = renderer.habits.end_mark.strip() or renderer.stop_token
    if stop and not any(token in stop for token in added_tokens if token.strip()):
        yield (
            f"Warning: the template ends an answer with {stop!r}, which is no token of this "
            "tokenizer. Check that the two belong to one model."
        )
