"""Decides which of the files that a search found are data, by the company that they keep."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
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
from trainshards.storage.archives import members
from trainshards.storage.files import for_each_file
from trainshards.storage.listing import Listing, reason_to_skip
from trainshards.storage.signatures import suffix_of

SCRIPTS_BESIDE_DATA = 2

_MOSTLY = 0.9
_SMALL_JSON = 2**16
_PROSE_SUFFIXES = (".md", ".log", ".ipynb")
_PROJECT_FILE = re.compile(
    r"(?i).*\.(cff|bib|ya?ml|toml|cfg|ini|lock|log|ipynb|pyc|svg)|croissant\.\w+|urls?\.txt"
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
    listing.holds_code = has_code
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
    text_bytes = _bytes_of(g for g in readable if g.source and g.source.kind is rules.text_kind)
    extras = [guess for guess in readable if _is_extra(guess, has_records, text_bytes)]
    if _is_data_set(readable, extras, has_records, rules):
        yield from ((guess.file.path, _BESIDE_DATA) for guess in extras)
        skipped = set(extras)
        readable = [guess for guess in readable if guess not in skipped]
    archives = {one for one in readable if one.source and one.source.kind is Kind.ARCHIVE}
    others = [guess for guess in readable if guess not in archives]
    if archives and others and not _are_the_data(archives, others, rules):
        reason = "an archive beside other files; name it to read it"
        yield from ((guess.file.path, reason) for guess in archives)


def _is_data_set(found: list[Guess], extras: list[Guess], has_records: bool, rules: Rules) -> bool:
    """Whether it is data with a few files about it, and not a project or a blog with some data."""
    data_bytes = _bytes_of(found) - _bytes_of(extras)
    if not data_bytes or rules.documents == "files":
        return False
    names = {guess.file.name for guess in found}
    kinds = Counter(map(_kind_of_extra, extras))
    are_few = all(count <= SCRIPTS_BESIDE_DATA for kind, count in kinds.items() if kind)
    if rules.source_code:
        return has_records and are_few and not names.isdisjoint(METADATA)
    share = data_bytes / _bytes_of(found)
    if has_records:
        return are_few or share >= _MOSTLY
    is_marked = not names.isdisjoint({*METADATA, "CITATION.cff"})
    has_only_tables = all(one.source and one.source.kind is Kind.TABLE for one in extras)
    is_mostly_data = share >= (_MOSTLY if rules.text_kind is Kind.DOCUMENT else 0.5)
    return has_only_tables or (are_few and (is_marked or is_mostly_data))


def _kind_of_extra(guess: Guess) -> str | None:
    """Many files of one such kind are the data themselves."""
    if is_source_code(guess.file.path):
        return "script"
    return suffix if (suffix := suffix_of(guess.file.path)) in _PROSE_SUFFIXES else None


def _are_the_data(archives: set[Guess], others: list[Guess], rules: Rules) -> bool:
    """Whether the other files are notes on the archives, and not unpacked or made from them."""
    if _bytes_of(others) >= _bytes_of(archives) or any(
        _is_records(one, rules) or is_source_code(one.file.path) for one in others
    ):
        return False
    names = {guess.file.name for guess in others}
    return not any(one.source and _first_name(one.source) in names for one in archives)


def _first_name(archive: RecordFile) -> str | None:
    with suppress(JobError), archive.file.open() as file:  # reading it will report the damage
        for member in members(file, archive.file.path, archive.compression):
            if member.size and not reason_to_skip(member.name):
                return os.path.basename(member.name)
    return None


def _bytes_of(guesses: Iterable[Guess]) -> int:
    return sum(guess.file.size for guess in guesses)


def _is_records(guess: Guess, rules: Rules) -> bool:
    if guess.source is None:
        return bool(guess.error)
    return guess.source.kind is not rules.text_kind and not guess.in_doubt


def _is_extra(guess: Guess, has_records: bool, text_bytes: int) -> bool:
    """Whether it would not be data, if it lay in a data set's folder."""
    path, name = guess.file.path, os.path.basename(guess.file.path)
    if name in METADATA or _PROJECT_FILE.fullmatch(name) or is_source_code(path):
        return True
    if guess.source and guess.in_doubt and not guess.has_field:
        if guess.source.kind is not Kind.TABLE:
            return guess.file.size < _SMALL_JSON
        # A small table that lacks the field is about the documents, unless other tables have it.
        return not has_records and guess.file.size < text_bytes
    return has_records and suffix_of(path) == ".md"
