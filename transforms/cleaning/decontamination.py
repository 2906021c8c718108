"""The transform that keeps benchmarks out of the training data."""

from collections.abc import Sequence
from dataclasses import replace

from trainshards.cleaning.decontamination.step import Decontamination
from trainshards.cleaning.decontamination.suite import read_suite
from trainshards.cleaning.options import DecontaminationOptions
from trainshards.core.options import options_from
from trainshards.sink.target import Target
from trainshards.storage.listing import Paths, as_patterns
from transforms.base import StepTransform


class Decontaminate(StepTransform):
    """Drops each record that holds an item of a benchmark, in its text or in any of its turns.

    The benchmarks are read when the step is made, so the workers need not reach them. The manifest
    gives each one's share of items that were found.

    Args:
        benchmarks: Their files, folders or globs, as they are published.
        fields: The fields that hold an item's text. A benchmark that has none of them is searched
            by its questions and passages.
        mode: "report" keeps all records, and lists those with an item in `flagged.jsonl`.
        threshold: The share of an item's words that a record must hold.
        column: The column that holds the text, unless the records are conversations.
    """

    def __init__(
        self,
        benchmarks: Paths,
        *,
        fields: Sequence[str] = (),
        mode: str = DecontaminationOptions.decontaminate_mode,
        threshold: float = DecontaminationOptions.decontaminate_threshold,
        column: str = "text",
    ) -> None:
        benchmarks, fields = (
            as_patterns(benchmarks),
            [fields] if isinstance(fields, str) else fields,
        )
        options_from(DecontaminationOptions, locals())  # which checks them
        suite = read_suite(benchmarks, fields)
        digests = tuple(one.digest for one in suite.benchmarks)
        super().__init__(Decontamination(suite, digests, threshold, mode, column))
        self.notices = suite.notices

    def staged_for(self, work: Decontamination, targets: Sequence[Target]) -> Decontamination:
        """Puts the index into the work folder, since it may be too large for the graph."""
        return replace(work, suite=work.suite.staged_for(targets))
