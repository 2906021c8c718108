"""Forwards to `trainshards.inputs.plan`."""

from trainshards.inputs.plan import SKIPPED, skipped_entries

__all__ = ["SKIPPED", "skipped_entries"]
