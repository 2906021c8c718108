"""Forwards to `trainshards.storage.listing`."""

from trainshards.storage.listing import is_pointer, pointers_error, refuse_pointers

__all__ = ["is_pointer", "pointers_error", "refuse_pointers"]
