"""Reads many small files in one batch, where each is one record."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainshards.catalog.digests import whole_piece
from trainshards.core.chunk import Chunk
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules
from trainshards.inputs.records.parser import Parser, PlainText
from trainshards.inputs.records.portion import ChunkBuilder, RecordPortion
from trainshards.inputs.records.ranges import DOCUMENT_UNIT, document_in
from trainshards.storage.decoding import as_utf8
from trainshards.storage.files import InputFile


@dataclass(frozen=True)
class DocumentPortion:
    """Small local files of UTF-8, each of which is one record. They make one chunk.

    A corpus may have millions of them. So each is read with a single call, and their texts become
    rows together. The chunk is the one that a RecordPortion of these files gives.

    Attributes:
        files: For each, the arguments of its InputFile, and whether it is a source file. Plain
            tuples are pickled several times faster.
        digests: Whether the chunk is to have the files' digests.
    """

    files: Sequence[tuple[str, int, str, str, bool]]
    size: int
    parser: Parser
    rules: Rules
    digests: bool = False

    def read(self) -> Iterator[Chunk]:
        """Yields the chunk."""
        builder, pieces, found = ChunkBuilder(self.parser, self.rules), [], []
        for path, size, version, stamp, is_source_file in self.files:
            file = InputFile(path, size, version, stamp=stamp)
            stored = file.whole()
            if self.digests:
                pieces.append(whole_piece(path, stored))
            source = RecordFile(
                file, Kind.DOCUMENT, compression=None, is_plain=True, is_source_file=is_source_file
            )
            found.append((path, document_in(source, b"".join(as_utf8(iter([stored]), path)))))
        for is_sound, neighbours in itertools.groupby(found, lambda one: _has_text(one[1])):
            paths, records = zip(*neighbours, strict=True)
            if is_sound:
                builder.add_files(paths, DOCUMENT_UNIT, [record.text for record in records])
                continue
            for path, record in zip(paths, records, strict=True):
                builder.enter(path, DOCUMENT_UNIT, 0)
                builder.add(1, record, 0)
        yield replace(builder.chunk(), share_read=1, file_pieces=tuple(pieces))


def in_one_batch(portion: RecordPortion) -> DocumentPortion | None:
    """Gives a DocumentPortion that reads the same as `portion`, if its files and its job allow."""
    wanted, sources = portion.parser.sole_text, [one.source for one in portion.ranges]
    if not (wanted and wanted.takes_bare_text and not portion.rules.beside):
        return None
    files = [
        (one.file.path, one.file.size, one.file.version, one.file.stamp, one.is_source_file)
        for one in sources
        if one.kind is Kind.DOCUMENT and one.is_plain and one.file.is_local
    ]
    # The plan groups only what fits one chunk, so several files are never above a limit of size.
    if not 1 < len(files) == len(sources) <= portion.records_per_chunk:
        return None
    return DocumentPortion(files, portion.size, portion.parser, portion.rules)


def _has_text(record: object) -> bool:
    return type(record) is PlainText and record.text != ""
