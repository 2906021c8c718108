"""Forwards to `trainshards.storage.decoding`."""

from trainshards.storage.decoding import encoding_of, start_of_text

__all__ = ["encoding_of", "start_of_text"]
