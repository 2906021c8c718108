"""Plans the reading of record files: large ones are cut, and small ones grouped."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainshards.catalog.foreign import is_shard
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.display import one_line
from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.plan import (
    Finding,
    Findings,
    Plan,
    Portion,
    Source,
    Survey,
    even_ranges,
    grouped,
    limited,
    portion_size,
    work_of,
)
from trainshards.inputs.records.columnar import open_parquet
from trainshards.inputs.records.documents import in_one_batch
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules
from trainshards.inputs.records.parser import Parser
from trainshards.inputs.records.portion import RecordPortion
from trainshards.inputs.records.ranges import FileRange
from trainshards.inputs.records.selection import classify
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import TABLE_SUFFIXES, suffix_of

DOCUMENTS = ("auto", "files", "lines", "paragraphs", "none")
USUAL_RECORDS_PER_CHUNK = 2**16
_MOST_PORTIONS_OF_NESTED_JSON = 32


@dataclass(frozen=True)
class RecordSource(Source):
    """JSON, CSV, Parquet, Arrow or text, whose records a parser makes rows of.

    Attributes:
        documents: What a record is in a file that has no fields: the file ("auto"), a line
            ("lines"), or the lines between blank ones ("paragraphs"). With "files", JSON files
            are taken whole too. With "none", such a file is skipped.
        full_chunks: Keeps chunks large even if the input is too small to occupy all workers.
        source_code: Takes all plain text for one kind of file, whatever its extensions.
    """

    formats = ("parquet", "arrow", "jsonl")

    parser: Parser
    documents: str = "auto"
    records_per_chunk: int = USUAL_RECORDS_PER_CHUNK
    full_chunks: bool = False
    source_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, records_per_chunk=self.records_per_chunk)
        if self.documents not in DOCUMENTS:
            raise UsageError(f"documents must be one of {DOCUMENTS}, got {self.documents!r}")
        own = [*self.parser.schema.names, self.parser.position_column or ""]
        self.kept_fields.require_other_than(own)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields the fields that stay out of the fingerprint. Some parsers always list `keep`."""
        for name, why in super().unused():
            if name != "keep" or not self.parser.always_lists_keep:
                yield name, why

    def is_data(self, file: InputFile) -> bool:
        """Whether it would read this file. Unless it wants only records, any text may be one."""
        may_be_read = self.documents != "none" or suffix_of(file.path) in TABLE_SUFFIXES
        return file.size > 0 and (may_be_read or is_shard(file))

    def plan_for(self, listing: Listing) -> Plan:
        """Sorts the files into kinds. Large ones will be cut, and small ones grouped."""
        rules = Rules(
            self.documents,
            self.source_code,
            self.split_field,
            self.encoding,
            self.globs,
            self.kept_fields,
            self.read_fields,
        )
        files, text_kind = classify(listing, self.parser, rules), rules.text_kind
        if not files:
            raise listing.nothing_found("file to read")
        unused = {}
        if all(file.kind is text_kind for file in files):
            unused["text_field"] = "on files of plain text"
        elif not any(file.kind in (text_kind, Kind.ARCHIVE) for file in files):
            unused["documents"] = "on records with fields"
        if not (files := [file for file in files if listing.is_new(file.file)]):
            return replace(Plan.empty(), unused=unused)
        size = TARGET_BYTES if self.full_chunks else portion_size(sum(map(_size, files)))
        plan = Plan(
            functools.partial(self._cut, files, size, rules),
            [file.file for file in files],
            tuple(_count_by_kind(files)),
            surveys=[_footer_survey(file) for file in files if _is_cut_by_row_groups(file, size)],
            has_archives=any(file.kind is Kind.ARCHIVE for file in files),
            documents=[file.file for file in files if file.kind is Kind.DOCUMENT],
            unused=unused,
            probe=_first_record,
        )
        return limited(plan, self.limit)

    def _cut(
        self, files: list[RecordFile], size: int, rules: Rules, findings: Findings
    ) -> Iterator[Portion]:
        parser = self.parser.beside(rules.beside)
        ranges = (one for file in files for one in _ranges(file, size, findings))
        for group in grouped(ranges, lambda one: 1 if one.span else one.size / size):
            portion = RecordPortion(group, parser, self.records_per_chunk, rules)
            # With a limit, the files after it must not be opened.
            yield portion if self.limit else in_one_batch(portion) or portion


def _first_record(portion: Portion) -> RecordPortion | None:
    """Shrinks a portion's chunks to one record, as a probe, unless even that is slow to reach."""
    if not isinstance(portion, RecordPortion):  # whole documents have no field to misname
        return None
    first = portion.ranges[0].source
    is_large_archive = first.kind is Kind.ARCHIVE and first.file.size >= TARGET_BYTES
    if is_large_archive or first.kind in (Kind.JSON_CONTAINER, Kind.DOCUMENT):
        return None
    return replace(portion, records_per_chunk=1)


def _size(file: RecordFile) -> int:
    return work_of(file.file, file.compression)


def _is_cut_by_row_groups(file: RecordFile, size: int) -> bool:
    return file.kind is Kind.PARQUET and file.is_plain and file.file.size > size


def _footer_survey(file: RecordFile) -> Survey:
    return Survey(file.file, functools.partial(_row_groups, file))


def _row_groups(file: RecordFile) -> Finding:
    """Finds the unpacked size of each row group, and the byte at which each ends."""
    with file.file.open() as stream, open_parquet(file, stream) as parquet:
        sizes = [group.total_byte_size for group in parquet.groups]
        lasts = (
            group.column(group.num_columns - 1) for group in parquet.groups if group.num_columns
        )
        ends = [
            (one.dictionary_page_offset or one.data_page_offset) + one.total_compressed_size
            for one in lasts
        ]
        return Finding((sizes, ends or [0] * len(sizes)))


def _ranges(file: RecordFile, size: int, findings: Findings) -> Iterator[FileRange]:
    """Cuts a file into ranges of about `size` bytes, if its kind can be read from the middle."""
    is_large = file.is_plain and file.file.size > size
    if is_large and file.kind in (Kind.JSON_LINES, Kind.LINES, Kind.PARAGRAPHS):
        for span in even_ranges(file.file.size, size):
            yield FileRange(file, len(span), span, span.stop)
    elif file.kind is Kind.JSON_CONTAINER and _size(file) > size:
        # Each worker parses all of it, which costs far less than making rows from it.
        spans = even_ranges(_size(file), max(size, _size(file) // _MOST_PORTIONS_OF_NESTED_JSON))
        yield from (FileRange(file, len(span), span) for span in spans)
    elif _is_cut_by_row_groups(file, size):
        sizes, ends = findings.of(_footer_survey(file))
        if not sizes:
            yield FileRange(file, 0)
        for group in grouped(range(len(sizes)), lambda i: sizes[i] / size):
            span = range(group[0], group[-1] + 1)
            yield FileRange(file, sum(sizes[i] for i in group), span, ends[span[-1]])
    else:
        yield FileRange(file, _size(file))


def _count_by_kind(files: list[RecordFile]) -> Iterator[str]:
    """Yields a notice if the files are read as several kinds."""
    if any(file.kind is not files[0].kind for file in files):
        by_kind = defaultdict(list)
        for file in files:
            by_kind[file.kind].append(file.file.name)
        phrases = (
            f"{len(names):,} read as {kind.value} (first: {one_line(names[0])})"
            for kind, names in by_kind.items()
        )
        yield f"Files by kind: {', '.join(phrases)}."
