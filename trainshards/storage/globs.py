"""Forwards to `trainshards.storage.listing`."""

from trainshards.storage.listing import Globs, literal, matches, would_match

__all__ = ["Globs", "literal", "matches", "would_match"]
