"""The former place of these names."""

from trainshards.sink.layout.merges import LEVELS, MergeTask

__all__ = ["LEVELS", "MergeTask"]
