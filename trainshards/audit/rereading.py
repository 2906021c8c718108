"""Reads a few records again by their places, since an output holds none of the text it dropped."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from trainshards.audit.accounts import Account, holder_of
from trainshards.catalog.manifest import Entry, Manifest
from trainshards.cleaning.decontamination.fields import parts_of
from trainshards.cleaning.decontamination.files import list_benchmarks, read_records
from trainshards.cleaning.decontamination.suite import read_suite
from trainshards.cleaning.texts import record_texts
from trainshards.core.errors import JobError
from trainshards.inputs.records.columnar import open_parquet
from trainshards.inputs.records.json_lines import TextRun
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules, guess_kind
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.parser import Parser, TextParser
from trainshards.inputs.records.portion import ChunkBuilder
from trainshards.inputs.records.ranges import FileRange
from trainshards.sink.provenance.file_lists import is_same
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Globs, would_match
from trainshards.storage.locations import locate
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.records import WholeChats

_CHANGED = "{} has changed since the job read it."


def read_input(account: Account, source: str, positions: Collection[int]) -> dict[int, str]:
    """Gives the texts at these positions of one of an output's input files, or of a member of one.

    Raises JobError or OSError unless the file is still the one that the job read.
    """
    path = holder_of(source, account.inputs)
    if path is None:
        raise JobError(f"{account.path} does not record what {source} held.")
    file, entry = InputFile.at(locate(path)), account.inputs[path]
    if not is_same(file, entry):
        is_known = "crc32c" in entry or file.size != entry["bytes"]
        raise JobError(
            (_CHANGED if is_known else "{} was touched, and has no digest.").format(path)
        )
    parser, rules = _reading_of(account.output.manifest)
    if not (kind := guess_kind(file, parser, rules).source):
        raise JobError(f"{path} holds no records of text.")
    texts = {}
    with file.open() as content:
        for file_range in _ranges_with(kind, content, positions):
            for section, found in file_range.sections(content, parser, rules, []):
                if section.path == source:
                    for position, record in _picked(found, positions):
                        texts[position] = _text_of(record, source, parser, rules)
                    break
    return texts


def _reading_of(manifest: Manifest) -> tuple[Parser, Rules]:
    """Tells from the manifest how the job read its input."""
    ways = [_way_of(path[0]["settings"]) for path in manifest["pipeline"] or ()]
    if not ways or any(way != ways[0] for way in ways):
        raise JobError("The pipeline reads its sources in several ways.")
    return ways[0]


def _way_of(settings: dict[str, Any]) -> tuple[Parser, Rules]:
    rules = Rules(
        settings.get("documents", "auto"),
        settings.get("source_code", False),
        encoding=settings.get("encoding"),
        globs=Globs(*map(tuple, settings.get("globs", ()))),
    )
    if rules.documents != "none":
        return TextParser(settings.get("text_field", TextParser.text_field)), rules
    names = settings.keys() & {field.name for field in dataclasses.fields(ChatInputOptions)}
    return WholeChats(**{name: _frozen(settings[name]) for name in names}), rules


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _ranges_with(
    file: RecordFile, content: BinaryIO, positions: Collection[int]
) -> list[FileRange]:
    """Gives the row groups of Parquet that hold these positions, and all of any other file."""
    if file.kind is not Kind.PARQUET or not file.is_plain:
        return [FileRange(file, 0)]
    with open_parquet(file, content) as parquet:
        groups = {int((parquet.starts < position).sum()) - 1 for position in positions}
    return [FileRange(file, 0, range(group, group + 1)) for group in sorted(groups)]


def _picked(found: Iterator[Any], wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
    """Yields the wanted records, and stops after the last."""
    last = max(wanted)
    for position, record, _ in found:
        if type(record) is TextRun:
            first = position - len(record) + 1
            within = (one for one in wanted if first <= one <= position)
            yield from ((one, record[one - first : one - first + 1]) for one in within)
        elif position in wanted and record is not BLANK:
            yield position, record
        if position >= last:
            return


def _text_of(record: Any, source: str, parser: Parser, rules: Rules) -> str:
    builder = ChunkBuilder(parser, rules)
    builder.enter(source, "record", 0)
    builder.take(1, record, 0)
    chunk = builder.chunk()
    if not chunk.table.num_rows:
        raise JobError(f"The text was made by a step, and is not in {source}.")
    return str(record_texts(chunk, with_system=True)[0].as_py())


def benchmark_with(manifest: Manifest, source: str) -> Entry | None:
    """Finds the entry of the manifest's `contamination` for a file of a benchmark."""
    entries = manifest.get("contamination", [])
    exact = (entry for entry in entries if entry["source"] == source)
    around = (entry for entry in entries if would_match(entry["source"], source))
    return next(itertools.chain(exact, around), None)


def read_items(manifest: Manifest, source: str, positions: Collection[int]) -> dict[int, str]:
    """Gives the texts of the items at these positions of a benchmark's file.

    Raises JobError or OSError unless the benchmark is still the one that the job searched for.
    """
    entry = benchmark_with(manifest, source)
    assert entry
    # A member of an archive is found through the archive.
    upwards = (source.rsplit("/", depth)[0] for depth in range(source.count("/")))
    path = next((one for one in upwards if locate(one).is_file()), None)
    if path is None:
        raise FileNotFoundError(source)
    asked = manifest["settings"].get("decontaminate_fields") or ()
    named = [name for name in asked if name in entry["fields"].split(", ")]
    whole = path if entry["source"] == source else entry["source"]
    if entry["digest"] not in {one.digest for one in read_suite([whole], named).benchmarks}:
        raise JobError(_CHANGED.format(entry["source"]))
    (file,) = list_benchmarks([path], named)[1]
    texts: dict[int, list[str]] = {}
    for record in itertools.chain.from_iterable(read_records(file, named)):
        if record.source == source and record.position in positions:
            parts = parts_of(record.fields, named)
            own = (*parts.passages, *parts.questions, *(parts.choices or parts.answers[:1]))
            texts.setdefault(record.position, []).extend(text for _, text in own)
    return {position: "\n\n".join(dict.fromkeys(own)) for position, own in texts.items()}
