"""Training shards: their formats, and everything about them that needs no Beam."""

from trainshards.errors import JobError
from trainshards.version import __version__

__all__ = ["JobError", "__version__"]
