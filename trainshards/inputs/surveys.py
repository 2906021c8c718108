"""Forwards to `trainshards.inputs.plan`."""

from trainshards.inputs.plan import Finding, Findings, Survey

__all__ = ["Finding", "Findings", "Survey"]
