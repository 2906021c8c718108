"""Notes in a chunk how many records each step gets, from which the sink makes the funnel."""

from collections import Counter
from dataclasses import replace

import numpy as np

from trainshards.core.chunk import Chunk, Places

READ = "read"
"""The name of the source where it counts as a step."""


def as_read(chunk: Chunk) -> Chunk:
    """Notes how many records each file has given, before any step has taken some."""
    if len(chunk.places.origins) == 1:
        read = Counter({chunk.places.origins[0].path: chunk.counts["records_read"]})
    else:
        read = _records_by_file(chunk.places)
        read.update(entry.source for entry in (*chunk.rejects, *chunk.dropped))
    return replace(chunk, reached={READ: read})


def reaching(chunk: Chunk, step: str) -> Chunk:
    """Notes the records that a cleaning step gets. Two steps of one name count as one."""
    if step in chunk.reached:
        return chunk
    return replace(chunk, reached={**chunk.reached, step: _records_by_file(chunk.places)})


def _records_by_file(places: Places) -> Counter[str]:
    """Counts the records of each file that has any."""
    counts = Counter[str]()
    for number, count in enumerate(np.bincount(places.origin_ids[places.first_rows()]).tolist()):
        counts[places.origins[number].path] += count
    return +counts
