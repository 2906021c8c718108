"""The options of the cleaning steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainshards.core.errors import UsageError
from trainshards.core.options import Options, option

_HEADING = "cleaning"


@dataclass(frozen=True, kw_only=True)
class WhereOptions(Options):
    """Which records to keep, by their fields."""

    heading = _HEADING

    where: str | None = option(
        None,
        "keep only the records for which this holds, such as 'score >= 3'",
        metavar="CONDITION",
    )
    fasttext: Sequence[str] = option(
        (),
        "fastText classifiers, each of which adds fields for --where: NAME is the top label, "
        "NAME_score its probability, and NAME.LABEL that of any label",
        metavar="PATH",
        effect="none",  # their content is part of the fingerprint
    )
    fasttext_names: Sequence[str] = option(
        (),
        "the NAME of each model (default: its file's name up to the first dot)",
        metavar="A,B",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fasttext_names and len(self.fasttext_names) != len(self.fasttext):
            raise UsageError("`fasttext_names` needs one name for each model in `fasttext`")


QUALITY_RULES = ("gopher", "fineweb")


@dataclass(frozen=True, kw_only=True)
class QualityOptions(Options):
    """Which published rules of quality to apply."""

    heading = _HEADING

    quality: Sequence[str] = option(
        (),
        "drop the English documents that break these rules: gopher, fineweb, or both with a comma",
        metavar="RULES",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.quality:
            if name not in QUALITY_RULES:
                raise UsageError(f"`quality` takes {' and '.join(QUALITY_RULES)}, not {name!r}")


@dataclass(frozen=True, kw_only=True)
class DecontaminationOptions(Options):
    """Which benchmarks must stay out of the training data."""

    heading = _HEADING

    decontaminate: Sequence[str] = option(
        (),
        "drop the records that hold an item of these benchmarks",
        metavar="PATH",
        keyword="benchmarks",
    )
    decontaminate_fields: Sequence[str] = option(
        (),
        "the fields that hold an item's text, in the benchmarks that have them "
        "(default: the questions and passages)",
        metavar="FIELD",
        keyword="fields",
    )
    decontaminate_mode: str = option(
        "drop",
        "report keeps all records, and lists those that hold an item in flagged.jsonl",
        choices=("drop", "report"),
        keyword="mode",
    )
    decontaminate_threshold: float = option(
        0.7,
        "the share of an item's words that a record must hold",
        metavar="F",
        at_least=0,
        at_most=1,
        keyword="threshold",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decontaminate_threshold < 0.3:
            raise UsageError("`decontaminate_threshold` must be from 0.3 to 1")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the other options unless there are benchmarks."""
        yield from super().unused()
        for name in () if self.decontaminate else ("fields", "mode", "threshold"):
            yield f"decontaminate_{name}", "without `decontaminate`"


@dataclass(frozen=True, kw_only=True)
class DedupOptions(Options):
    """Which records count as duplicates."""

    heading = _HEADING

    dedup: str = option(
        "none",
        "drop each record that repeats an earlier one; near also drops those that are much alike",
        choices=("none", "exact", "near"),
        keyword="method",
    )
    dedup_threshold: float = option(
        0.8,
        "for --dedup near, the least share of word 5-grams that two records have in common",
        metavar="F",
        at_least=0,
        at_most=1,
        keyword="threshold",
    )
    dedup_against: Sequence[str] = option(
        (),
        "also drop what repeats a record of these outputs, which were made with --dedup",
        metavar="PATH",
        keyword="against",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dedup_threshold < 0.5:
            raise UsageError("`dedup_threshold` must be from 0.5 to 1")
        if self.dedup_against and self.dedup == "none":
            raise UsageError("`dedup_against` needs `dedup=exact` or `dedup=near`")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the threshold unless near duplicates are dropped."""
        yield from super().unused()
        if self.dedup != "near":
            yield "dedup_threshold", "without `dedup=near`"
