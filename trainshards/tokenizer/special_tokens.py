"""Special tokens: those that a user adds or lets a text spell, and those that open a text."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainshards.core.errors import JobError, UsageError
from trainshards.tokenizer.saved import SavedTokenizer

_CONFIG = "tokenizer_config.json"
_IN_TEXT, _ADDED = "tokens_in_text", "tokens_added"

_TEXT = 2**31  # an id that stands for the text


def with_tokens(
    tokenizer: SavedTokenizer, tokens: Sequence[str], stop_token: str | None = None
) -> SavedTokenizer:
    """Makes a copy in which each of `tokens` is a special token, and `stop_token` is the EOS."""
    from tokenizers import AddedToken, Tokenizer

    changed = Tokenizer.from_str(tokenizer.definition())
    new = [token for token in tokens if changed.token_to_id(token) is None]
    known = {token.content for token in changed.get_added_tokens_decoder().values()}
    changed.add_special_tokens([AddedToken(t, normalized=False) for t in tokens if t not in known])
    config, ids = json.loads(tokenizer.text_of(_CONFIG) or "{}"), dict(tokenizer.facts["ids"])
    if stop_token:
        # The old EOS is free now, and makes a pad token that is never trained on.
        if ids["pad"] is None and config.get("eos_token") not in (None, stop_token):
            config["pad_token"], ids["pad"] = config["eos_token"], ids["eos"]
        config["eos_token"], ids["eos"] = stop_token, changed.token_to_id(stop_token)
    if known.issuperset(tokens) and ids == tokenizer.facts["ids"]:
        return tokenizer
    copy = tokenizer.with_files({"tokenizer.json": changed.to_str(), _CONFIG: json.dumps(config)})
    size = max(changed.get_vocab().values()) + 1
    added = [*tokenizer.facts.get(_ADDED, ()), *new]
    return _with_facts(copy, {"vocab_size": size, "ids": ids, _ADDED: added}, [*tokens])


def with_tokens_in_text(
    tokenizer: SavedTokenizer, tokens: Sequence[str], may_add: bool
) -> SavedTokenizer:
    """Makes a copy whose encoders turn these tokens into their ids where a text spells them.

    A token that the tokenizer lacks is added if `may_add`, and is an error otherwise.
    """
    if isinstance(tokens, str) or not all(token.strip() for token in tokens):
        raise UsageError(f"`special_tokens` must be a list of tokens, got {tokens!r}")
    if not tokens:
        return tokenizer
    if "encoded_by" in tokenizer.facts:
        raise JobError(
            "Only the sentencepiece library gives this tokenizer's ids, and it takes no "
            "`special_tokens`. Give the model's tokenizer.json instead."
        )
    known = {token["content"] for token in json.loads(tokenizer.definition())["added_tokens"]}
    missing = [token for token in tokens if token not in known]
    if missing:
        if not may_add:
            raise JobError(
                f"The tokenizer has no special token {missing[0]!r}.\n"
                "Check its spelling in `special_tokens`, or add it with `add_tokens`."
            )
        tokenizer = with_tokens(tokenizer, missing)
    return _with_facts(tokenizer, {_IN_TEXT: sorted(set(tokens))}, [])


def tokens_in_text(tokenizer: SavedTokenizer) -> Sequence[str]:
    """Lists the special tokens that the user lets a text spell."""
    return list(tokenizer.facts.get(_IN_TEXT, ()))


def definition_for_text(tokenizer: SavedTokenizer) -> str:
    """Gives the tokenizer.json to encode with, in which `tokens_in_text` are not special.

    Encoders keep text that looks like a special token as text, but do find ordinary added tokens.
    """
    definition = tokenizer.definition()
    tokens = tokens_in_text(tokenizer)
    if not tokens:
        return definition
    content = json.loads(definition)
    for token in content["added_tokens"]:
        token["special"] &= token["content"] not in tokens
    return json.dumps(content)


def resizing_warnings(facts: dict[str, Any] | None) -> list[str]:
    """Tells from a tokenizer's facts how to fit a model to its added tokens and its new EOS."""
    if not facts or _ADDED not in facts:
        return []
    size, eos = facts["vocab_size"], facts["ids"]["eos"]
    steps = []
    if added := facts[_ADDED]:
        steps.append(
            f"It gained {', '.join(added)}, and has {size:,} ids. If the model has fewer "
            f"embeddings, call model.resize_token_embeddings({size}). Train the embeddings and "
            "the output layer too, also with LoRA."
        )
    if eos is not None:
        steps.append(f"Its EOS is {eos}, so set the model's eos_token_id to that.")
    return [f"use the output's tokenizer with the model. {' '.join(steps)}"]


def _with_facts(tokenizer: SavedTokenizer, facts: dict[str, Any], more: Any) -> SavedTokenizer:
    """Makes a copy with these facts, and a fingerprint that also covers `more` that has changed."""
    facts = tokenizer.facts | facts
    digest = hashlib.sha256(json.dumps([facts, more], sort_keys=True).encode()).hexdigest()
    return replace(tokenizer, facts=facts | {"fingerprint": digest[:32]})


def bos_ids(tokenizer: SavedTokenizer) -> tuple[int, ...]:
    """Gives the ids that open a document, such as Llama's `<s>`, or none.

    BERT's `[CLS]` does not count. It is no BOS, and means nothing without its `[SEP]`.
    """
    before, after = tokens_around(tokenizer.definition())
    return tuple(before) if tokenizer.facts["ids"]["bos"] in before or not after else ()


def part_of(definition: str, name: str) -> Any:
    """Gives a part of a tokenizer.json that lies before the model, without parsing the rest."""
    key = re.search(rf'"{name}"\s*:\s*', definition)
    return json.JSONDecoder().raw_decode(definition, key.end())[0] if key else None


def tokens_around(definition: str) -> tuple[list[int], list[int]]:
    """Gives the ids that a tokenizer.json puts before a text, and those that it puts after it."""
    from tokenizers import Tokenizer

    # The launcher asks too, so only the post-processor is loaded, and not the large vocabulary.
    processor = part_of(definition, "post_processor")
    model = {"type": "WordLevel", "vocab": {"text": _TEXT}, "unk_token": "text"}
    framing = Tokenizer.from_str(json.dumps({"post_processor": processor, "model": model}))
    ids = framing.encode("text").ids
    if ids.count(_TEXT) != 1:
        raise JobError("The tokenizer's post_processor must hold the text exactly once.")
    return ids[: ids.index(_TEXT)], ids[ids.index(_TEXT) + 1 :]
