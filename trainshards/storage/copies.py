"""Forwards to `trainshards.storage.files`."""

from trainshards.storage.files import kept_copy

__all__ = ["kept_copy"]
