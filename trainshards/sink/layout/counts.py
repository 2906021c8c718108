"""Sorts the sum of the chunks' counts into those that the manifest lists."""

from collections import Counter
from collections.abc import Mapping

from trainshards.core.chunk import CountKey, OwnedCount
from trainshards.core.rows import DICTS_IN, DICTS_OUT, READ_BEFORE_DICTS

_BETWEEN_ADAPTERS = "between ChunksToDicts and DictsToChunks"


Named = dict[str, dict[str, int]]


def sort_counts(summed: Mapping[CountKey, int], rows: int) -> tuple[dict[str, int], Named, Named]:
    """Returns the counts of the whole, of each of the user's steps, and of a mixture's sources."""
    totals = Counter(records_read=0, records_rejected=0, records_filtered=0, rows_written=rows)
    owned: dict[str, Named] = {"step": {}, "source": {}}
    for key, count in summed.items():
        if isinstance(key, OwnedCount):
            owned[key.kind].setdefault(key.owner, {})[key.name] = count
        else:
            totals[key] += count
    # A row that left as a dict and came back is not a new record. One that stayed away is filtered.
    left, came = totals.pop(DICTS_OUT, 0), totals.pop(DICTS_IN, 0)
    totals["records_read"] += totals.pop(READ_BEFORE_DICTS, 0) - came
    if left > came:
        totals["records_filtered"] += left - came
        owned["step"][_BETWEEN_ADAPTERS] = {"records_filtered": left - came}
    return dict(totals), owned["step"], owned["source"]
