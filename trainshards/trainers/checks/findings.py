"""The result of checking an output for a trainer, and the syntaxes of the printed settings."""

import glob
import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from trainshards.core.errors import JobError
from trainshards.storage.locations import Location

# A command prints these as escapes, and between quotes a shell would take those literally.
_PRINTED_OTHERWISE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

# YAML with a key twice is an error for some readers, and others take the last value in silence.
REPLACE_KEYS = "Remove the example's own entries for the keys below."


class JoinedRows(Protocol):
    """Rows that a trainer joins into one text."""

    def boundary_faults(self, most_pieces: int | None = None) -> list[str]:
        """Gives a fault if nothing would separate one row's document from the next."""


@dataclass
class TrainerCheck:
    """What checking an output for a trainer has found. Only faults fail the check.

    Attributes:
        settings: The lines to merge into the trainer's configuration.
        faults: What the trainer would misread, or could not read.
        notes: What else is worth knowing.
        warnings: What the user must decide, though the trainer reads the rows as they are meant.
        joined: The rows, if the trainer joins them into one text. The caller then looks for
            missing EODs, in as much of the output as it has time to read.
        syntax: What the settings are written in. "sh" is a command's arguments.
        edits: What else to do to the trainer's own example, such as which settings to remove.
        stages: What was found for each stage of a schedule, if those are splits. Each then has
            settings of its own, and there are none here.
    """

    settings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    joined: JoinedRows | None = None
    syntax: Literal["py", "sh", "yaml"] = "py"
    edits: list[str] = field(default_factory=list)
    stages: list["TrainerCheck"] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text to print or save: the edits as comments, and then the settings."""
        if self.stages:
            return "\n\n".join(stage.text for stage in self.stages)
        return "\n".join([*(f"# {edit}" for edit in self.edits), *self.settings])


def as_flags(flags: dict[str, Any]) -> list[str]:
    """Writes each flag as a line for a shell. A list gives several values, or none if empty."""
    lines = []
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        lines.append(shell_line(f"--{name}", *map(str, values)))
    return lines


def shell_line(*words: str) -> str:
    """Quotes words for a shell. Raises JobError if printing the line would change it."""
    line = shlex.join(words)
    if found := _PRINTED_OTHERWISE.search(line):
        raise JobError(
            f"The output's path holds {found[0]!a}, which cannot be printed for a shell. "
            "Rename the folder."
        )
    return line


def as_yaml(config: dict[str, Any]) -> list[str]:
    """Writes nested settings as lines of YAML.

    Each list takes one line, as in the trainers' examples, except for `data_path`, whose items are
    long. PyYAML would need as much code to write that, and the reader does not depend on it.
    """
    lines = []
    for name, value in config.items():
        if isinstance(value, dict):
            lines += [f"{name}:", *(f"  {line}" for line in as_yaml(value))]
        elif name == "data_path" and isinstance(value, list):
            lines += [f"{name}:", *(f"  - {_yaml_value(item)}" for item in value)]
        else:
            lines.append(f"{name}: {value if isinstance(value, bool) else _yaml_value(value)}")
    return lines


def _yaml_value(value: Any) -> str:
    """Writes a value as JSON, which is YAML once the unprintable characters are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def glob_of(folder: Location, suffix: str) -> str:
    """Gives the pattern for a folder's files with this suffix, for Python's glob and C's alike."""
    # In C a backslash escapes, also between brackets. In Python it never does.
    return glob.escape(str(folder)).replace("\\", "[\\\\]") + f"/*{suffix}"
