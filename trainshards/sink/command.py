"""The former place of these names."""

from trainshards.sink.target import GIVEN_FLAGS, OWN_PIPELINE, Command

__all__ = ["GIVEN_FLAGS", "OWN_PIPELINE", "Command"]
