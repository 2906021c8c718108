"""The tokenizer's added tokens, and which of them can pad a row."""

import json
from contextlib import suppress
from typing import Any

from trainshards.core.errors import JobError, UsageError
from trainshards.tasks.chat.habits import EXCHANGE, TOOL_USE, Habits
from trainshards.tasks.chat.standins import TOOLS, stand_ins
from trainshards.tasks.chat.template import ChatTemplate, TemplateError
from trainshards.tokenizer.saved import SavedTokenizer

_known: dict[str, list[dict[str, Any]]] = {}


def added_tokens(tokenizer: SavedTokenizer, *, only_special: bool = False) -> dict[str, int]:
    """The id of each."""
    if tokenizer.fingerprint not in _known:
        _known[tokenizer.fingerprint] = json.loads(tokenizer.definition())["added_tokens"]
    tokens = _known[tokenizer.fingerprint]
    return {one["content"]: one["id"] for one in tokens if one["special"] or not only_special}


def pad_id_for(
    tokenizer: SavedTokenizer, template: ChatTemplate, given: int | None, must_be_spare: bool
) -> int:
    """The one given, or the tokenizer's. With `must_be_spare`, one that no conversation holds."""
    if not must_be_spare:
        return tokenizer.id_of("pad", "eos", remedy="Set `pad_id`.") if given is None else given
    habits = Habits.of(template, added_tokens(tokenizer))
    written = [template.source, template.render(stand_ins(EXCHANGE * 2), []), *habits.stops]
    with suppress(TemplateError):
        written.append(template.render(habits.form.given(stand_ins(TOOL_USE)), TOOLS))
    special = added_tokens(tokenizer, only_special=True)
    spare = [id for token, id in special.items() if not any(token in text for text in written)]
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
