"""Forwards to `trainshards.storage.files`."""

from trainshards.storage.files import Stamp, stamp_of

__all__ = ["Stamp", "stamp_of"]
