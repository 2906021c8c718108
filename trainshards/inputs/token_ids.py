"""Forwards to `trainshards.inputs.records.parser`."""

from trainshards.inputs.records.parser import reject_bad_ids

__all__ = ["reject_bad_ids"]
