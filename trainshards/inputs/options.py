"""The options of the sources that several jobs share."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainshards.core.options import Options, option
from trainshards.storage.listing import Globs


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """Which of the files in the input are read."""

    heading = "input and output"

    include: Sequence[str] = option(
        (),
        "read only the files or folders that match, of whatever kind, such as '*.jsonl'",
        metavar="GLOB",
        effect="none",
    )
    exclude: Sequence[str] = option(
        (), "leave out the files or folders that match", metavar="GLOB", effect="none"
    )


@dataclass(frozen=True, kw_only=True)
class FileOptions(SearchOptions):
    """Which files are read, and how their bytes become text."""

    heading = "input and output"

    encoding: str | None = option(
        None,
        "the encoding of text, JSON and CSV without a byte order mark, such as gbk or cp1252 "
        "(default: utf-8)",
        metavar="NAME",
    )


def globs_of(include: str | Sequence[str], exclude: str | Sequence[str]) -> Globs:
    """Makes Globs from a source's `include` and `exclude`, each of which is one glob or a list."""
    return Globs(*((one,) if isinstance(one, str) else tuple(one) for one in (include, exclude)))


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """What a document is, in the files that are read."""

    heading = "text input"

    text_field: str = option("text", "the field of a record that holds the text", metavar="NAME")
    documents: str = option(
        "auto",
        "what a document is. auto: a record of JSON, CSV, Parquet or Arrow, or else a whole file; "
        "files: always a whole text file; lines: a record, or else a line of a text file",
        choices=("auto", "files", "lines"),
    )


@dataclass(frozen=True, kw_only=True)
class LossMaskOption(Options):
    """Whether the loss mask of an LMDB's records is read along with their ids."""

    heading = "LMDB input"

    keep_loss_mask: bool = option(
        False, "read the mask of (ids, mask) records into the column loss_mask"
    )


@dataclass(frozen=True, kw_only=True)
class LMDBOptions(LossMaskOption):
    """Where a record of LMDB has its ids."""

    heading = "LMDB input"

    ids_field: str = option(
        "input_ids", "the field that holds the ids, where a record is a dict", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class ColumnsOption(Options):
    """Which columns are read, of input that has columns."""

    columns: Sequence[str] | None = option(
        None, "read only these columns (default: all)", metavar="A,B"
    )
