"""Options, each declared once as a field of a frozen dataclass.

The flag, its help, the template's metadata and the check of an argument all come from that field.
Messages write an option's name in backticks, and the command line turns it into its flag.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Literal, TypeVar

from trainshards.core.errors import UsageError, require_at_least

Effect = Literal["rows", "loaders", "none", "unrecorded"]
T = TypeVar("T", bound="Options")


@dataclass(frozen=True)
class Declaration:
    """The arguments of `option` other than the default, which it keeps in a field's metadata."""

    help: str = ""
    metavar: str | None = None
    choices: Sequence[Any] | None = None
    at_least: int | None = None
    at_most: int | None = None
    effect: Effect = "rows"
    alias: str | None = None
    keyword: str | None = None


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
        keyword: The name of the transform's argument that takes the value, if it is not the
            field's own name. `JobOptions.keywords_of` goes by it.
    """
    return dataclasses.field(default=default, metadata={"option": Declaration(help, **declared)})


def declaration_of(field: dataclasses.Field[Any]) -> Declaration:
    """Gives what `option` declared about a field, or the defaults if it is a plain field."""
    return field.metadata.get("option", Declaration())


@dataclass(frozen=True)
class Options:
    """A group of options. It checks each field's choices and bounds when it is made."""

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
        """Yields the options that have no effect, given the values of the others.

        Each name comes with words that complete "It has no effect ...". A job warns if such a flag
        is typed, and leaves it out of the fingerprint. Subclasses add to what their bases yield.
        """
        return iter(())


def values_of(options: Any, declared_by: type) -> dict[str, Any]:
    """Gives the values of the fields that one base class of `options` has, by their names."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(declared_by)}


def keyword_of(field: dataclasses.Field[Any]) -> str:
    """Names the argument by which a transform takes an option."""
    return declaration_of(field).keyword or field.name


def options_from(kind: type[T], arguments: Mapping[str, Any], **instead: Any) -> T:
    """Makes a `kind` from those of a transform's arguments that are its fields, and from `instead`.

    A transform spells out its keyword arguments, so that editors and the manual can show them. Its
    `__init__` then hands `locals()` to this function, instead of listing the arguments again.
    """
    keywords = {field.name: keyword_of(field) for field in dataclasses.fields(kind)}
    given = {name: arguments[word] for name, word in keywords.items() if word in arguments}
    return kind(**given | instead)


def with_flags(text: str, flags: Collection[str]) -> str:
    """Turns `name` into --name, and `name=value` into --name value, where there is such a flag."""

    def spelled(match: re.Match[str]) -> str:
        name, _, value = match[1].partition("=")
        if name not in flags:
            return match[0]
        return f"--{name}" if value in ("", "True") else f"--{name} {value}"

    return re.sub(r"`(\w+(=\w+)?)`", spelled, text)
