"""What a check for a trainer finds."""

import glob
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from trainshards.core.errors import JobError
from trainshards.storage.locations import Location
from trainshards.trainers.checks.rows import TrainingRows

# A command prints these as escapes, and between quotes a shell would take those literally.
_PRINTED_OTHERWISE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

# YAML with a key twice is an error for some readers, and others take the last value in silence.
REPLACE_KEYS = "Remove the example's own entries for the keys below."


@dataclass
class TrainerCheck:
    """Lines to print. Only faults fail the check.

    Attributes:
        faults: What the trainer would misread, or could not read.
        warnings: What the user must decide, though the trainer reads the rows as they are meant.
        syntax: What the settings are written in. "sh" is a command's arguments.
        edits: What else to do to the trainer's own example, such as which settings to remove.
        joined: The rows, if the trainer joins them into one text, in which each needs a boundary.
    """

    settings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    joined: TrainingRows | None = None
    syntax: Literal["py", "sh", "yaml"] = "py"
    edits: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The settings, after the edits as comments."""
        return "\n".join([*(f"# {edit}" for edit in self.edits), *self.settings])


def as_flags(flags: dict[str, Any]) -> list[str]:
    """A line for each, quoted for a shell. A list gives several values, or a switch if empty."""
    return _printable(
        [
            shlex.join([f"--{name}", *map(str, value if isinstance(value, list) else [value])])
            for name, value in flags.items()
        ]
    )


def as_words(words: list[str]) -> list[str]:
    """A line for each, quoted for a shell."""
    return _printable(list(map(shlex.quote, words)))


def _printable(lines: list[str]) -> list[str]:
    for line in lines:
        if found := _PRINTED_OTHERWISE.search(line):
            raise JobError(
                f"The output's path holds {found[0]!a}, which cannot be printed for a shell. "
                "Rename the folder."
            )
    return lines


def glob_of(folder: Location, suffix: str) -> str:
    """The pattern for a folder's files with this suffix, in Python's glob and in C's alike."""
    # In C a backslash escapes, also between brackets. In Python it never does.
    return glob.escape(str(folder)).replace("\\", "[\\\\]") + f"/*{suffix}"
