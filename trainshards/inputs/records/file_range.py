"""Forwards to `trainshards.inputs.records.portion`."""

from trainshards.inputs.records.portion import FileRange

__all__ = ["FileRange"]
