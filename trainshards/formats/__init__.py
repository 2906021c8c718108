"""The output formats, by the name that `--format` takes."""

from collections.abc import Sequence

from trainshards.errors import UsageError
from trainshards.formats.base import Format
from trainshards.formats.mindrecord import MindRecord
from trainshards.formats.parquet import Parquet

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (MindRecord, Parquet)}


def formats_named(names: str | Sequence[str]) -> tuple[Format, ...]:
    """Takes a list of names, or one string with commas."""
    listed = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    for name in listed or [""]:
        if name not in FORMATS:
            raise UsageError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
    return tuple(FORMATS[name]() for name in dict.fromkeys(listed))
