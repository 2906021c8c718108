"""The layout of documents for a fine-tuning trainer."""

from trainshards.tasks.chat.layout import TextLayout

__all__ = ["TextLayout"]
