"""Forwards to `trainshards.inputs.read_task`."""

from trainshards.inputs.read_task import PortionSample, sample_portions

__all__ = ["PortionSample", "sample_portions"]
