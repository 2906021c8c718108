"""The tokenizer's added tokens, those that a template needs, and which can pad a row."""

import json
from contextlib import suppress
from typing import Any

from trainshards.core.errors import JobError, UsageError
from trainshards.tasks.chat.habits import EXCHANGE, TOOL_USE, Habits
from trainshards.tasks.chat.standins import TOOLS, stand_ins
from trainshards.tasks.chat.template import ChatTemplate, TemplateError
from trainshards.tokenizer.added import tokens_in_text, with_tokens
from trainshards.tokenizer.saved import SavedTokenizer

_known: dict[str, list[dict[str, Any]]] = {}


def added_tokens(tokenizer: SavedTokenizer, *, only_special: bool = False) -> dict[str, int]:
    """The id of each."""
    if tokenizer.fingerprint not in _known:
        _known[tokenizer.fingerprint] = json.loads(tokenizer.definition())["added_tokens"]
    tokens = _known[tokenizer.fingerprint]
    return {one["content"]: one["id"] for one in tokens if one["special"] or not only_special}


def with_markers(
    tokenizer: SavedTokenizer, template: ChatTemplate, add_tokens: bool | None
) -> SavedTokenizer:
    """With `add_tokens`, a copy that has the template's markers, and stops at its end mark.

    With None, it raises JobError if an answer would end in the pieces of a marker.
    """
    added = added_tokens(tokenizer)
    habits = Habits.of(template, added)
    ending = habits.end_mark.strip() or "".join(habits.stops[:1])
    markers = [token for token in (*habits.fragments, *habits.turn_tokens) if token in ending]
    stop = max(markers, key=ending.rfind, default=None)
    if add_tokens:
        # A template that writes the EOS itself would change with it.
        stop = None if "eos_token" in template.source else stop
        return with_tokens(tokenizer, habits.fragments, stop)
    if add_tokens is None and stop and not any(token in ending for token in added if token.strip()):
        raise JobError(
            f"The chat template ends an answer with {stop!r}, which is no token of this tokenizer, "
            "so a model would learn it in pieces and never stop.\n"
            f"For a base model, `add_tokens` adds {', '.join(habits.fragments)} and sets the stop "
            "token. `add_tokens`=false accepts the pieces."
        )
    return tokenizer


def pad_id_for(tokenizer: SavedTokenizer, given: int | None, template: ChatTemplate | None) -> int:
    """The one given, or the tokenizer's. With a `template`, one that it never writes."""
    if template is None:
        return tokenizer.id_of("pad", "eos", remedy="Set `pad_id`.") if given is None else given
    habits = Habits.of(template, added_tokens(tokenizer))
    written = [template.source, template.render(stand_ins(EXCHANGE * 2), []), *habits.stops]
    with suppress(TemplateError):
        written.append(template.render(habits.form.given(stand_ins(TOOL_USE)), TOOLS))
    special = added_tokens(tokenizer, only_special=True)
    spare = [id for token, id in special.items() if not any(token in text for text in written)]
    spare = [id for id in spare if id not in map(special.get, tokens_in_text(tokenizer))]
    ids = tokenizer.facts["ids"]
    if not habits.end_mark.strip():  # EOS may be appended
        spare = [id for id in spare if id != ids["eos"]]
    why = "This trainer takes every token with the pad's id for padding"
    if given is not None:
        if given in special.values() and given not in spare:
            raise UsageError(f"{why}, and the template writes `pad_id` {given}. Choose another")
        return given
    if not spare:
        raise JobError(f"{why}, and the template uses every special token. Set `pad_id`.")
    return ids["pad"] if ids["pad"] in spare else spare[0]
