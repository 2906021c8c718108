"""The errors that the public API raises."""

from trainshards.core.errors import BadRecordError, DamagedFileError, JobError, UsageError

__all__ = ["BadRecordError", "DamagedFileError", "JobError", "UsageError"]
