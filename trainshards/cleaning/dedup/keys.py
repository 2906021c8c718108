"""A record's key, which stands for its text, and the files in which an output keeps its keys."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.manifest import KeysEntry, Manifest, describe_file
from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.chunk import Chunk, CountKey, Places
from trainshards.core.columns import Column, make_table
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.hashing import mixed
from trainshards.formats.shard_files import ShardFolder
from trainshards.kernels.sketches import sketches_of
from trainshards.kernels.text import batches, word_hashes
from trainshards.sink.target import Target
from trainshards.sink.writing import hand_over
from trainshards.storage.checksums import crc32c, crc32c_from_blocks
from trainshards.storage.locations import Location
from trainshards.tasks.chat.reading.parser import LABEL

METHOD = 1
"""The version of the hashes. Keys of two versions cannot be compared."""

DIGEST, SKETCH = Column("digest", "bytes"), Column("sketch", "bytes")
# If the record repeats an earlier one of its chunk, how many records lie between the two, plus 1.
COPY_OF = Column("copy_of", "int32")
PLACE = ("source", "unit", "position", "id")


def key_chunk(chunk: Chunk, texts: pa.Array, *, with_sketches: bool) -> Chunk:
    """Makes a chunk with a key for each record of `chunk`, given their texts."""
    records = chunk.places.record_ordinals()
    first_rows = np.searchsorted(records, np.arange(len(texts)))
    rows = Ragged.from_arrow(texts)
    digests, salts = _digests(rows), None
    if LABEL.name in chunk.table.column_names:
        # A good answer is no duplicate of a bad one, however little they differ.
        salts = mixed(chunk.table[LABEL.name].to_numpy()[first_rows].astype(np.uint64))
        digests = digests ^ salts[:, np.newaxis]
    digest_column = Ragged.from_matrix(digests).to_binary()
    codes = digest_column.dictionary_encode().indices.to_numpy()
    copy_of = np.arange(len(codes)) - np.unique(codes, return_index=True)[1][codes]

    sketches = Ragged.from_lengths(np.empty(0, np.uint32), np.zeros(len(texts), np.int64))
    if with_sketches:
        if copy_of.any():  # a copy shares the fate of its original, so it needs no sketch
            rows = rows.ranges(np.arange(len(texts)), 0, rows.lengths * (copy_of == 0))
        sketches = Ragged.stacked(list(_sketches(rows, salts)))
    columns = {DIGEST: digest_column, SKETCH: sketches.to_binary(), COPY_OF: pa.array(copy_of)}
    return without_rows(chunk, make_table(columns), first_rows)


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


def _digests(texts: Ragged) -> Array:
    """Gives each text's XXH3 of 128 bits, as a row of two uint64."""
    import xxhash  # reading shards does not need it

    cuts = texts.offsets.tolist()
    views = map(texts.values.data.__getitem__, map(slice, cuts, cuts[1:]))
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, views)), "<u8").reshape(-1, 2)


def _sketches(texts: Ragged, salts: Array | None) -> Iterator[Ragged]:
    for first, batch in batches(texts):
        words = word_hashes(batch)
        if salts is not None:
            words.values[:] ^= np.repeat(salts[first : first + len(batch.lengths)], words.lengths)
        yield sketches_of(words)


def digests_in(keys: pa.Table) -> Array:
    """Gives a row of two uint64 for each key."""
    return Ragged.from_arrow(keys[DIGEST.name]).values.view("<u8").reshape(-1, 2)


def sketches_in(keys: pa.Table) -> Ragged:
    """Gives each key's sketch, which is empty if the record has no word."""
    data, offsets = Ragged.from_arrow(contiguous(keys[SKETCH.name]))
    return Ragged(np.require(data.view("<u4"), np.uint32, ["ALIGNED"]), offsets // 4)


def save_keys(target: Target, number: int, tables: Iterator[pa.Table], method: str) -> None:
    """Writes the keys of some kept records to a file that is published with the output."""
    path, first = f"dedup/{target.in_part('keys')}-{number:05d}.keys", next(tables)
    with storage.making_folder(target.scratch) as attempt:
        folder, rows = ShardFolder(attempt), 0
        with (
            folder.create("keys") as file,
            pa.ipc.new_stream(pa.PythonFile(file, mode="w"), first.schema) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                rows += table.num_rows
        if rows:
            size = (attempt / "keys").stat().st_size
            checksum = crc32c_from_blocks(folder.checksums("keys"), size)
            entry = KeysEntry(path=path, rows=rows, dedup=method, method=METHOD)
            entries = describe_file(attempt / "keys", path, checksum), entry
            hand_over(target, attempt / "keys", path)
            listed = target.key_entries / f"{number:09d}.json"
            storage.write_json(listed, entries, scratch=target.scratch)


class StoredKeys(NamedTuple):
    """A file of keys in a finished output, which is named if it is another than the job's own."""

    location: Location
    rows: int
    size: int
    crc32c: str
    output: str | None

    def load(self) -> pa.Table:
        """Reads the file. Raises DamagedFileError unless it is as its manifest says."""
        content = np.empty(0, np.uint8)
        if storage.size_of(self.location) == self.size:
            content = storage.read_range(self.location, range(self.size))
        if f"{crc32c(content):08x}" != self.crc32c:
            raise DamagedFileError.at(str(self.location), "it is missing, or has a wrong checksum")
        return pa.ipc.open_stream(pa.py_buffer(content)).read_all()


def stored_keys(
    folder: Location, manifest: Manifest, method: str, name: str | None = None
) -> Iterator[StoredKeys]:
    """Lists an output's keys. Raises JobError unless they serve `method`, "exact" or "near"."""
    if not manifest["dedup_keys"]:
        raise JobError(
            f"{folder} has no keys to compare with, since it was not made with `dedup`.\n"
            "Name the output of the job that read the text, such as a recipe's sources/NAME."
        )
    files = {file["path"]: file for file in manifest["files"]}
    for entry in manifest["dedup_keys"]:
        if entry["method"] != METHOD:
            raise JobError(f"A later release made the keys of {folder}. Upgrade beam-jobs.")
        if method == "near" and entry["dedup"] != "near":
            raise JobError(
                f"{folder} was made with `dedup=exact`, so its keys do not show what is near.\n"
                "Make it again with `dedup=near`, or use `dedup=exact` here too."
            )
        file = files[entry["path"]]
        yield StoredKeys(folder / file["path"], entry["rows"], file["bytes"], file["crc32c"], name)
