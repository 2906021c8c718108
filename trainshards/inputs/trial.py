"""Forwards to `trainshards.inputs.read_task`."""

from trainshards.inputs.read_task import hopeless_sample

__all__ = ["hopeless_sample"]
