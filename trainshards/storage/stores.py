"""Forwards to `trainshards.storage.objects`."""

from trainshards.storage.objects import Store

__all__ = ["Store"]
