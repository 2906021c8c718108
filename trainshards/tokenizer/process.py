"""The former place of these names."""

from trainshards.tokenizer.saved import start_early

__all__ = ["start_early"]
