"""A cleaning step whose verdict on a record is written in its text, as in "0.25 any words"."""

import heapq
from dataclasses import dataclass

from trainshards.cleaning.filter import Case, Filter, Verdict
from trainshards.cleaning.texts import record_texts
from trainshards.core.findings import MOST_CASES, Finding
from transforms.base import StepTransform


@dataclass(frozen=True)
class Least(Filter):
    """Drops the records whose number is under `least`, or NaN. It flags those over 0.9 twice."""

    least: float
    name: str = "least"

    def judge(self, chunk):
        values = [float(text.split()[0]) for text in record_texts(chunk).to_pylist()]
        cases = [
            Case(n, "its number is low", Finding("low" if v == v else "nan", v, self.least))
            for n, v in enumerate(values)
        ]
        kept = [case for case in cases if case.finding.value >= self.least]
        high = [Case(n, "high", Finding("high", v, 0.9)) for n, v in enumerate(values) if v > 0.9]
        return Verdict(
            dropped=[case for case in cases if not case.finding.value >= self.least],
            flagged=high * 2,
            borderline=heapq.nsmallest(MOST_CASES, kept, key=lambda case: case.finding.value),
        )


class AtLeast(StepTransform):
    def __init__(self, least, name="least"):
        super().__init__(Least(least, name))

    def default_label(self):
        return repr(self.work)
