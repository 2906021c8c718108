"""What a check for a trainer finds."""

import shlex
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainerCheck:
    """Lines to print. Only faults fail the check.

    Attributes:
        warnings: Where the trainer treats the rows otherwise than the job meant, or may.
    """

    settings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def as_flags(flags: dict[str, Any]) -> list[str]:
    """A line for each, quoted for a shell. A list gives several values, or a switch if empty."""
    return [
        shlex.join([f"--{name}", *map(str, value if isinstance(value, list) else [value])])
        for name, value in flags.items()
    ]
