"""Converts between chunks and an ordinary PCollection with a dict for each row."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import length_hint
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from trainshards.core.chunk import TARGET_BYTES, Chunk, ChunkKey
from trainshards.core.columns import without_auxiliary
from trainshards.core.errors import JobError, UsageError
from trainshards.core.rows import DICTS_IN, Row, chunk_from_rows, rows_from_table
from trainshards.inputs.places import place_of
from transforms.graph import Graph

_LOGGER = logging.getLogger(__name__)
_MAX_ROWS = 4096


def _rough_size(row: Row) -> int:
    """Estimates a row's bytes. A floor limits the rows in a chunk, which padding may enlarge."""
    if not isinstance(row, Mapping):
        raise JobError(f"DictsToChunks takes dicts, not {type(row).__name__}.")
    size = sum(getattr(v, "nbytes", 0) or 8 * length_hint(v) for v in row.values())
    return max(size, TARGET_BYTES // _MAX_ROWS)


def _to_chunk(rows: list[Row], were_chunks: bool) -> Chunk:
    chunk = chunk_from_rows(rows).counting(**{DICTS_IN: len(rows) if were_chunks else 0})
    # Such rows have no order. A key of its own keeps a chunk's staged file from meeting another's.
    return replace(chunk, key=ChunkKey((uuid.uuid4().int >> 65, 0)))


@beam.typehints.with_output_types(Chunk)
class DictsToChunks(beam.PTransform):
    """Turns an ordinary `PCollection` of dicts into chunks, with a row for each dict.

    Use it to feed the steps and sinks of this package from any Beam transform. The rows have no
    promised order, and a run that has this transform above its sink cannot resume.

    A value may be a number, a string, bytes, or a list or NumPy array of those. A dict in which a
    value is missing, `None` or of another type is rejected.
    """

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        """Batches by estimated size, and gives each chunk a random key."""
        batches = rows | beam.BatchElements(TARGET_BYTES, TARGET_BYTES, element_size_fn=_rough_size)
        branches = Graph.of(rows.pipeline).branches_to(rows)
        return batches | beam.Map(_to_chunk, all(branch.before_dicts for branch in branches))


def _to_dicts(chunk: Chunk, on_reject: str) -> Iterable[dict[str, Any]]:
    for reject in chunk.rejects:
        message = f"{place_of(reject, chunk.places)} was rejected: {reject.reason}."
        if on_reject == "raise":
            raise JobError(
                f'{message}\nChunksToDicts(on_reject="log") goes on without such records.'
            )
        _LOGGER.warning("%s", message)
    Metrics.counter("beam_jobs", "records_rejected").inc(len(chunk.rejects))
    return rows_from_table(without_auxiliary(chunk.table))


@beam.typehints.with_input_types(Chunk)
class ChunksToDicts(beam.PTransform):
    """Turns chunks into an ordinary `PCollection` with a dict for each row.

    Use it to pass rows to any Beam transform. Lists of numbers come as NumPy arrays.

    Args:
        on_reject: What to do about a record that a source or an earlier step rejected. "raise"
            fails the pipeline. "log" logs the record and counts it in the Beam metric
            `records_rejected`; if the dicts later reach a sink through `DictsToChunks`, that sink
            lists the record too.
    """

    def __init__(self, *, on_reject: str = "raise") -> None:
        super().__init__()
        if on_reject not in ("raise", "log"):
            raise UsageError(f'on_reject must be "raise" or "log", got {on_reject!r}')
        self._on_reject = on_reject

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Also notes the chunks in the graph, so that a later sink can count their rejects."""
        dicts = chunks | beam.FlatMap(_to_dicts, self._on_reject)
        Graph.of(chunks.pipeline).before_dicts[dicts] = chunks
        return dicts
