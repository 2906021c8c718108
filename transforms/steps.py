"""Transforms from chunks to chunks. The work is in trainshards.features."""

from collections.abc import Mapping

import apache_beam as beam

from trainshards.chunk import Chunk
from trainshards.errors import UsageError, require_at_least
from trainshards.features.pad import pad_chunk


@beam.typehints.with_input_types(Chunk)
@beam.typehints.with_output_types(Chunk)
class PadToSeqLen(beam.PTransform):
    """Cuts each row on the right, or pads it, to exactly `length` ids.

    Args:
        length: The length of a row. A language model's is one more than its context.
        pad_id: The id to pad with.
        column: The column of ids.
        also: Further columns to cut and pad, each with its pad: `{"labels": -100}`.
            A column named `loss_mask` is padded with 0 unless it is given here.
    """

    def __init__(
        self,
        length: int,
        *,
        pad_id: int,
        column: str = "input_ids",
        also: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        require_at_least(1, length=length)
        require_at_least(0, pad_id=pad_id)
        require_at_least(-(2**63), **(also or {}))
        if column in (also or {}):
            raise UsageError(f"{column!r} is both the column of ids and in `also`")
        self._length = length
        self._pads = {column: pad_id, **(also or {})}

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        return chunks | beam.Map(pad_chunk, self._length, self._pads)
