"""Makes argparse's flags from the fields of options dataclasses."""

import argparse
import dataclasses
import difflib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from trainshards.core.errors import UsageError
from trainshards.core.options import declaration_of


class Parser(argparse.ArgumentParser):
    """Raises UsageError instead of ending the process, and takes no abbreviations."""

    def __init__(self, program: str, description: str, examples: str, operand: str = "") -> None:
        super().__init__(
            prog=program,
            usage=" ".join(f"%(prog)s {operand} [flags]".split()),
            description=description,
            epilog=f"examples:\n{examples}" if examples else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        """Raises UsageError, where argparse would print the usage and exit."""
        raise UsageError(message)


def add_flags(
    parser: Parser, options: type, aliases: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Adds a flag for each field, under the `heading` of the class that declares it.

    A flag that is not given stays out of the result, so that it can be told from its default.
    """
    kinds, groups = typing.get_type_hints(options), {}
    declarers = {field: _declarer(options, field.name) for field in dataclasses.fields(options)}
    for field in sorted(declarers, key=lambda field: options.__mro__.index(declarers[field])):
        # A user's own field may have the name of a shared flag, which then sets both.
        if f"--{field.name}" in parser._option_string_actions:
            continue
        heading = vars(declarers[field]).get("heading", "this job")
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        names = (field.name, declaration_of(field).alias, *(aliases or {}).get(field.name, ()))
        spellings = [f"--{name}" for name in names if name]
        flag = _flag(field, kinds[field.name])
        groups[heading].add_argument(*spellings, default=argparse.SUPPRESS, **flag)


def _declarer(options: type, name: str) -> type:
    """Finds the base class that first declared a field, which a subclass may declare again."""
    return next(one for one in reversed(options.__mro__) if name in inspect.get_annotations(one))


def _flag(field: dataclasses.Field[Any], kind: Any) -> dict[str, Any]:
    """Gives the arguments of `add_argument` for a field with this type."""
    declared, default = declaration_of(field), field.default
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = next(one for one in typing.get_args(kind) if one is not type(None))
    meaning = declared.help
    is_unset = default is False or default in (dataclasses.MISSING, None, ())
    if not is_unset and "default" not in meaning:
        shown = ",".join(map(str, default)) if type(default) is tuple else default
        meaning += f" (default: {shown})"
    flag: dict[str, Any] = {"help": meaning.strip().replace("%", "%%")}
    if kind is bool:
        # Dataflow's launcher passes `--shuffle=true`, and transformers' scripts `--switch True`.
        return flag | {"nargs": "?", "const": True, "type": _boolean, "metavar": "BOOL"}
    flag["required"] = default is field.default_factory is dataclasses.MISSING
    if typing.get_origin(kind) is typing.Literal:
        return flag | {"type": type(typing.get_args(kind)[0]), "choices": typing.get_args(kind)}
    if declared.choices:
        return flag | {"type": kind, "choices": declared.choices}
    flag["metavar"] = declared.metavar or ("N" if kind in (int, float) else None)
    if declared.metavar == "CONDITION":
        return flag | {"action": _Both}
    if (typing.get_origin(kind) or kind) in (Sequence, list, tuple):
        return flag | _list_flag((*typing.get_args(kind), str)[0], declared.metavar)
    if kind is int or (kind is float and (declared.at_least, declared.at_most) == (0, 1)):
        least = -(2**63) if declared.at_least is None else declared.at_least
        kind = bounded(kind, least, declared.at_most)
    return flag | {"type": kind}


class _Both(argparse.Action):
    """Joins the conditions of a repeated flag, of which argparse would keep only the last."""

    def __call__(self, _: Any, given: argparse.Namespace, value: Any, __: Any = None) -> None:
        earlier = getattr(given, self.dest, None)
        setattr(given, self.dest, value if earlier is None else f"({earlier}) and ({value})")


def _list_flag(kind: Callable[[str], Any], metavar: str | None) -> dict[str, Any]:
    """Decides whether a list is typed as several words, as one with commas, or in both ways."""

    may_be_none = kind == float | None
    kind = float if may_be_none else kind

    def values(text: str) -> list[Any]:
        words = map(str.strip, text.split(","))
        return [None if may_be_none and word == "-" else kind(word) for word in words]

    values.gives_a_list = True  # type: ignore[attr-defined]
    if metavar in ("PATH", "GLOB"):  # which may hold commas
        return {"nargs": "+", "action": "extend"}
    if metavar == "FIELD":
        return {"nargs": "+", "action": "extend", "type": values}
    return {"nargs": "+" if kind is float else None, "type": values}


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in ("true", "1")


def bounded(kind: Callable[[str], Any], least: int, most: int | None = None) -> Any:
    """Makes the argparse type of an int or a float that must lie within bounds."""
    most = most or 2**63 - 1

    def number(text: str) -> Any:
        value = kind(text)
        if kind is int and value < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}, got {text}")
        return value

    return number


def parse_flags(parser: Parser, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags that were given, and the arguments that the parser does not know."""
    flags, unknown = parser.parse_known_args(arguments)
    given = vars(flags)
    for action in parser._actions:
        # Where each of several words may hold commas, argparse gives a list for each word.
        if action.nargs == "+" and action.type and action.dest in given:
            given[action.dest] = [value for word in given[action.dest] for value in word]
    return given, unknown


def refuse_unknown(arguments: Sequence[str], parsers: Iterable[argparse.ArgumentParser]) -> None:
    """Raises UsageError for the first of the arguments, if any, and suggests the nearest flag."""
    if not arguments:
        return
    name = arguments[0].partition("=")[0]
    if not name.startswith("-"):
        raise UsageError(f"{name!r} belongs to no flag")
    for parser in parsers:
        known = parser._option_string_actions
        # The nearest flag to absl's `--nodo_lower_case` would mean the opposite.
        if (negated := re.sub(r"^--no[_-]?", "--", name)) in known:
            raise UsageError(f"there is no flag {name}. Did you mean {negated}=false?")
        if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            raise UsageError(f"there is no flag {name}. Did you mean {nearest[0]}?")
    raise UsageError(f"there is no flag {name}")
