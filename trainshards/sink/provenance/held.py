"""The former place of these names."""

from trainshards.sink.appending.known_inputs import KnownInputs as HeldFiles

__all__ = ["HeldFiles"]
