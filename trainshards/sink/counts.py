"""Sorts the sum of the chunks' counts into those that the manifest lists."""

from collections import Counter
from collections.abc import Mapping

from trainshards.core.chunk import OF_SOURCE, UNUSED_FIELD, step_count
from trainshards.core.rows import DICTS_IN, DICTS_OUT, READ_BEFORE_DICTS

_BETWEEN_ADAPTERS = "between ChunksToDicts and DictsToChunks"


Named = dict[str, dict[str, int]]


def sort_counts(summed: Mapping[str, int], rows: int) -> tuple[dict[str, int], Named, Named]:
    """Returns the counts of the whole, of each of the user's steps, and of a mixture's sources."""
    totals = Counter(records_read=0, records_rejected=0, records_filtered=0, rows_written=rows)
    totals.update(summed)
    # A row that left as a dict and came back is not a new record. One that stayed away is filtered.
    left, came = totals.pop(DICTS_OUT, 0), totals.pop(DICTS_IN, 0)
    totals["records_read"] += totals.pop(READ_BEFORE_DICTS, 0) - came
    if left > came:
        totals["records_filtered"] += left - came
        totals[step_count(_BETWEEN_ADAPTERS, "records_filtered")] = left - came
    by_source, by_step = _take_named(totals, OF_SOURCE), _take_named(totals, "@")
    return dict(totals), by_step, by_source


def _take_named(totals: Counter[str], mark: str) -> Named:
    named: Named = {}
    for key in [key for key in totals if mark in key and not key.startswith(UNUSED_FIELD)]:
        name, _, owner = key.partition(mark)
        named.setdefault(owner, {})[name] = totals.pop(key)
    return named
