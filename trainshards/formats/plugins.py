"""Holds a plug-in's format to what `Format` and `Reader` ask of it.

Unchecked, its mistakes would show much later, and mostly look like damaged data.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.columns import Column
from trainshards.core.errors import JobError
from trainshards.formats.base import Format, Reader, Shard
from trainshards.storage.decoding import HEAD_BYTES
from trainshards.storage.files import InputFile


def is_plug_in(format: Format) -> bool:
    """Whether another package defines the format."""
    return not type(format).__module__.startswith("trainshards.")


def check_declared(format: Format) -> None:
    """Raises an error for a format that would upset the search among other formats' files."""
    if isinstance(format.suffixes, str):
        raise TypeError("its `suffixes` is a string, and not a tuple of them")
    if format.recognizes(b"\xffThe start of a file that is in no format."):
        raise ValueError("its `recognizes` takes files that are not its own")


def check_written(format: Format, folder: Path, shard: Shard, rows: int | None) -> None:
    """Raises JobError unless a plug-in reads back the rows that it has just written to `folder`."""
    if not is_plug_in(format):
        return
    names, columns = list(storage.files_under(folder)), shard.stats.columns
    try:
        problem = _fault_of_files(format, folder, names, shard.stem)
        if not problem:
            reader = format.open([folder / name for name in names], columns)
            problem = fault_of_reader(reader, rows, columns)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        problem = f"reading what it has just written raises {type(error).__name__}"
        raise mistake(format, problem) from error
    if problem:
        raise mistake(format, problem)


def fault_of_reader(reader: Any, rows: int | None, columns: Sequence[Column] | None) -> str | None:
    """Tries what `open` gave, and says what is wrong. The rows and columns are those written."""
    if not (isinstance(reader, Reader) and hasattr(reader, "rows")):
        return "`open` must give a Reader, with `Reader.rows` set"
    if rows not in (None, reader.rows):
        return f"it was given {rows:,} rows to write, and its reader finds {reader.rows:,}"
    if np.shape(reader.sizes()) != (reader.rows,):
        return "`sizes` must give an array with a number for each row"
    if not reader.rows:
        return None
    table = reader.take(np.array([reader.rows - 1, 0, 0]))
    if not isinstance(table, pa.Table) or table.num_rows != 3:
        return "`take` must give an Arrow table with a row for each index, even one that repeats"
    lacking = [column.name for column in columns or () if column.name not in table.column_names]
    return f"`take` gives no column {lacking[0]!r}, which was written" if lacking else None


def mistake(format: Format, problem: str) -> JobError:
    """Makes the error that names the plug-in and its mistake."""
    owner = f"{type(format).__module__}.{type(format).__name__}"
    return JobError(
        f"The plug-in {owner} has a mistake in its format {format.name!r}: {problem}.\n"
        "Mend or upgrade that plug-in."
    )


def _fault_of_files(format: Format, folder: Path, names: list[str], stem: str) -> str | None:
    """Says why a shard's files would replace another's, or not be found without a manifest."""
    if not names or not all(name.startswith(stem) for name in names):
        return f"`write` must make files whose names start with `shard.stem`, and made {names}"
    if type(format).recognizes is Format.recognizes:  # it is read only by a manifest
        return None
    if len(names) > 1 and not set(names) <= {stem + suffix for suffix in format.suffixes}:
        return "`write` made several files, so `suffixes` must list their extensions"
    if not any(format.recognizes(InputFile.at(folder / name).head(HEAD_BYTES)) for name in names):
        return "`recognizes` does not know the file that `write` made"
    return None
