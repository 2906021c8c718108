"""The options of the sink."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass
from typing import Any

from trainshards.core.errors import UsageError
from trainshards.core.options import Options, option
from trainshards.formats import FORMATS


def format_option(default: str | tuple[()] | None = None) -> Any:
    """Declares `format`, whose default differs by job."""
    meaning = f"the formats to write, separated by commas: {', '.join(FORMATS)}"
    names = (default,) if isinstance(default, str) else default
    return option(MISSING if names is None else names, meaning, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class ShardOptions(Options):
    """How the rows are divided among shards, and in which formats."""

    heading = "input and output"

    format: Sequence[str] = format_option()
    megatron_dtype: str = option(
        "auto",
        "the integer type of Megatron's files; auto chooses it from the ids",
        choices=("auto", "uint16", "int32", "int64"),
    )
    num_shards: int | None = option(
        None, "the number of shards in each split (default: chosen from its size)", at_least=1
    )
    shuffle: bool = option(
        False, "shuffle the rows of each split, which otherwise keep their order"
    )
    seed: int | None = option(None, "the seed of the shuffle", at_least=0)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `megatron_dtype` unless Megatron is among the formats."""
        yield from super().unused()
        if "megatron" not in (self.format or ()):
            yield "megatron_dtype", "without `format=megatron`"


@dataclass(frozen=True, kw_only=True)
class Permissions(Options):
    """What a run may do. None of them changes how a record becomes rows."""

    heading = "running (Beam's other options pass through)"

    max_reject_fraction: float = option(
        0.01,
        "fail if more than this share of the records is rejected; 0 allows none",
        metavar="F",
        at_least=0,
        at_most=1,
        effect="unrecorded",
    )
    max_drop_fraction: float = option(
        0.5,
        "fail if one cleaning step drops more than this share of a source's records; 1 allows all",
        metavar="F",
        at_least=0,
        at_most=1,
        effect="unrecorded",
    )
    max_unknown_fraction: float = option(
        0.02,
        "fail if the tokenizer turns more than this share of the text into [UNK], or drops it",
        metavar="F",
        at_least=0,
        at_most=1,
        effect="unrecorded",
    )
    overwrite: bool = option(
        False, "replace a finished output that another command made", effect="unrecorded"
    )
    append: bool = option(
        False, "add only the input files that a finished output lacks", effect="unrecorded"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.append and self.overwrite:
            raise UsageError("`append` keeps what `overwrite` would replace, so choose one")
