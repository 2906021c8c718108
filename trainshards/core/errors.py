"""Failures that a user can mend. The commands print them without a traceback."""


class JobError(Exception):
    """Stops a job. The message names the file, the place and the remedy."""


class UsageError(JobError, ValueError):
    """An argument that can never work, whatever the input holds."""


class DamagedFileError(JobError):
    """A file cannot be trusted from some point on."""

    @classmethod
    def at(cls, path: str, problem: str, offset: int | None = None) -> "DamagedFileError":
        """Words the message, with a remedy. `offset` is in bytes, and None if it is not known."""
        place = "" if offset is None else f" at byte {offset:,}"
        return cls(
            f"{path} is damaged{place}: {problem}.\nMend it, copy it again, or leave it out."
        )


class BadRecordError(Exception):
    """Rejects one record, and the job goes on.

    Summaries group rejects by this message, so it leaves out values that vary by record.
    """


class RejectRecord(BadRecordError):
    """Raise it in a step's function to reject the record, with the reason as its message.

    The record goes to rejects.jsonl, and counts towards `max_reject_fraction`. The summary groups
    rejects by their reason, so leave out values that vary by record.
    """


def require_at_least(minimum: int, **arguments: int | None) -> None:
    """Checks whole-number arguments. None stands for "not given" and passes."""
    for name, value in arguments.items():
        if value is not None and not (hasattr(value, "__index__") and minimum <= value):
            raise UsageError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
        if value is not None and value >= 2**63:
            raise UsageError(f"{name} must be below 2**63, got {value!r}")


def require_rank(rank: int, world_size: int) -> None:
    """Raises UsageError unless `0 <= rank < world_size`."""
    require_at_least(1, world_size=world_size)
    if not 0 <= rank < world_size:
        raise UsageError(f"rank must be from 0 to {world_size - 1}, got {rank!r}")
