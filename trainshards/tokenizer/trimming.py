"""The former place of these names."""

from trainshards.tokenizer.reference import BYTE_LEVEL_SPACE

__all__ = ["BYTE_LEVEL_SPACE"]
