"""The former place of these names."""

from trainshards.sink.rejects import reason_lines, refuse_unusable

__all__ = ["reason_lines", "refuse_unusable"]
