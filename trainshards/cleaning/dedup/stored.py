"""The files in which an output keeps the keys of its records."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.manifest import KeysEntry, Manifest, describe_file
from trainshards.cleaning.dedup.keys import METHOD
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.shard_files import ShardFolder
from trainshards.sink.target import Target
from trainshards.sink.writing import hand_over
from trainshards.storage.checksums import crc32c, crc32c_from_blocks
from trainshards.storage.locations import Location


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
