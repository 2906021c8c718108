"""Options, each declared once as a field of a frozen dataclass.

The flag, its help, the template's metadata and the check of an argument all come from that field.
Messages write an option's name in backticks, and the command line turns it into its flag.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from trainshards.core.errors import UsageError, require_at_least

Effect = Literal["rows", "loaders", "none", "unrecorded"]


@dataclass(frozen=True)
class Declaration:
    """All that `option` was told, but for the default."""

    help: str = ""
    metavar: str | None = None
    choices: Sequence[Any] | None = None
    at_least: int | None = None
    at_most: int | None = None
    effect: Effect = "rows"
    alias: str | None = None


def option(default: Any = MISSING, help: str = "", **declared: Any) -> Any:
    """Declares a field of an options dataclass. Without a default, its flag is required.

    Args:
        default: The field's default value.
        help: The text that `--help` shows.
        metavar: The name that `--help` gives the value. A list of floats, or a list whose metavar
            is "PATH", is typed as several words. Any other list is one word with commas, and
            one whose metavar is "FIELD" may be typed in both ways.
        choices: The values that the field may have.
        at_least: The lowest number that is allowed.
        at_most: The highest number that the flag accepts, to catch typing mistakes.
        effect: What a new value means for an output that already exists. With "rows", the default,
            the output is no longer up to date. With "loaders", only the manifest's settings get the
            new value. With "none", they keep the old one. "unrecorded" keeps the value out of the
            manifest, which suits a secret, or a path whose files are compared anyway.
        alias: Another name for the flag, such as one that is a keyword in Python.
    """
    return dataclasses.field(default=default, metadata={"option": Declaration(help, **declared)})


def declaration_of(field: dataclasses.Field[Any]) -> Declaration:
    """A field that was not made by `option` gets an empty one."""
    return field.metadata.get("option", Declaration())


@dataclass(frozen=True)
class Options:
    """Checks its fields against their declarations when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            declared, value = declaration_of(field), getattr(self, field.name)
            if declared.choices and value not in (*declared.choices, field.default):
                raise UsageError(f"{field.name} must be one of {declared.choices}, got {value!r}")
            if declared.at_least is None or value is None:
                continue
            if "float" not in str(field.type):
                require_at_least(declared.at_least, **{field.name: value})
            elif not declared.at_least <= value <= (declared.at_most or value):
                span = f"{declared.at_least} to {declared.at_most}"
                raise UsageError(f"{field.name} must be from {span}, got {value!r}")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields each option that cannot apply beside the others, with the words that say why."""
        return iter(())


def values_of(options: Any, declared_by: type) -> dict[str, Any]:
    """Those of the options that one of their base classes declares, as keyword arguments."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(declared_by)}


def with_flags(text: str, flags: Collection[str]) -> str:
    """Turns `name` into --name, and `name=value` into --name value, where there is such a flag."""

    def spelled(match: re.Match[str]) -> str:
        name, _, value = match[1].partition("=")
        if name not in flags:
            return match[0]
        return f"--{name}" if value in ("", "True") else f"--{name} {value}"

    return re.sub(r"`(\w+(=\w+)?)`", spelled, text)
