"""Sorts the files that a text job found into kinds, and applies the rule for folders to them."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from trainshards.catalog import selection
from trainshards.catalog.copies import skip_copies
from trainshards.catalog.detection import is_ordinary_text
from trainshards.catalog.selection import bytes_of
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.parallel import in_processes
from trainshards.inputs.languages import is_program
from trainshards.inputs.records.kinds import (
    Guess,
    Kind,
    RecordFile,
    Rules,
    encoding_error,
    guess_kind,
)
from trainshards.inputs.records.parser import Parser
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import COMPRESSIONS, suffix_of

_SOURCE_FILES = selection.Kind("source files")
_METADATA = selection.Kind("JSON objects without the field", doubtful=True)
_LOGS = selection.Kind("logs", doubtful=True)
_LOG = re.compile(rf"(?i)\.(log|out|err)(\.\d+)?(\.({COMPRESSIONS}))?$")
_TEXT = "text"
_FEWEST_PROGRAMS = 3
_WORDS = {Kind.PARQUET: "Parquet", Kind.ARROW: "Arrow", Kind.TABLE: "tables"}

# A Guess and its RecordFile without the file, which takes longer to pickle than all the rest.
_Facts = tuple[Any, ...]


def classify(listing: Listing, parser: Parser, rules: Rules) -> list[RecordFile]:
    """Gives the files to read, and lists the others as skipped."""
    files = listing.files
    are_local = all(file.is_local for file in files)
    by_extension: dict[tuple[str, str, bool], _Facts] = {}

    def facts_of(file: InputFile) -> _Facts:
        """Makes a file's guess, or for ordinary text reuses that of an earlier file."""
        is_ordinary = are_local and not rules.encoding and is_ordinary_text(file)
        # The last extension as it is spelled tells a.txt from a.txt.gz.
        _, dot, last = file.name.rpartition(".")
        key = suffix_of(file.path), dot and last, file.named
        if is_ordinary and key in by_extension:
            return by_extension[key]
        guess = guess_kind(file, parser, rules)
        facts = guess.source and guess.source[1:], guess[2:]
        if is_ordinary and guess.source:  # an error may quote the file
            by_extension[key] = facts
        return facts

    found = (in_processes if are_local else for_each_file)(facts_of, files)
    guesses = [
        Guess(file, source and RecordFile(file, *source), *others)
        for file, (source, others) in zip(files, found, strict=True)
    ]
    return select(listing, guesses, rules)


def select(listing: Listing, guesses: Sequence[Guess], rules: Rules) -> list[RecordFile]:
    """Picks the files to read, from what was guessed of each, and lists the others as skipped.

    Raises JobError if the user must choose, or if a file that must be data cannot be read.
    """
    kinds = {
        guess.file: _kind_of(guess, rules)
        for guess in guesses
        if guess.source or guess.error or guess.is_other_data
    }
    is_mixed = len(set(kinds.values())) > 1
    if is_mixed and (fixtures := _skip_fixtures(listing, guesses, kinds)):
        guesses = [guess for guess in guesses if guess.file not in fixtures]
        kinds = {file: kind for file, kind in kinds.items() if file not in fixtures}
    found = [guess.file for guess in guesses]
    if broken := next((guess for guess in guesses if guess.error), None):
        remedy = _or_leave_out(listing, [broken.file], found)
        raise JobError(f"{one_line(broken.file.path)} {broken.error}{remedy}")
    if is_mixed and (slivers := selection.keep_one_kind(listing, kinds)):
        guesses = [guess for guess in guesses if guess.file.path not in slivers]
    if misread := [guess.file for guess in guesses if guess.is_misencoded]:
        count = f", like {len(misread) - 1:,} more of the files" if misread[1:] else ""
        remedy = _or_leave_out(listing, misread, found)
        raise encoding_error(misread[0].path, rules.encoding, count, remedy)
    for guess in guesses:
        if guess.source is None:
            listing.skipped[guess.reason].append(guess.file.path)
    sources = [guess.source for guess in guesses if guess.source]
    copies = skip_copies(listing, [source.file for source in sources])
    return [source for source in sources if source.file.path not in copies]


def _kind_of(guess: Guess, rules: Rules) -> selection.Kind:
    """Names a file's kind. Only the extension tells a script from a book."""
    if guess.source is None:
        return selection.Kind(guess.reason, readable=bool(guess.error))
    if guess.is_metadata:
        return _METADATA
    if guess.source.kind is Kind.ARCHIVE:
        return selection.Kind("archives")
    if guess.source.kind is not rules.text_kind:
        return _named(_WORDS.get(guess.source.kind, "JSON"), suffix_of(guess.file.path))
    if _LOG.search(guess.file.name):
        return _LOGS
    if rules.source_code or rules.documents == "files":
        return _SOURCE_FILES
    return _named(_TEXT, suffix_of(guess.file.path))


@functools.lru_cache(256)
def _named(words: str, suffix: str) -> selection.Kind:
    suffix = suffix.rstrip("0123456789")
    named = f"named {suffix}" if suffix[1:].isalpha() else "without an extension"
    return selection.Kind(f"{words} {named}")


def _skip_fixtures(
    listing: Listing, guesses: Sequence[Guess], kinds: dict[InputFile, selection.Kind]
) -> set[InputFile]:
    """Skips what lies among source files and is none, and gives those files.

    In `kinds`, it makes one kind of all the text in a tree of source code.
    """
    usable, fixtures = {guess.file for guess in guesses if guess.has_field}, set()
    for files in selection.searches(listing, kinds).values():
        texts = [file for file in files if kinds[file].words.startswith(_TEXT)]
        if _is_source_tree(texts, files):
            kinds |= dict.fromkeys(texts, selection.Kind("source code"))
        for file in _fixtures_among(files, kinds, usable):
            listing.skipped["no source file, among source files"].append(file.path)
            fixtures.add(file)
    return fixtures


def _is_source_tree(texts: list[InputFile], among: list[InputFile]) -> bool:
    """Whether several programs among these files of plain text make up most of all the bytes."""
    programs = [file for file in texts if is_program(suffix_of(file.path))]
    return len(programs) >= _FEWEST_PROGRAMS and 2 * bytes_of(programs) > bytes_of(among)


def _fixtures_among(
    files: list[InputFile], kinds: dict[InputFile, selection.Kind], usable: set[InputFile]
) -> list[InputFile]:
    """Picks the fixtures and settings to skip, if source files outnumber and outweigh them.

    `usable` are the files of records that the job could train on. They are left to the usual rule,
    unless they are a sliver of the bytes.
    """
    code = [file for file in files if kinds[file] is _SOURCE_FILES]
    rest = [file for file in files if kinds[file] is not _SOURCE_FILES]
    if 100 * bytes_of(usable.intersection(rest)) > bytes_of(files):
        rest = [file for file in rest if file not in usable]
    records = [file for file in rest if kinds[file].readable and not kinds[file].doubtful]
    return rest if len(code) > len(records) and bytes_of(code) > bytes_of(records) else []


def _or_leave_out(listing: Listing, files: list[InputFile], among: list[InputFile]) -> str:
    if len(files) == len(among):
        return ""
    option = selection.to_leave_out(listing, files, among)
    return f"\nTo go on without {'them' if files[1:] else 'it'}: {option}"
