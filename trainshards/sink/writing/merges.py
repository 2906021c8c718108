"""The former place of these names."""

from trainshards.sink.layout.merges import merge

__all__ = ["merge"]
