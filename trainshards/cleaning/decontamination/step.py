"""The step that drops or flags the records which hold an item of a benchmark."""

from dataclasses import dataclass, field

from trainshards.cleaning.decontamination.suite import Suite
from trainshards.cleaning.filter import Case, Filter, Verdict
from trainshards.cleaning.texts import record_texts
from trainshards.core.arrays import Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.findings import Finding, nearest
from trainshards.core.notices import ItemFound
from trainshards.kernels.overlap import overlaps

RULE = "benchmark_item"
_REASON = "it holds an item of a benchmark"
_NEAR = 0.5  # a borderline record has at least this part of the threshold


@dataclass(frozen=True)
class Decontamination(Filter):
    """Drops each record that holds the share `threshold` of an item, or flags it in a report.

    Attributes:
        benchmarks: The digests of the suite's benchmarks, which stand for it in the fingerprint.
    """

    name = "decontaminate"

    suite: Suite = field(compare=False)
    benchmarks: tuple[str, ...]
    threshold: float
    mode: str
    column: str = "text"

    def judge(self, chunk: Chunk) -> Verdict:
        """A dropped record names the item of which it holds most, and a flagged one names all."""
        tables = self.suite.tables()
        texts = Ragged.from_arrow(record_texts(chunk, self.column, with_system=True))
        # By record, then the likeliest first. A question says more than a passage that many share.
        found = sorted(
            (record, -round(share, 3), len(items), item)
            for record, text, share in overlaps(tables.texts, texts, _NEAR * self.threshold)
            for items in tables.items.views([text])
            for item in items.tolist()
        )
        best: dict[int, tuple[int, float]] = {}
        held: dict[tuple[int, int], float] = {}
        for record, negated, _, item in found:
            best.setdefault(record, (item, -negated))
            if -negated >= self.threshold:
                held.setdefault((record, item), -negated)

        def case(record: int, item: int, share: float) -> Case:
            match = tables.place_of(item)[2]
            return Case(record, _REASON, Finding(RULE, share, self.threshold, match))

        records = {record for record, _ in held}
        kept = [record for record in best if record not in records]
        near = [kept[n] for n in nearest([-best[record][1] for record in kept])]
        reports = self.mode == "report"
        return Verdict(
            dropped=[] if reports else [case(record, *best[record]) for record in sorted(records)],
            flagged=[case(*pair, share) for pair, share in held.items()] if reports else [],
            borderline=[case(record, *best[record]) for record in sorted(near)],
            items=sorted({item for _, item in held}),
        )

    def apply(self, chunk: Chunk, verdict: Verdict) -> Chunk:
        """Also tells the sink of the benchmarks and the items found, for it to count each once."""
        places = map(self.suite.tables().place_of, verdict.items)
        found = (ItemFound(self.benchmarks[index], item, **place) for index, item, place in places)
        return super().apply(chunk, verdict).noting(*self.suite.benchmarks, *found)
