"""Forwards to `trainshards.inputs.plan`."""

from trainshards.inputs.plan import limited

__all__ = ["limited"]
