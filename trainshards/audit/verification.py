"""Reads a whole output, and lists where it differs from its manifest or cannot train."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    REJECTS,
    WORK_FOLDER,
    Manifest,
    file_fault,
    files_of,
    origin_of,
    schema_of,
)
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged, offsets_of, value_range
from trainshards.core.columns import IGNORED_LABEL
from trainshards.core.errors import JobError

_ID_COLUMNS = (
    *("input_ids", "labels", "masked_lm_ids", "tokens"),
    *("context", "completion", "query", "input", "target"),
)


def faults_of(output: Output, vocab_size: int | None) -> list[str]:
    """Each fault starts with the path that it concerns."""
    folder, manifest = output.folder, output.manifest
    files = {file["path"]: file for file in files_of(manifest)}
    found = storage.in_threads(
        lambda path: file_fault(folder / path, files[path], read=True), files
    )
    unsound = {path: fault for path, fault in zip(files, found, strict=True) if fault}
    faults = [f"{path} {fault}" for path, fault in unsound.items()]
    faults += [
        f"{path} is a stray file, which the manifest does not list"
        for path in storage.files_under(folder, skip=WORK_FOLDER)
        if path not in files and path != MANIFEST
    ]
    faults += _count_faults(output, has_rejects=REJECTS not in unsound)
    rules = _Rules(manifest, vocab_size)
    for shard in manifest["shards"]:
        if not any(file["path"] in unsound for file in shard["files"]):
            faults += [
                f"{shard['files'][0]['path']} {f}" for f in _row_faults(output, shard, rules)
            ]
    return faults


def _count_faults(output: Output, *, has_rejects: bool) -> Iterator[str]:
    manifest, counts = output.manifest, output.manifest["counts"]
    rows: Counter[tuple[str, str]] = Counter()
    for shard in manifest["shards"]:
        rows[shard["format"], shard["split"]] += shard["rows"]
    for format in manifest["formats"]:
        for split, entry in manifest["splits"].items():
            if (listed := rows[format, split]) != entry["rows"]:
                yield f"{MANIFEST} lists {listed:,} {format} rows of {split}'s {entry['rows']:,}"
    if (total := sum(entry["rows"] for entry in manifest["splits"].values())) != counts[
        "rows_written"
    ]:
        yield f"{MANIFEST} has {total:,} rows in its splits, and counts {counts['rows_written']:,}"
    if has_rejects:
        with storage.open_binary(output.folder / REJECTS) as file:
            if (lines := sum(1 for _ in file)) != counts["records_rejected"]:
                yield f"{REJECTS} has {lines:,} lines, not {counts['records_rejected']:,}"


def _row_faults(output: Output, shard: Manifest, rules: "_Rules") -> list[str]:
    counts: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    try:
        row = 0
        for table in output.shard(shard).open().tables():
            for problem, flags in rules.breaches(table):
                if flags.any():
                    counts[problem] += int(flags.sum())
                    firsts.setdefault(problem, row + int(flags.argmax()))
            row += table.num_rows
    except JobError as error:
        return [f"cannot be read: {str(error).splitlines()[0]}"]
    return [
        f"has {problem} in {n:,} rows (first: row {firsts[problem]:,})"
        for problem, n in counts.items()
    ]


class _Rules:
    def __init__(self, manifest: Manifest, vocab_size: int | None) -> None:
        self._lengths, self._settings = manifest["lengths"], origin_of(manifest)[1]
        self._vocab_size = vocab_size
        self._numbers = {c.name: c for c in schema_of(manifest) if c.is_number and c.shape}

    def breaches(self, table: pa.Table) -> Iterator[tuple[str, Array]]:
        """Yields each problem with a flag for each row."""
        lists = {name: Ragged.from_arrow(table[name]) for name in self._numbers}
        for name, rows in lists.items():
            shortest, longest = self._lengths[name]
            yield f"a wrong width of {name!r}", (rows.lengths < shortest) | (rows.lengths > longest)
            if name in _ID_COLUMNS and self._numbers[name].is_integer:
                yield from self._unknown_ids(name, rows)
        trains = self._trained_places(lists)
        if trains is not None and self._settings.get("mode") != "eval":
            yield "an empty loss mask", np.diff(offsets_of(trains.values)[trains.offsets]) == 0

    def _unknown_ids(self, name: str, rows: Ragged) -> Iterator[tuple[str, Array]]:
        size, (low, high) = self._vocab_size or 2**63, value_range(rows.values)
        if low >= 0 and high < size:
            return
        ids = rows.values.astype(np.int64)
        is_known = ((ids >= 0) & (ids <= size - 1)) | ((ids == IGNORED_LABEL) & (name == "labels"))
        for kind in ("prefix", "infix"):
            first = self._settings.get(f"{kind}_cursor", 0)
            is_known |= (ids >= first) & (ids < first + self._settings.get(f"{kind}_len", 0))
        vocabulary = f"the vocabulary of {size:,}" if self._vocab_size else "any vocabulary"
        yield f"an id of {name!r} outside {vocabulary}", rows.rows_with(~is_known)

    def _trained_places(self, lists: dict[str, Ragged]) -> Ragged | None:
        def where(name: str, other_than: Any) -> Ragged:
            return Ragged(lists[name].values != other_than, lists[name].offsets)

        for name, untrained in (("loss_mask", 0), ("mask", 0), ("labels", IGNORED_LABEL)):
            if name in lists:
                return where(name, untrained)
        if "fit" in self._settings and "input_ids" in lists:
            return where("input_ids", self._settings.get("eod_id"))
        return None
