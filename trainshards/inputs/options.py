"""The options of the sources that several jobs share."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainshards.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """What a document is, in the files that are read."""

    heading = "text input"

    text_field: str = option("text", "the field with the text, in JSON and Parquet", metavar="NAME")
    documents: str = option(
        "auto",
        "auto: JSON and Parquet hold records, and any other file is one document; "
        "files: JSON files are documents too; lines: a line of a text file is a document",
        choices=("auto", "files", "lines"),
    )


@dataclass(frozen=True, kw_only=True)
class LossMaskOption(Options):
    """For the jobs that read LMDB."""

    heading = "LMDB input"

    keep_loss_mask: bool = option(False, "also read the mask of (ids, loss_mask) records")


@dataclass(frozen=True, kw_only=True)
class LMDBOptions(LossMaskOption):
    """Where a record of LMDB has its ids."""

    heading = "LMDB input"

    ids_field: str = option(
        "input_ids", "where records are dicts, the field with the ids", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class ColumnsOption(Options):
    """Input that has columns."""

    columns: Sequence[str] | None = option(None, "read only these (default: all)", metavar="A,B")
