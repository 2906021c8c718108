"""A record's key, which stands for its text."""

from collections import Counter

import numpy as np
import pyarrow as pa

from trainshards.cleaning.dedup.conversations import compared
from trainshards.cleaning.texts import (
    by_record,
    conversations_in,
    holds_conversations,
    record_texts,
)
from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk, CountKey, Places
from trainshards.core.columns import Column, make_table
from trainshards.kernels.sketches import SKETCH_SIZE, sketches_of
from trainshards.kernels.text import batches, word_hashes

METHOD = 1
"""The version of the hashes. Keys of two versions cannot be compared."""

DIGEST, SKETCH = "digest", "sketch"
ENDINGS = ("good_answer", "bad_answer")  # sketches that only conversations have
ENDING_SIZE = 64  # which is enough to tell like answers from unlike ones
PLACE = ("source", "unit", "position", "id")
# If the record repeats an earlier one of its chunk, how many records lie between the two, plus 1.
COPY_OF = "copy_of"
LOST = -1  # in that column, marks a record that the job will not write, and so does not compare


def key_chunk(chunk: Chunk, column: str, is_lost: Array, *, with_sketches: bool) -> Chunk:
    """Makes a chunk with a key for each record of `chunk`. `is_lost` has a flag for each too."""
    if holds_conversations(chunk, column):
        records = map(compared, by_record(chunk, conversations_in(chunk.table)))
        columns = (pa.array(texts, pa.large_string()) for texts in zip(*records, strict=True))
        exact, *near = map(Ragged.from_arrow, columns)
    else:
        near = [exact := Ragged.from_arrow(record_texts(chunk, column))]
    digests = _digests(exact)
    codes = digests.dictionary_encode().indices.to_numpy()
    sound = np.flatnonzero(~is_lost)
    _, firsts, which = np.unique(codes[sound], return_index=True, return_inverse=True)
    copy_of = np.full(len(codes), LOST)
    copy_of[sound] = sound - sound[firsts[which]]

    keys = dict.fromkeys((SKETCH, *ENDINGS), pa.repeat(pa.scalar(b"", digests.type), len(codes)))
    for name, texts in zip(keys, near if with_sketches else (), strict=False):
        if copy_of.any():  # only an original is compared, and its copies share its fate
            texts = texts.ranges(np.arange(len(codes)), 0, texts.lengths * (copy_of == 0))
        size = SKETCH_SIZE if name == SKETCH else ENDING_SIZE
        parts = [sketches_of(word_hashes(batch), size) for _, batch in batches(texts)]
        keys[name] = Ragged.stacked(parts).to_binary()
    declared = {Column(name, "bytes"): one for name, one in ({DIGEST: digests} | keys).items()}
    table = make_table(declared | {Column(COPY_OF, "int32"): pa.array(copy_of)})
    return without_rows(chunk, table, chunk.places.first_rows())


def without_rows(chunk: Chunk, table: pa.Table, made_from: Array) -> Chunk:
    """Puts a table in the place of a chunk's rows, and keeps only what says where they are from."""
    places = chunk.places.take(made_from)
    return Chunk(
        table,
        Places(places.origins, places.origin_ids, places.positions, record_ids=places.record_ids),
        counts=Counter[CountKey]({"records_read": chunk.counts["records_read"]}),
        key=chunk.key,
        line_span=chunk.line_span,
        file_bytes=chunk.file_bytes,
        ends_source=chunk.ends_source,
    )


def _digests(texts: Ragged) -> pa.Array:
    """Gives each text's XXH3 of 128 bits."""
    import xxhash  # reading shards does not need it

    cuts = texts.offsets.tolist()
    views = map(texts.values.data.__getitem__, map(slice, cuts, cuts[1:]))
    return pa.array(list(map(xxhash.xxh3_128_digest, views)), pa.large_binary())


def digests_in(keys: pa.Table) -> Array:
    """Gives a row of two uint64 for each key."""
    return Ragged.from_arrow(keys[DIGEST]).values.view("<u8").reshape(-1, 2)


def sketches_in(keys: pa.Table, name: str = SKETCH) -> Ragged:
    """Gives one of each key's sketches, which is empty if its text has no word."""
    data, offsets = Ragged.from_arrow(keys[name])
    return Ragged(np.require(data.view("<u4"), np.uint32, ["ALIGNED"]), offsets // 4)
