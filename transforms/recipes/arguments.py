"""Passes the arguments of a recipe's transform on to the dataclasses that check and use them.

A transform spells out its keyword arguments, so that editors and the manual can show them. Its
`__init__` then hands `locals()` to these functions, instead of listing the arguments again.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from trainshards.core.options import Options
from trainshards.inputs.options import globs_of
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.parser import Parser

T = TypeVar("T", bound=Options)


def options_from(kind: type[T], arguments: Mapping[str, Any], **instead: Any) -> T:
    """Makes a `kind` from the arguments that are named like its fields, and from `instead`."""
    names = [field.name for field in dataclasses.fields(kind) if field.name in arguments]
    return kind(**{name: arguments[name] for name in names} | instead)


def record_source(parser: Parser, arguments: Mapping[str, Any], **settings: Any) -> RecordSource:
    """Makes a source from the arguments that every reading transform has, and from `settings`."""
    globs = globs_of(arguments["include"], arguments["exclude"])
    shared = {name: arguments[name] for name in ("encoding", "limit", "keep")}
    return RecordSource(arguments["paths"], parser, globs=globs, **shared, **settings)
