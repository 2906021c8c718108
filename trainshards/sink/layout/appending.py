"""The former place of these names."""

from trainshards.sink.appending.parts import check_may_append

__all__ = ["check_may_append"]
