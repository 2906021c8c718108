"""The former place of these names."""

from trainshards.tokenizer.special_tokens import (
    definition_for_text,
    resizing_warnings,
    tokens_in_text,
    with_tokens,
    with_tokens_in_text,
)

__all__ = [
    "definition_for_text",
    "resizing_warnings",
    "tokens_in_text",
    "with_tokens",
    "with_tokens_in_text",
]
