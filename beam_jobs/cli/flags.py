"""Flags from the fields of options dataclasses."""

import argparse
import dataclasses
import difflib
import inspect
import math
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


class _Joining(argparse.Action):
    """Each word is a list already."""

    def __call__(self, _: Any, flags: argparse.Namespace, words: Any, __: Any = None) -> None:
        setattr(flags, self.dest, [value for word in words for value in word])


class _Gathering(argparse.Action):
    """Each word is a list, and a flag that is repeated adds to what it has."""

    def __call__(self, _: Any, flags: argparse.Namespace, words: Any, __: Any = None) -> None:
        earlier = getattr(flags, self.dest, [])
        setattr(flags, self.dest, [*earlier, *(value for word in words for value in word)])


def add_flags(
    parser: Parser, options: type, aliases: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Adds a flag for each field, under the `heading` of the class that declares it.

    A flag that is not given stays out of the result, so that it can be told from its default.
    """
    kinds, groups = typing.get_type_hints(options), {}
    declarers = {field: _declarer(options, field.name) for field in dataclasses.fields(options)}
    for field in sorted(declarers, key=lambda field: options.__mro__.index(declarers[field])):
        if f"--{field.name}" in parser._option_string_actions:  # one flag then serves both
            continue
        heading = vars(declarers[field]).get("heading", "this job")
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        names = (field.name, declaration_of(field).alias, *(aliases or {}).get(field.name, ()))
        spellings = [f"--{name}" for name in names if name]
        flag = _flag(field, kinds[field.name])
        groups[heading].add_argument(*spellings, default=argparse.SUPPRESS, **flag)


def _declarer(options: type, name: str) -> type:
    return next(one for one in reversed(options.__mro__) if name in inspect.get_annotations(one))


def _flag(field: dataclasses.Field[Any], kind: Any) -> dict[str, Any]:
    declared, default = declaration_of(field), field.default
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = next(one for one in typing.get_args(kind) if one is not type(None))
    meaning = declared.help
    if (
        default not in (dataclasses.MISSING, None, ())
        and default is not False
        and "default" not in meaning
    ):
        meaning += (
            f" (default: {','.join(map(str, default)) if type(default) is tuple else default})"
        )
    flag: dict[str, Any] = {"help": meaning.strip().replace("%", "%%")}
    if kind is bool:
        return flag | {"action": "store_true"}
    flag["required"] = default is field.default_factory is dataclasses.MISSING
    if typing.get_origin(kind) is typing.Literal:
        return flag | {"type": type(typing.get_args(kind)[0]), "choices": typing.get_args(kind)}
    if declared.choices:
        return flag | {"type": kind, "choices": declared.choices}
    flag["metavar"] = declared.metavar or ("N" if kind in (int, float) else None)
    if (typing.get_origin(kind) or kind) in (Sequence, list, tuple):
        if declared.metavar in ("PATH", "GLOB"):
            return flag | {"nargs": "+", "action": "extend"}
        if declared.metavar == "FIELD":
            return flag | {"type": _with_commas(str), "nargs": "+", "action": _Gathering}
        element = (*typing.get_args(kind), str)[0]
        spaced = {"nargs": "+", "action": _Joining} if element is float else {}
        return flag | {"type": _with_commas(element), **spaced}
    if kind is int:
        least = -(2**63) if declared.at_least is None else declared.at_least
        return flag | {"type": whole_number(least, declared.at_most or 2**63 - 1)}
    return flag | {
        "type": fraction
        if kind is float and (declared.at_least, declared.at_most) == (0, 1)
        else kind
    }


def whole_number(minimum: int, maximum: int = 2**63 - 1) -> Callable[[str], int]:
    """The type of a flag that takes one."""

    def parse(text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}") from None
        if not minimum <= number <= maximum:
            bound = f"at least {minimum}" if number < minimum else f"at most {maximum:,}"
            raise argparse.ArgumentTypeError(f"must be {bound}, got {text}")
        return number

    return parse


def fraction(text: str) -> float:
    """The type of a flag that takes a number from 0 to 1."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return number


def _with_commas(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def values(text: str) -> list[Any]:
        return [kind(word.strip()) for word in text.split(",")]

    return values


def parse_flags(parser: Parser, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags that were given, and the arguments that the parser does not know.

    Dataflow's launcher passes `--shuffle=true`, and transformers' scripts `--switch True`.
    """
    switches = {
        name: action.dest
        for name, action in parser._option_string_actions.items()
        if action.const is True
    }
    plain, turned_off = list[str](), dict[str, bool]()
    for argument in arguments:
        name, _, value = argument.partition("=")
        value = {"1": "true", "0": "false"}.get(value, value)
        if plain and plain[-1] in switches and argument.lower() in ("true", "false"):
            name, value = plain.pop(), argument
        if name not in switches or value.lower() not in ("true", "false"):
            plain.append(argument)
        elif value.lower() == "true":
            plain.append(name)
        else:
            turned_off[switches[name]] = False
    given, unknown = parser.parse_known_args(plain)
    return turned_off | vars(given), unknown


def refuse_unknown(arguments: Sequence[str], parsers: Iterable[argparse.ArgumentParser]) -> None:
    """Raises for the first of the arguments, if there is one, and suggests the nearest flag."""
    if not arguments:
        return
    name = arguments[0].partition("=")[0]
    if not name.startswith("-"):
        raise UsageError(f"{name!r} belongs to no flag")
    for parser in parsers:
        known = list(parser._option_string_actions)
        if (negated := re.sub(r"^--no[_-]?", "--", name)) in known:
            raise UsageError(f"there is no flag {name}. Did you mean {negated}=false?")
        longer = [
            flag for flag in known if flag.startswith(name.replace("-", "_").replace("__", "--"))
        ]
        if nearest := longer or difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            raise UsageError(f"there is no flag {name}. Did you mean {nearest[0]}?")
    raise UsageError(f"there is no flag {name}")
