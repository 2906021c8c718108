"""Has the user choose among the splits and configurations of a data set on the hub.

A repository often holds its test set beside its training set, or the same records in several
configurations. So each folder or glob must give the files of just one of those. The data set's card
says which file belongs to which, and for the files that it leaves out, their names do.
"""

import functools
import itertools
import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainshards.catalog.selection import to_leave_out
from trainshards.core.display import as_size, one_line, plural
from trainshards.core.errors import JobError
from trainshards.storage.files import InputFile
from trainshards.storage.hub import PREFIX, HubPath
from trainshards.storage.listing import MEDIA, Listing, literal, matching_objects, would_match
from trainshards.storage.locations import locate

_HELD_OUT = "validation|valid|val|dev|testing|test|evaluation|eval|holdout|heldout"
_WORD_END = r"(?:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # or its start, also in camelCase
_SPLIT_WORD = re.compile(rf"{_WORD_END}(?i:(training|train|{_HELD_OUT})(?:set|data)?){_WORD_END}")
_UPLOADED_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names them
_ABOUT_THE_DATA = re.compile(r"(?i)\.(md|py|sh|ipynb|pdf|svg|bib|ya?ml|toml)$")
_SCRIPT = re.compile(r"[^/]+\.py|.*/dummy_data\.zip")
_WILDCARD = re.compile(r"[*?[]")
_CHOICES_SHOWN = 40


class _Choice(NamedTuple):
    """One split of one configuration. The split is empty for files that nothing gives one.

    `held_out` parts the files of a card's split that are a test set by their name, or by another
    configuration, from the rest.
    """

    config: str
    split: str
    held_out: str = ""

    def __str__(self) -> str:
        split = f"split {self.split}" if self.split else "other files"
        marked = self.held_out and f"marked as {self.held_out}"
        return ", ".join(filter(None, [self.config, split, marked]))


def leave_out_scripts(listing: Listing) -> None:
    """Skips the Python files at the top of a repository, and the samples that test such scripts.

    Raises JobError if a search has found nothing else.
    """
    for pattern, files in _by_search(listing, listing.files).items():
        is_asked = any(glob.endswith(".py") for glob in (pattern.key, *listing.globs.include))
        scripts = {
            file.path
            for key, file in files.items()
            if _SCRIPT.fullmatch(key) and not (is_asked or file.named)
        }
        if len(scripts) == len(files):
            converted = f"{str(pattern.root).partition('@')[0]}@refs/convert/parquet"
            raise JobError(
                f"{pattern} holds only a loading script, which is never run.\n"
                f"If the hub has converted the data set, it is in {converted}."
            )
        listing.leave_out(scripts, "a data set's loading script")


def require_one_choice(listing: Listing, files: Iterable[InputFile]) -> None:
    """Raises JobError if a search on the hub gave files of several splits or configurations."""
    for pattern, found in _by_search(listing, files).items():
        choices = _choices_among(list(found), _declared(pattern)) if len(found) > 1 else {}
        if len(choices) > 1 and not _is_chosen(pattern.key, choices):
            raise _undecided(listing, pattern, found, choices)


def require_one_split_inside(archive: Listing, members: list[InputFile]) -> None:
    """Raises JobError if an archive on the hub has members named for testing beside others.

    A glob of `include` with a word such as "test" shows that the user wants both.
    """
    path = archive.patterns[0]
    if not path.startswith(PREFIX) or any(map(_held_out_words, archive.globs.include)):
        return
    splits = {file: _by_name(file.path.removeprefix(f"{path}/")).split for file in members}
    # The last word tells, as in train_test/train.csv.
    trained = {file for file in members if splits[file].endswith(("train", "training"))}
    trained |= {file for file in members if not _held_out_words(splits[file])}
    marked = [file for file in members if _held_out_words(splits[file])]
    held_out = [file for file in marked if file not in trained] or marked
    if held_out and trained.difference(held_out):
        raise JobError(
            f"{one_line(path)} holds several splits, such as {one_line(held_out[0].name)}.\n"
            f"To read only the training data: {to_leave_out(archive, held_out, members)}\n"
            "To read it all on purpose: `include` '*' '*test*'"
        )


def _by_search(listing: Listing, files: Iterable[InputFile]) -> dict[HubPath, dict[str, InputFile]]:
    """Gives each folder or glob on the hub the files that it matches, by their keys.

    A file counts for each that matches it, although the listing has it only once.
    """
    if not any(pattern.startswith(PREFIX) for pattern in listing.patterns):
        return {}
    on_hub = [(file, file.where) for file in files if isinstance(file.where, HubPath)]
    found: dict[HubPath, dict[str, InputFile]] = defaultdict(dict)
    for pattern in listing.patterns:
        search = locate(pattern)
        if isinstance(search, HubPath) and not search.is_file():
            for file, location in on_hub:
                if location.bucket == search.bucket and would_match(pattern, file.path):
                    found[search][location.key] = file
    return found


def _declared(pattern: HubPath) -> list[tuple[_Choice, re.Pattern[str]]]:
    """Gives the card's choices. Beside a card that is broken, a glob goes by the names alone."""
    import yaml

    card = pattern.root / "README.md"
    try:
        return _read_card(card)
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        if _WILDCARD.search(pattern.key):
            return []
        raise JobError(
            f"{card} does not say which files are which split: {one_line(repr(error))}\n"
            "Name the files to read, or give a glob for them."
        ) from error


@functools.cache
def _read_card(card: HubPath) -> list[tuple[_Choice, re.Pattern[str]]]:
    """Gives each split of the card's `configs`, with an expression for its files' keys."""
    import yaml
    from fsspec.utils import glob_translate
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    text = card.read_bytes().decode("utf-8-sig", "replace") if card.is_file() else ""
    header = REGEX_YAML_BLOCK.search(text)
    declared = []
    for config in (yaml.safe_load(header[2] if header else "") or {}).get("configs") or ():
        for split, globs in _splits_in(config.get("data_files") or "**"):
            paths = (posixpath.join(config.get("data_dir") or "", glob) for glob in globs)
            either = "|".join(glob_translate(posixpath.normpath(path)) for path in paths)
            choice = _Choice(str(config.get("config_name", "default")), split)
            declared.append((choice, re.compile(either or "(?!)")))
    return declared


def _splits_in(data_files: Any) -> Iterator[tuple[str, list[str]]]:
    """Yields each split with its globs. Globs that stand alone are the split "train"."""
    entries = _as_list(data_files)
    if all(isinstance(entry, str) for entry in entries):
        yield "train", entries
    else:
        yield from ((str(entry["split"]), _as_list(entry["path"])) for entry in entries)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choices_among(
    keys: list[str], declared: list[tuple[_Choice, re.Pattern[str]]]
) -> dict[_Choice, set[str]]:
    """Gives the keys of each choice. A file may be in several, and a picture or a note in none."""
    in_card = [(choice, list(filter(glob.match, keys))) for choice, glob in declared]
    marks = {key: {_by_name(key).split} if _held_out_words(key) else set() for key in keys}
    for choice, own in in_card:
        for word, key in itertools.product(_held_out_words(choice.split), own):
            marks[key].add(word)
    choices = defaultdict(set)
    for choice, own in in_card:
        is_held_out = bool(_held_out_words(choice.split))
        for key in own:
            mark = "" if is_held_out else " and ".join(sorted(marks[key]))
            choices[choice._replace(held_out=mark)].add(key)
    listed = set().union(*choices.values())
    for key in itertools.filterfalse(listed.__contains__, keys):
        choice = _by_name(key)
        if choice.split or not (_ABOUT_THE_DATA.search(key) or MEDIA.search(key)):
            place = f"{choice.config or 'files'} not in the card" if declared else choice.config
            choices[choice._replace(config=place)].add(key)
    return choices


def _held_out_words(name: str) -> set[str]:
    return {word.lower() for word in _SPLIT_WORD.findall(name)} - {"train", "training"}


def _by_name(key: str) -> _Choice:
    """Takes the split from the words in a path, and the configuration from the folder above."""
    if shard := _UPLOADED_SHARD.fullmatch(key):
        return _Choice("data", shard[1])
    if not (first := _SPLIT_WORD.search(key)):
        return _Choice("", "")
    # A word that comes again later still counts, or train_test/ would hide which file is which.
    words = (word for word, _ in itertools.groupby(map(str.lower, _SPLIT_WORD.findall(key))))
    return _Choice(posixpath.dirname(key[: first.start()]), " and ".join(words))


def _is_chosen(typed: str, choices: dict[_Choice, set[str]]) -> bool:
    """Whether a path within a repository is a clear choice, although its files are in several.

    It is if one of them has all the files, as where configurations overlap. A glob that spells out
    a split, such as `*/train-*`, may also take that split from many configurations.
    """
    joined: dict[_Choice, set[str]] = defaultdict(set)
    for choice, keys in choices.items():
        is_spelled = choice.split and choice.split in typed.lower() and _WILDCARD.search(typed)
        joined[choice._replace(config="") if is_spelled else choice] |= keys
    return bool(typed) and set().union(*choices.values()) in joined.values()


def _undecided(
    listing: Listing,
    pattern: HubPath,
    found: dict[str, InputFile],
    choices: dict[_Choice, set[str]],
) -> JobError:
    """Makes the error that shows each choice, with the paths that read it."""
    skipped = {one.path for one in listing.skipped_files()} - {f.path for f in found.values()}
    lines = [f"{one_line(str(pattern))} holds several splits or configurations. Choose one:"]
    for choice, keys in itertools.islice(choices.items(), _CHOICES_SHOWN):
        size = as_size(sum(found[key].size for key in keys))
        paths = (f"{pattern.root}/{glob}" for glob in _globs(pattern.root, sorted(keys), skipped))
        lines.append(f"  {one_line(str(choice))}: {plural(len(keys), 'file')}, {size}")
        lines.append(f"    {shlex.join(paths)}")
    if len(choices) > _CHOICES_SHOWN:
        lines.append(
            f"  and {len(choices) - _CHOICES_SHOWN:,} more, which the data set's page lists"
        )
    return JobError("\n".join([*lines, "To read several on purpose, give the paths of each."]))


def _globs(root: HubPath, keys: list[str], skipped: set[str]) -> list[str]:
    """Finds a few globs that give these sorted keys, and besides them only `skipped` paths."""
    if len(keys) == 1:
        return [literal(keys[0])]
    start, allowed = os.path.commonprefix(keys), {str(root / key) for key in keys}
    is_flat = not any("/" in key[len(start) :] for key in keys)
    end = literal(posixpath.splitext(keys[0])[1]) if is_flat else ""
    for stem in (start.rstrip("0123456789"), start):
        glob = f"{literal(stem)}*{end}"
        matched = {file.path for file, _ in matching_objects(root / glob)}
        if matched - skipped == allowed:
            return [glob]
    branches = itertools.groupby(keys, lambda key: key[: len(start) + 1])
    return [glob for _, own in branches for glob in _globs(root, list(own), skipped)]
