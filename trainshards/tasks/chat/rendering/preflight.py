"""Tries the template before a run, tells the user what it does, and fits the tokenizer to it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from trainshards.core.errors import BadRecordError, JobError, UsageError
from trainshards.tasks.chat.options import MaskOptions
from trainshards.tasks.chat.rendering.renderer import (
    REASONING_DROPPED,
    SYSTEM_DROPPED,
    TOOLS_DROPPED,
    Rendered,
    Renderer,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate, TemplateError, added_tokens
from trainshards.tasks.chat.rendering.traits import (
    EXCHANGE,
    TOOL_USE,
    WITH_REASONING,
    WITH_SYSTEM,
    TemplateTraits,
    Turn,
    placeholder_messages,
    tools_for,
)
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.special_tokens import tokens_in_text, with_tokens


def report_on(
    template: ChatTemplate, added_tokens: Collection[str], masks: MaskOptions
) -> list[str]:
    """Describes how the template treats history, reasoning and tools. Any warning follows apart."""
    renderer = Renderer(template, added_tokens, replace(masks, train_on="assistant"))
    probes = {
        "Earlier turns": (EXCHANGE * 2, _history),
        "Reasoning": (WITH_REASONING * 2, _reasoning),
        "Tools": (TOOL_USE, _tools),
        "System message": (WITH_SYSTEM, _system),
    }
    findings = {}
    for topic, (turns, describe) in probes.items():
        found = _tried(renderer, turns)
        findings[topic] = found if isinstance(found, str) else describe(found)
    findings["End of an answer"] = _ending(renderer.traits)
    question = placeholder_messages(EXCHANGE)
    if template.render(question, []) != replace(template, date="1999-12-31").render(question, []):
        findings["Today's date"] = f"is written, as {template.date}; `date` sets it"
    if header := _unprompted_header(renderer):
        findings["Role's header"] = f"{header!r} is trained, since no generation prompt writes it"
    lines = [f"  {topic + ':':18}{finding}." for topic, finding in findings.items()]
    notices = ["\n".join(["The chat template:", *lines])]
    stop = renderer.traits.end_mark.strip() or renderer.stop_token
    if stop and not _has_token(stop, added_tokens):
        notices.append(
            f"Warning: the template ends an answer with {stop!r}, which is no token of this "
            "tokenizer. Check that the two belong to one model."
        )
    return notices


def require_system(template: ChatTemplate, added_tokens: Collection[str]) -> None:
    """Raises UsageError if the template refuses every conversation with a system message."""
    renderer = Renderer(template, added_tokens, MaskOptions())
    found = _tried(renderer, WITH_SYSTEM)
    if isinstance(found, str):
        raise UsageError(f"leave `system` out: {found}")


def _tried(renderer: Renderer, turns: Sequence[Turn]) -> Rendered | str:
    """Renders placeholders for these turns. If that fails, it gives a sentence that says why."""
    try:
        return renderer.render(placeholder_messages(turns), tools_for(turns))
    except BadRecordError as error:
        return f"such records are rejected, since {error}".rstrip(".")


def _history(found: Rendered) -> str:
    if len(found.rows) == 1:
        return "stay as they were written, so a conversation is one row"
    return "are rewritten, so each answer gets a row of its own"


def _reasoning(found: Rendered) -> str:
    if REASONING_DROPPED in found.counts:
        return "`reasoning_content` is dropped"
    if len(found.rows) == 1:
        return "is kept in every turn"
    return "is kept only in the last turn, so each answer that has some ends a row"


def _tools(found: Rendered) -> str:
    if TOOLS_DROPPED in found.counts:
        return "calls and results are written, but not the list of tools"
    return "their list, calls and results are written"


def _system(found: Rendered) -> str:
    return "is dropped" if SYSTEM_DROPPED in found.counts else "is written"


def _ending(traits: TemplateTraits) -> str:
    if traits.end_mark.strip():
        return f"{traits.end_mark!r}, which is trained"
    if traits.stops:
        return f"no mark; the next turn's {traits.stops[0]!r} stops it, and is trained"
    return "no mark"


def _unprompted_header(renderer: Renderer) -> str:
    """Gives the assistant's header if no generation prompt writes it, so that it is trained."""
    question, answer = placeholder_messages(EXCHANGE)
    asked, prompt = (renderer.template.render([question], [], one) for one in (False, True))
    found = _tried(renderer, EXCHANGE)
    if asked != prompt or isinstance(found, str):
        return ""
    return found.rows[0][1].partition(answer["content"])[0].strip()


def _has_token(text: str, added_tokens: Collection[str]) -> bool:
    return any(token in text for token in added_tokens if token.strip())


def with_markers(
    tokenizer: SavedTokenizer, template: ChatTemplate, add_tokens: bool | None
) -> SavedTokenizer:
    """Checks that the tokenizer has a token for the marker that ends an answer.

    If `add_tokens` is True, it gives a copy that has all the template's markers, with that one as
    its EOS. If it is None, a missing token raises JobError. If it is False, that is accepted.
    """
    added = added_tokens(tokenizer)
    traits = TemplateTraits.of(template, added)
    ending = traits.end_mark.strip() or "".join(traits.stops[:1])
    markers = [token for token in (*traits.missing_tokens, *traits.turn_tokens) if token in ending]
    stop = max(markers, key=ending.rfind, default=None)
    if add_tokens:
        # A template that writes the EOS itself would change with it.
        stop = None if "eos_token" in template.source else stop
        return with_tokens(tokenizer, traits.missing_tokens, stop)
    if add_tokens is None and stop and not _has_token(ending, added):
        raise JobError(
            f"The chat template ends an answer with {stop!r}, which is no token of this tokenizer, "
            "so a model would learn it in pieces and never stop.\n"
            f"For a base model, `add_tokens` adds {', '.join(traits.missing_tokens)} and sets the "
            "stop token. `add_tokens`=false accepts the pieces."
        )
    return tokenizer


def unwritten_pad_id(tokenizer: SavedTokenizer, given: int | None, template: ChatTemplate) -> int:
    """Chooses a pad id that no conversation holds, or checks the one that is given.

    This is for trainers that take every token with the pad's id for padding.
    """
    traits = TemplateTraits.of(template, added_tokens(tokenizer))
    written = [template.source, traits.form.render(template, EXCHANGE * 2), *traits.stops]
    with suppress(TemplateError):
        written.append(traits.form.render(template, TOOL_USE))
    special = added_tokens(tokenizer, only_special=True)
    in_texts = tokens_in_text(tokenizer)
    unwritten = (token for token in special if not any(token in text for text in written))
    spare = [special[token] for token in unwritten if token not in in_texts]
    ids = tokenizer.facts["ids"]
    if not traits.end_mark.strip():  # EOS may be appended
        spare = [id for id in spare if id != ids["eos"]]
    why = "This trainer takes every token with the pad's id for padding"
    if given is not None:
        if given in special.values() and given not in spare:
            raise UsageError(f"{why}, and the template writes `pad_id` {given}. Choose another")
        return given
    if not spare:
        raise JobError(f"{why}, and the template uses every special token. Set `pad_id`.")
    return ids["pad"] if ids["pad"] in spare else spare[0]
