"""Decides which of the files that a search found are data, by the company that they keep."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainshards.catalog.huggingface import METADATA
from trainshards.core.errors import JobError
from trainshards.inputs.records.kinds import (
    Guess,
    Kind,
    RecordFile,
    Rules,
    guess_kind,
    is_source_code,
)
from trainshards.inputs.records.parser import Parser
from trainshards.storage.files import for_each_file
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import suffix_of

SCRIPTS_BESIDE_DATA = 2

_MOSTLY = 0.9
_SMALL_JSON = 2**16
_PROJECT_FILE = re.compile(
    r"(?i).*\.(cff|bib|ya?ml|toml|cfg|ini|lock|log|ipynb|pyc)"
    r"|Makefile|Dockerfile|requirements[\w-]*\.txt|(CHANGELOG|CITATION|NOTICE|AUTHORS)(\.\w+)?"
)
_BESIDE_DATA = "a script or metadata beside the data; name it to read it"


def classify(listing: Listing, parser: Parser, rules: Rules) -> list[RecordFile]:
    """Gives the files to read, and lists the others as skipped."""
    guesses = for_each_file(lambda file: guess_kind(file, parser, rules), listing.files)
    return select(listing, guesses, rules)


def select(listing: Listing, guesses: Sequence[Guess], rules: Rules) -> list[RecordFile]:
    """Raises JobError for a file that must be data and cannot be read."""
    searches = defaultdict(list)
    for guess in guesses:
        if not guess.file.named:
            searches[listing.found_by.get(guess.file.path)].append(guess)
    reasons = {path: why for found in searches.values() for path, why in _left_out(found, rules)}
    kept = [guess for guess in guesses if guess.file.path not in reasons]
    # In a folder of source code, package.json is one more document, and broken files are samples.
    has_code = any(guess.source and is_source_code(guess.file.path) for guess in kept)
    files = []
    for guess in guesses:
        file, source = guess.file, guess.source
        if file.path in reasons:
            listing.skipped[reasons[file.path]].append(file.path)
        elif guess.error and (file.named or not has_code):
            raise JobError(f"{file.path} {guess.error}")
        elif source is None:
            listing.skipped[guess.reason].append(file.path)
        elif rules.documents == "none" and (
            source.kind is rules.text_kind or (has_code and guess.in_doubt)
        ):
            if file.named:
                raise JobError(f"{file.path} is not JSON, CSV, Parquet or Arrow.")
            listing.skipped["holds no such records"].append(file.path)
        else:
            as_text = has_code and guess.in_doubt
            files.append(replace(source, kind=rules.text_kind) if as_text else source)
    return files


def _left_out(found: list[Guess], rules: Rules) -> Iterator[tuple[str, str]]:
    """Among what one folder or glob gave, the paths that are not its data, and why."""
    readable = [guess for guess in found if guess.source or guess.error]
    has_records = any(_is_records(guess, rules) for guess in readable)
    extras = {guess.file.path for guess in readable if _is_extra(guess, has_records)}
    if _is_data_set(readable, extras, has_records, rules):
        yield from ((path, _BESIDE_DATA) for path in extras)
        readable = [guess for guess in readable if guess.file.path not in extras]
    archives = [one for one in readable if one.source and one.source.kind is Kind.ARCHIVE]
    if len(archives) < len(readable):  # the others may well have been unpacked from them
        reason = "an archive beside other files; name it to read it"
        yield from ((guess.file.path, reason) for guess in archives)


def _is_data_set(found: list[Guess], extras: set[str], has_records: bool, rules: Rules) -> bool:
    """Whether it is data with a few files about it, and not a project that has some data."""
    data_bytes = sum(guess.file.size for guess in found if guess.file.path not in extras)
    scripts = sum(map(is_source_code, extras))
    names = {guess.file.name for guess in found}
    if not data_bytes or rules.documents == "files":
        return False
    if rules.source_code:
        return has_records and scripts <= SCRIPTS_BESIDE_DATA and not names.isdisjoint(METADATA)
    is_mostly_data = data_bytes >= _MOSTLY * sum(guess.file.size for guess in found)
    is_marked = not names.isdisjoint({*METADATA, "CITATION.cff"})
    has_tables = any(one.source and one.source.kind is Kind.TABLE for one in found)
    if has_records:
        return scripts <= SCRIPTS_BESIDE_DATA or is_mostly_data
    return scripts <= SCRIPTS_BESIDE_DATA and (is_marked or (has_tables and not scripts))


def _is_records(guess: Guess, rules: Rules) -> bool:
    if guess.source is None:
        return bool(guess.error)
    return guess.source.kind is not rules.text_kind and not guess.in_doubt


def _is_extra(guess: Guess, has_records: bool) -> bool:
    """Whether it would not be data, if it lay in a data set's folder."""
    path, name = guess.file.path, os.path.basename(guess.file.path)
    if name in METADATA or _PROJECT_FILE.fullmatch(name) or is_source_code(path):
        return True
    if guess.source and guess.in_doubt and not guess.has_field:
        # A table that lacks the field is most likely about the documents, unless others have it.
        is_table = guess.source.kind is Kind.TABLE
        return not has_records if is_table else guess.file.size < _SMALL_JSON
    return has_records and suffix_of(path) == ".md"
