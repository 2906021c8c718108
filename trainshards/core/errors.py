"""Failures that a user can mend. The commands print them without a traceback."""

from trainshards.core.display import one_line


class JobError(Exception):
    """A failure that the user can mend, such as a missing file or rows that do not fit a format.

    The message names the file, the place in it and the remedy, as far as they are known. The
    commands print it without a traceback.
    """


class UsageError(JobError, ValueError):
    """An argument has a value that cannot work, such as a batch size of 0."""


class DamagedFileError(JobError):
    """A file is cut short, fails its checksum, or does not follow its format."""

    @classmethod
    def at(cls, path: str, problem: str, offset: int | None = None) -> "DamagedFileError":
        """Makes the error, with a message that gives the place and a remedy.

        Args:
            path: The path or URL of the file.
            problem: What is wrong, as a clause such as "it fails its checksum".
            offset: The byte at which the damage starts, or None if that is not known.
        """
        place = "" if offset is None else f" at byte {offset:,}"
        headline = one_line(f"{path} is damaged{place}: {problem}.")
        return cls(f"{headline}\nMend it, copy it again, or leave it out.")


class BadRecordError(Exception):
    """One record of the input cannot be used. A job rejects that record and goes on.

    The message is the reason that `rejects.jsonl` gives. The job's summary groups rejects by their
    reason, so it should leave out values that vary from record to record.
    """


class RejectRecord(BadRecordError):
    """Raise this in a step's function to reject the record, with the reason as the message.

    The job lists the record in `rejects.jsonl`, counts it towards `max_reject_fraction`, and goes
    on. The summary groups rejects by their reason, so leave out values that vary from record to
    record.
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
