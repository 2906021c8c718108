"""Plans the reading of LMDB databases."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from trainshards.catalog.outputs import keep_shards
from trainshards.catalog.search import find_input
from trainshards.catalog.selection import Kind, keep_one_kind
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.lmdb import LMDB_FORMATS, is_lock_file
from trainshards.formats.lmdb.database import (
    check_whole,
    is_lmdb,
    local_database,
    open_database,
    refuse_sub_databases,
    used_bytes,
)
from trainshards.inputs.lmdb.keys import KeyRun, Keys, scan_keys
from trainshards.inputs.lmdb.portion import KeyRange, LMDBPortion, database_name
from trainshards.inputs.options import LMDBOptions
from trainshards.inputs.plan import Finding, Findings, Plan, Source, Survey, grouped
from trainshards.inputs.records.parser import Parser
from trainshards.storage.decoding import compression_of
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Globs, Listing, Paths, as_patterns
from trainshards.storage.locations import PathLike

DEFAULT_RECORDS_PER_CHUNK = 4096


@dataclass(frozen=True)
class LMDBSource(Source):
    """Databases whose keys are row numbers, and whose values are pickled token ids.

    Attributes:
        parser_for: Gets the first keys. If it gives a parser, the records are read as whole dicts.
    """

    formats = LMDB_FORMATS

    ids_field: str = LMDBOptions.ids_field
    keep_loss_mask: bool = False
    records_per_chunk: int = DEFAULT_RECORDS_PER_CHUNK
    parser_for: Callable[[KeyRange], Parser | None] | None = field(default=None, compare=False)

    def plan_for(self, listing: Listing) -> Plan:
        """Finds the databases by their first bytes. Their keys are scanned when the plan is cut."""
        others = [file for file in listing.files if not is_lock_file(file.name)]
        heads = zip(others, for_each_file(lambda file: file.head(32), others), strict=True)
        files = [file for file, head in heads if _is_database(file, head, listing)]
        if not files:
            raise listing.nothing_found("LMDB database")
        if not (files := list(filter(listing.is_new, files))):
            return Plan.empty()
        surveys = [Survey(file, functools.partial(_scan, file)) for file in files]
        notices = tuple(listing.notices())
        return Plan(
            functools.partial(self._cut, surveys, notices),
            files,
            surveys=() if self.limit else surveys,  # a limit may spare most of them
            reads_records=bool(self.limit),
            probe=_first_key,
        )

    def _cut(
        self, surveys: list[Survey], notices: tuple[str, ...], findings: Findings
    ) -> Iterator[LMDBPortion]:
        groups = grouped(
            self._key_ranges(surveys, findings),
            lambda one: max(one.size / TARGET_BYTES, one.records / self.records_per_chunk),
        )
        if (first := next(groups, None)) is None:
            problem = f"{', '.join(self.patterns)} holds no record."
            raise JobError("\n".join([problem, *notices, *findings.notices()]))
        parser = self.parser_for(first[0]) if self.parser_for else None
        for group in itertools.chain([first], groups):
            yield LMDBPortion(group, self.ids_field, self.keep_loss_mask, self.kept_fields, parser)

    def _key_ranges(self, surveys: list[Survey], findings: Findings) -> Iterator[KeyRange]:
        room = self.limit or 2**63
        for survey in surveys:
            if not room:
                break
            keys, record_size = findings.of(survey)
            step = min(self.records_per_chunk, max(1, TARGET_BYTES // record_size))
            for key_range in _ranges(survey.file, keys, record_size, step, room):
                room -= key_range.records
                yield key_range


def holds_lmdb(paths: Paths, output: PathLike, globs: Globs) -> bool:
    """Whether these paths mean LMDB databases. Raises JobError if they hold much else as well."""
    listing = find_input(as_patterns(paths), as_patterns(output), lambda file: file.size > 0, globs)
    keep_shards(listing, LMDB_FORMATS)
    files = [file for file in listing.files if file.size]

    def looks_like_one(file: InputFile) -> bool:
        if re.search(r"\.l?mdb\b", file.name):
            return True
        may_be_one = file.size % 512 == 0 or (file.named and len(files) == 1)
        return may_be_one and is_lmdb(file.head(32))

    databases = set(itertools.compress(files, for_each_file(looks_like_one, files)))
    kinds = {file: Kind("LMDB" if file in databases else "other files") for file in files}
    slivers = keep_one_kind(listing, kinds)
    return any(file.path not in slivers for file in databases)


def _is_database(file: InputFile, head: bytes, listing: Listing) -> bool:
    """Whether the file is LMDB. If not, it is listed as skipped, or refused if it should be."""
    name = file.name
    if is_lmdb(head):
        return True
    if compression_of(head) and (file.named or "mdb" in name):
        raise JobError(
            f"{one_line(file.path)} is compressed, and LMDB is read in place. Unpack it first."
        )
    if name.endswith((".mdb", ".lmdb")):
        raise DamagedFileError.at(file.path, "it does not start like an LMDB file", 0)
    if file.named:
        raise JobError(f"{one_line(file.path)} is not an LMDB database.")
    listing.skipped["not LMDB"].append(file.path)
    return False


def _scan(file: InputFile) -> Finding:
    """Finds the keys and a record's average size."""
    with open_database(path := local_database(file)) as database:
        check_whole(path, database)
        refuse_sub_databases(path, database)
        with database.begin() as transaction:
            keys = scan_keys(one_line(database_name(file)), transaction)
        record_size = max(1, used_bytes(database) // max(1, database.stat()["entries"]))
    return Finding((keys, record_size), tuple(keys.notices))


def _first_key(portion: LMDBPortion) -> LMDBPortion:
    """Shrinks a portion to its first key, as a probe."""
    first = portion.ranges[0]
    runs = [run._replace(size=1) for run in first.runs[:1]]
    return replace(portion, ranges=[replace(first, runs=runs)])


def _ranges(
    file: InputFile, keys: Keys, record_size: int, step: int, limit: int
) -> Iterator[KeyRange]:
    """Cuts the first `limit` keys into ranges of `step`."""
    runs: list[KeyRun] = []
    filled = 0
    for run in itertools.starmap(KeyRun, map(np.ndarray.tolist, keys.runs)):
        while size := min(run.size, step - filled, limit):
            runs.append(run._replace(size=size))
            run = KeyRun(run.first + size, run.size - size, run.digits)
            filled, limit = filled + size, limit - size
            if filled == step:
                yield KeyRange(file, runs, [], record_size)
                runs, filled = [], 0
    if runs or keys.strays[:limit]:
        yield KeyRange(file, runs, keys.strays[:limit], record_size)
