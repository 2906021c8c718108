"""The former place of these names."""

from trainshards.tokenizer.special_tokens import bos_ids

__all__ = ["bos_ids"]
