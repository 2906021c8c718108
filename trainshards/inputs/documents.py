"""Forwards to `trainshards.inputs.records.parser`."""

from trainshards.inputs.records.parser import TextParser

__all__ = ["TextParser"]
