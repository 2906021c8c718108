"""The output formats, by the name that `format` takes."""

from collections.abc import Sequence

from trainshards.core.errors import UsageError
from trainshards.formats.arrow import Arrow
from trainshards.formats.base import Format
from trainshards.formats.bin import Bin
from trainshards.formats.jsonl import JsonLines
from trainshards.formats.lmdb import LMDB, CodeGeeX
from trainshards.formats.megatron import Megatron
from trainshards.formats.mindrecord import MindRecord
from trainshards.formats.olmo import Olmo
from trainshards.formats.parquet import Parquet
from trainshards.formats.streams import LlmC, NanoGPT
from trainshards.formats.tfrecord import TFRecord

# From the fastest to the slowest at giving single rows.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(Bin(), Megatron(), NanoGPT(), LlmC(), Olmo(), MindRecord(), TFRecord(), LMDB()),
        *(CodeGeeX(), Arrow(), Parquet(), JsonLines()),
    )
}


def formats_named(names: str | Sequence[str], megatron_dtype: str = "auto") -> tuple[Format, ...]:
    """Takes a list of names, or one string with commas."""
    listed = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    for name in listed or [""]:
        if name not in FORMATS:
            raise UsageError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
    formats = FORMATS | {"megatron": Megatron(megatron_dtype)}
    return tuple(formats[name] for name in dict.fromkeys(listed))
