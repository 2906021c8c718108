"""The options of the fine-tuning recipe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainshards.core.options import Options, option

_VIRTUAL = ("prefix", "infix")


def _count(meaning: str) -> Any:
    return option(0, meaning, at_least=0, at_most=2**24)


@dataclass(frozen=True, kw_only=True)
class PairOptions(Options):
    """Where a record has its two halves, and what the pairs are for."""

    context_field: str = option("context", "the field that holds the context", metavar="NAME")
    completion_field: str = option(
        "completion", "the field that holds the completion", metavar="NAME"
    )
    ignore_fields: Sequence[str] = option(
        (),
        "fields such as input or system, which look like part of the prompt and are to be left out",
        metavar="A,B",
        effect="none",
    )
    mode: str = option(
        "train",
        "train rejects a pair that leaves nothing to learn; eval keeps it",
        choices=("train", "eval"),
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(Options):
    """Where the context, the completion and the virtual tokens go in a padded row."""

    heading = "padded rows, as LoRA's FT_Dataset gives them"

    max_seq_length: int | None = option(
        None,
        "pad the rows to this length, and write FT_Dataset's columns",
        at_least=1,
        at_most=2**24,
    )
    max_eval_length: int = _count(
        "the number of tokens that the column query leaves for generating"
    )
    joint_lm: bool = option(False, "train on the context too")
    prefix_len: int = _count("the number of virtual tokens before the context")
    infix_len: int = _count("the number of virtual tokens after the context")
    prefix_cursor: int = option(
        1_000_000, "the first virtual id of the prefix", at_least=0, at_most=2**62
    )
    infix_cursor: int = option(
        2_000_000, "the first virtual id of the infix", at_least=0, at_most=2**62
    )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the cursor of a prefix or an infix that has no tokens."""
        yield from super().unused()
        if not self.prefix_len:
            yield "prefix_cursor", "without `prefix_len`"
        if not self.infix_len:
            yield "infix_cursor", "without `infix_len`"


def virtual_ids(settings: Mapping[str, Any]) -> list[range]:
    """Gives the ranges of virtual ids, beyond the vocabulary, that a manifest's settings imply."""
    spans = [(settings.get(f"{kind}_cursor"), settings.get(f"{kind}_len")) for kind in _VIRTUAL]
    # A pipeline of the user's own may record anything under these names.
    return [range(first, first + size) for first, size in spans if type(first) is type(size) is int]
