"""The file formats. Each module or folder here that defines a named `Format` adds one."""

from collections.abc import Sequence

from trainshards.core.errors import JobError, UsageError
from trainshards.formats.base import Format
from trainshards.formats.megatron import Megatron
from trainshards.formats.plugins import check_declared
from trainshards.formats.registry import Registry

FORMATS: Registry[Format] = Registry(
    __name__,
    Format,  # type: ignore[type-abstract]
    # From the fastest to the slowest at giving single rows. Any other counts as slower still.
    order=(
        *("bin", "megatron", "nanogpt", "llmc", "olmo", "mindrecord", "tfrecord", "lmdb"),
        *("codegeex", "arrow", "parquet", "jsonl"),
    ),
    reserved=("csv", "records", "references", "tokenizer"),  # an input, and an output's folders
    check=check_declared,
)


def format_named(name: str) -> Format:
    """Gives the format of this name, such as "parquet".

    Raises:
        JobError: The format is a plug-in's, and that is not installed or cannot be loaded.
    """
    if name not in FORMATS:
        raise JobError(
            f"The format {name!r} needs a plug-in that is not installed here.\nInstall the package "
            f"that declares {name!r} among the entry points of {__name__}, on workers too."
        )
    return FORMATS.built_in.get(name) or FORMATS[name]


def formats_named(names: str | Sequence[str], megatron_dtype: str = "auto") -> tuple[Format, ...]:
    """Gives the formats that a user chose to write, as a list or as one string with commas."""
    if isinstance(names, str):
        names = names.split(",")
    chosen = {}
    for name in map(str.strip, names or [""]):
        if name not in FORMATS:
            raise UsageError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
        chosen[name] = FORMATS[name]
    if Megatron.name in chosen:
        chosen[Megatron.name] = Megatron(megatron_dtype)
    return tuple(chosen.values())
