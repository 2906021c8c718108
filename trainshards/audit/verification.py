"""Reads a whole output, and lists where it differs from its manifest or cannot train."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.manifest import (
    DROPPED,
    MANIFEST,
    WORK_FOLDER,
    FileEntry,
    Manifest,
    ShardEntry,
    file_fault,
    files_of,
    in_part,
    is_special,
    links_out,
    origin_of,
    schema_of,
    settings_files,
)
from trainshards.catalog.origins import OriginFile
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged, value_range
from trainshards.core.columns import (
    IGNORED_LABEL,
    LABELS,
    MASK,
    SHIFTED_MASK,
    TARGETS,
    TOKENS,
    Column,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.origins import ROW_END
from trainshards.core.sequences import ids_among, row_totals
from trainshards.formats.mindrecord import LARGEST_FAMILY, MindRecord
from trainshards.formats.mindrecord.header import header_json
from trainshards.sink.publishing.own_files import arriving_files
from trainshards.storage.locations import Location
from trainshards.tasks.finetune.options import virtual_ids


def faults_of(output: Output, vocab_size: int | None) -> list[str]:
    """Checks an output's files, counts and rows. Each fault starts with the path that it concerns.

    Args:
        output: The output, all of which is read.
        vocab_size: The number that all ids must be below, if it is known.
    """
    folder, manifest = output.folder, output.manifest
    arriving = arriving_files(folder)
    listed = (file for file in files_of(manifest) if not _is_catalog(file["path"], arriving))
    files = {file["path"]: file for file in listed}
    found = storage.in_threads(lambda entry: _file_fault(folder, entry), files.values())
    unsound = {path: fault for path, fault in zip(files, found, strict=True) if fault}
    faults = [f"{path} {fault}" for path, fault in unsound.items()]
    known = {MANIFEST, *files, *arriving, *settings_files(manifest).values()}
    faults += [
        f"{path} is a stray file, which the manifest does not list"
        for path in storage.files_under(folder, skip=WORK_FOLDER)
        if path not in known
    ]
    faults += _count_faults(output, unsound)
    faults += _origin_faults(output, unsound)
    rules = _Rules(manifest, vocab_size)
    for shard in manifest["shards"]:
        if not any(file["path"] in unsound for file in shard["files"]):
            faults += [
                f"{shard['files'][0]['path']} {f}" for f in _row_faults(output, shard, rules)
            ]
    return faults


def family_remarks(output: Output) -> Iterator[str]:
    """Yields a note or a warning for each split with more files than MindSpore opens at once.

    A family is the files that one header lists. This reads a header, so verify the files first.
    """
    paths: dict[tuple[str, int], list[str]] = defaultdict(list)
    for shard in output.manifest["shards"]:
        if shard["format"] == MindRecord.name:
            paths[shard["split"], shard["part"]].append(shard["files"][0]["path"])
    for (split, _), own in paths.items():
        if len(own) <= LARGEST_FAMILY:
            continue
        with storage.open_binary(output.folder / own[0]) as file:
            size = len(header_json(file)["shard_addresses"])
        if size > LARGEST_FAMILY:
            yield (
                f"Warning: {split} is one MindRecord family of {size:,} files, which MindSpore "
                "opens slowly or not at all. `beam-jobs convert` writes it with fewer."
            )
        else:
            yield (
                f"Note: The {len(own):,} MindRecord shards of {split} are "
                f"{-(-len(own) // size):,} families of up to {size:,}. One name gives MindDataset "
                "only its own family, so give it a list."
            )


def _file_fault(folder: Location, entry: FileEntry) -> str | None:
    """Says what is wrong with one of the manifest's files, if anything."""
    location = folder / entry["path"]
    if is_special(location):
        return "is not a regular file"
    # In a cache of downloads, such as the Hugging Face hub's, the manifest too is a link.
    if links_out(folder, entry["path"]) and not links_out(folder, MANIFEST):
        return "is reached by a link that leads out of the output"
    return file_fault(location, entry, read=True)


def _is_catalog(path: str, arriving: set[str]) -> bool:
    """Whether an unfinished append has yet to replace this list of shards, or this recipe."""
    return path in arriving and path.endswith((".json", ".yaml"))


def _count_faults(output: Output, unsound: Collection[str]) -> Iterator[str]:
    """Compares the manifest's counts with each other, and with the files of rejects."""
    manifest, counts = output.manifest, output.manifest["counts"]
    rows: Counter[tuple[str, str]] = Counter()
    for shard in manifest["shards"]:
        rows[shard["format"], shard["split"]] += shard["rows"]
    for format in manifest["formats"]:
        for split, entry in manifest["splits"].items():
            if (listed := rows[format, split]) != entry["rows"]:
                yield f"{MANIFEST} lists {listed:,} {format} rows of {split}'s {entry['rows']:,}"
    total = sum(entry["rows"] for entry in manifest["splits"].values())
    if total != counts["rows_written"]:
        yield f"{MANIFEST} has {total:,} rows in its splits, and counts {counts['rows_written']:,}"
    paths = [part["rejects"] for part in manifest["parts"]]
    # A file that the manifest does not list has not been found to be safe to read.
    if unlisted := set(paths).difference(file["path"] for file in manifest["files"]):
        yield f"{MANIFEST} does not list {min(unlisted)} among its files"
    elif set(paths).isdisjoint(unsound):
        lines = sum(_lines_in(output.folder / path) for path in paths)
        if lines != counts["records_rejected"]:
            yield f"{' with '.join(paths)} has {lines:,} lines, not {counts['records_rejected']:,}"
    listed_files = {file["path"] for file in manifest["files"]}.difference(unsound)
    for number, part in enumerate(manifest["parts"]):
        path, filtered = f"{in_part(DROPPED, number)}.jsonl", part["counts"]["records_filtered"]
        # It may have fewer, since what an ordinary Beam transform drops is only counted.
        if path in listed_files and (lines := _lines_in(output.folder / path)) > filtered:
            yield f"{path} has {lines:,} lines, and {filtered:,} records were filtered"


def _origin_faults(output: Output, unsound: Collection[str]) -> Iterator[str]:
    """Checks that the side files of origins cover each split, and that each can be read."""
    manifest = output.manifest
    ids = ids_among(schema_of(manifest))
    longest = manifest["lengths"].get(ids.name, [0])[-1] if ids else ROW_END
    for split, entry in manifest["splits"].items() if manifest["origins"] else ():
        try:
            files = output.origin_files(split)
        except JobError as error:
            yield f"{MANIFEST} has wrong origins: {str(error).splitlines()[0]}"
            continue
        if (rows := sum(file.rows for file in files)) != entry["rows"]:
            yield f"{MANIFEST} lists the origins of {rows:,} of {split}'s {entry['rows']:,} rows"
        for own, file in zip(manifest["origins"][split], files, strict=True) if files else ():
            if own["path"] not in unsound and (fault := _fault_in_origins(file, longest)):
                yield f"{own['path']} {fault}"


def _fault_in_origins(file: OriginFile, longest: int) -> str | None:
    last = -1
    try:
        for table in file.groups():
            rows = table["row"].to_numpy()
            if rows[0] <= last or (np.diff(rows) < 0).any() or rows[-1] >= file.rows:
                return f"does not list its {file.rows:,} rows in order"
            starts, stops = (table[name].fill_null(0).to_numpy() for name in ("start", "stop"))
            if ((starts < 0) | (starts > stops) | (stops > longest)).any():
                return "has a span that does not fit in a row"
            last = rows[-1]
    except JobError as error:
        return f"cannot be read: {str(error).splitlines()[0]}"
    return None


def _lines_in(path: Location) -> int:
    with storage.open_binary(path) as file:
        return sum(1 for _ in file)


def _row_faults(output: Output, shard: ShardEntry, rules: "_Rules") -> list[str]:
    """Reads a shard, and gives each problem with the number of rows that have it."""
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
    """What every row must satisfy, whichever trainer reads it."""

    def __init__(self, manifest: Manifest, vocab_size: int | None) -> None:
        self._lengths, self._settings = manifest["lengths"], origin_of(manifest)[1]
        self._vocab_size = vocab_size
        self._numbers = {c.name: c for c in schema_of(manifest) if c.is_number and c.shape}

    def breaches(self, table: pa.Table) -> Iterator[tuple[str, Array]]:
        """Yields each problem with a flag for each row."""
        present = [name for name in self._numbers if name in table.column_names]
        lists = {name: Ragged.from_arrow(table[name]) for name in present}
        for name, rows in lists.items():
            shortest, longest = self._lengths[name]
            yield f"a wrong width of {name!r}", (rows.lengths < shortest) | (rows.lengths > longest)
            column = self._numbers[name]
            if column.role in (TOKENS, LABELS, TARGETS) and column.is_integer:
                yield from self._unknown_ids(column, rows)
        trains = self._trained_places(lists)
        if trains is not None and self._settings.get("mode") != "eval":
            yield "an empty loss mask", row_totals(trains) == 0

    def _unknown_ids(self, column: Column, rows: Ragged) -> Iterator[tuple[str, Array]]:
        """Flags the rows with an id outside the vocabulary, other than -100 or a virtual token."""
        size, (low, high) = self._vocab_size or 2**63, value_range(rows.values)
        if low >= 0 and high < size:
            return
        ids = rows.values.astype(np.int64)
        is_known = (ids >= 0) & (ids <= size - 1)
        if column.role == LABELS or column.pad == IGNORED_LABEL:
            is_known |= ids == IGNORED_LABEL
        for virtual in virtual_ids(self._settings):
            is_known |= (ids >= virtual.start) & (ids < virtual.stop)
        vocabulary = f"the vocabulary of {size:,}" if self._vocab_size else "any vocabulary"
        yield f"an id of {column.name!r} outside {vocabulary}", rows.rows_with(~is_known)

    def _trained_places(self, lists: dict[str, Ragged]) -> Ragged | None:
        """Flags the tokens that have a loss, by the first column that tells, if any does."""
        eod_id = self._settings.get("eod_id")
        untrained = {MASK: 0, SHIFTED_MASK: 0, LABELS: IGNORED_LABEL, TOKENS: eod_id}
        for column in with_role(self._numbers.values(), *untrained):
            if column.role != TOKENS or (eod_id is not None and column.pad == eod_id):
                values, offsets = lists[column.name]
                return Ragged(values != untrained[column.role], offsets)
        return None
