"""The former place of these names."""

from trainshards.sink.staging.chunks import Staged as Kept
from trainshards.sink.staging.chunks import read_unstaged as kept_or_read

__all__ = ["Kept", "kept_or_read"]
