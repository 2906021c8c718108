"""Keeps cut documents out of the formats that are one running text, such as nanoGPT's."""

import numpy as np

from trainshards.catalog.manifest import origin_of
from trainshards.core.arrays import Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.columns import columns_of
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among, sequence_lengths, sequences_of
from trainshards.ops.earlier_fit import EarlierFit
from trainshards.sink.target import Target


def require_boundaries(chunk: Chunk, target: Target) -> None:
    """Raises JobError if fitted rows hold a piece that only its row parts from other text."""
    format = next((format for format in target.formats if format.is_running_text), None)
    if format is None or not chunk.table.num_rows:
        return
    origin, ids = origin_of(target.identity), ids_among(columns_of(chunk.table))
    eod_id = origin[1].get("eod_id")
    goes_on = target.identity["settings"].get("fit") == "concat" and target.shuffle_seed is None
    if goes_on or ids is None or eod_id is None or not EarlierFit.of([origin]):
        return
    rows = Ragged.from_arrow(chunk.table[ids.name])
    owners, starts, lengths = sequences_of(sequence_lengths(chunk.table, ids, eod_id))
    ends = rows.offsets[owners] + starts + lengths
    # The EOD may be the sequence's last id, or the first of the padding after it.
    after = np.minimum(ends, rows.offsets[owners + 1] - 1)
    if ((rows.values[ends - 1] != eod_id) & (rows.values[after] != eod_id)).any():
        raise JobError(
            f"The format {format.name} is one running text, in which the pieces of cut documents "
            f"would run into other text.\nUse --for {format.name}, which ends each document."
        )
