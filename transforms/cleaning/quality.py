"""The transform that applies the published rules of quality."""

from collections.abc import Sequence
from dataclasses import replace

from trainshards.cleaning.options import QUALITY_RULES, QualityOptions
from trainshards.cleaning.quality.step import Quality
from trainshards.core.errors import UsageError
from transforms.base import PlannedStep, StepTransform


class FilterByQuality(StepTransform):
    """Drops the documents that break Gopher's or FineWeb's rules, and lists each with its rule.

    The rules were made for English web pages. Code is kept, and text in other languages is judged
    only by how its lines repeat. A conversation is dropped only if an answer is stuck in a loop.

    Args:
        rules: "gopher", "fineweb", or a list of both.
        column: The column that holds a document's text.
    """

    def __init__(self, rules: str | Sequence[str], *, column: str = "text") -> None:
        names = QualityOptions(
            quality=rules.split(",") if isinstance(rules, str) else rules
        ).quality
        if not names:
            raise UsageError(f"FilterByQuality needs at least one of {QUALITY_RULES}")
        super().__init__(Quality(tuple(name for name in QUALITY_RULES if name in names), column))

    def work_at(self, node: PlannedStep) -> Quality:
        """Tells the step if its sources read source code."""
        flags = [getattr(one.transform.source, "source_code", False) for one in node.sources]
        work: Quality = replace(self.work, source_code=bool(flags) and all(flags))
        return work
