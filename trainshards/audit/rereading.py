"""Reads a few records again by their places, since an output holds none of the text it dropped."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from trainshards.audit.accounts import Account
from trainshards.catalog.manifest import Manifest
from trainshards.cleaning.decontamination.fields import parts_of
from trainshards.cleaning.decontamination.files import list_benchmarks, read_records
from trainshards.cleaning.decontamination.suite import read_suite
from trainshards.cleaning.texts import record_texts
from trainshards.core.errors import JobError
from trainshards.inputs.records.columnar import open_parquet
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules, guess_kind
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.parser import Parser, TextParser
from trainshards.inputs.records.portion import ChunkBuilder
from trainshards.inputs.records.ranges import FileRange
from trainshards.inputs.records.runs import TextRun
from trainshards.sink.provenance.file_lists import is_same
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Globs, upwards, would_match
from trainshards.storage.locations import locate
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.records import WholeChats

Wanted = Mapping[str, Collection[int]]
"""The positions of some records, by their `source`."""
Texts = dict[tuple[str, int], str]
"""The texts of some records, by their `source` and `position`."""

_CHANGED = "{} has changed since the job read it."


def read_input(account: Account, path: str, wanted: Wanted) -> Texts:
    """Reads records from one of an output's input files, or from the members of that archive.

    Raises JobError or OSError unless the file is still the one that the job read.
    """
    if path not in account.inputs:
        raise JobError(f"{account.path} does not record what {path} held.")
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
        for file_range in _ranges_with(kind, content, wanted.get(path, ())):
            sections = file_range.sections(content, parser, rules, [])
            own = ((section, found) for section, found in sections if section.path in wanted)
            for section, found in itertools.islice(own, len(wanted)):
                for position, record in _picked(found, wanted[section.path]):
                    texts[section.path, position] = _text_of(record, section.path, parser, rules)
    return texts


def _reading_of(manifest: Manifest) -> tuple[Parser, Rules]:
    """Tells from the manifest how the job read its input."""
    ways = [_way_of(path[0]["settings"]) for path in manifest["pipeline"] or ()]
    if not ways or any(way != ways[0] for way in ways):
        raise JobError("The pipeline reads its sources in several ways.")
    return ways[0]


def _way_of(settings: dict[str, Any]) -> tuple[Parser, Rules]:
    """The settings are those of a source. They lack the options that had no effect."""
    are_chats = "prompt_field" in settings
    rules = Rules(
        "none" if are_chats else settings.get("documents", "auto"),
        settings.get("source_code", False),
        encoding=settings.get("encoding"),
        globs=Globs(*map(tuple, settings.get("globs", ()))),
    )
    if not are_chats:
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
            positions = record.positions(position)
            for index in np.flatnonzero(np.isin(positions, list(wanted))).tolist():
                yield int(positions[index]), record[index : index + 1]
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


def read_items(manifest: Manifest, source: str, positions: Collection[int]) -> Texts:
    """Reads the items at these positions of a benchmark's file.

    Raises JobError or OSError unless the benchmark is still the one that the job searched for.
    """
    # Where each item has a file of its own, the benchmark is a folder or a glob.
    entries = manifest["contamination"]
    exact = (entry for entry in entries if entry["source"] == source)
    around = (entry for entry in entries if would_match(entry["source"], source))
    if not (entry := next(itertools.chain(exact, around), None)):
        raise JobError(f"The manifest does not record what {source} held.")
    path = next((one for one in upwards(source) if locate(one).is_file()), None)  # or its archive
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
    return {(source, position): "\n\n".join(dict.fromkeys(own)) for position, own in texts.items()}
