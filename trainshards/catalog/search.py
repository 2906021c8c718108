"""Finds a job's input: the files that the user means, and never a part of them for the whole."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from trainshards import storage
from trainshards.catalog.hub_choices import leave_out_scripts, require_one_choice
from trainshards.catalog.manifest import WORK_FOLDER, read_manifest
from trainshards.catalog.outputs import output_around
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.files import InputFile, for_each_folder
from trainshards.storage.listing import (
    HIDDEN,
    NOT_DATA,
    Globs,
    Listing,
    list_files,
    refuse_pointers,
    would_match,
)
from trainshards.storage.locations import Location, locate
from trainshards.storage.signatures import COMPRESSIONS

_OTHERS_WORK = re.compile(
    r"/(_temporary|beam-temp-[^/]+)(/|$)"  # Hadoop's and Spark's, and Beam's
    rf"|\.(jsonl?|parquet|arrow|[ct]sv|txt|bin|tfrecords?|mindrecord\d*|mdb|zip|tar|{COMPRESSIONS})"
    r"\.(crdownload|aria2|incomplete|part|partial)$"  # what downloaders keep until they end
    r"|/\.cache/huggingface/download/.*\.incomplete$"
)


def find_input(
    patterns: list[str],
    exclude: Sequence[str],
    is_data: Callable[[InputFile], bool],
    globs: Globs | None = None,
) -> Listing:
    """Lists the files, and raises JobError for unfinished work and for Git LFS pointers.

    Where a folder or a glob gives both data and outputs of ours, the outputs are left out, since
    they were most likely made from that data. On the hub, it must give one split of one
    configuration, unless it gives an output of ours, which knows its own splits.
    """
    listing = list_files(patterns, exclude, globs)
    _refuse_others_work(listing)
    leave_out_scripts(listing)
    is_output = functools.cache(_is_output)
    outputs: dict[str, dict[Location, list[str]]] = defaultdict(lambda: defaultdict(list))
    others = defaultdict(list)
    searched = [file for file in listing.files if not file.named]
    owners = for_each_folder(lambda folder: output_around(folder, is_output), searched)
    for file, owner in zip(searched, owners, strict=True):
        pattern = listing.found_by[file.path]
        if owner:
            outputs[pattern][owner].append(file.path)
        else:
            others[pattern].append(file)
    require_one_choice(listing, itertools.chain(*others.values()))
    for path in listing.skipped[HIDDEN]:  # an output that has no shard yet shows only there
        above, mark, _ = f"{path}/".partition(f"/{WORK_FOLDER}/")
        if mark and is_output(locate(above)):
            outputs[listing.found_by[path]].setdefault(locate(above), [])
    for pattern, found in outputs.items():
        if _were_made_from(found, others[pattern]) or any(map(is_data, others[pattern])):
            _leave_out(listing, found)
        elif unfinished := [folder for folder in found if not read_manifest(folder)]:
            raise unfinished_error(unfinished[0])
    refuse_pointers(listing)
    keep_saved_rows(listing)
    leave_out_loaders(listing)
    return listing


def unfinished_error(folder: Location) -> JobError:
    """Makes the error for an output folder that has work in it, and no manifest."""
    return JobError(f"{folder} is unfinished. Run its job again, or wait for it.")


def _is_output(folder: Location) -> bool:
    """Whether a folder is an output of ours, finished or not."""
    with suppress(PermissionError):
        return bool(storage.children(folder / WORK_FOLDER) or read_manifest(folder))
    return False


def _were_made_from(outputs: Iterable[Location], files: list[InputFile]) -> bool:
    """Whether the manifest of one of these outputs lists one of the files as its input."""
    manifests = filter(None, map(read_manifest, outputs)) if files else ()
    inputs = (file for one in manifests for file in (one["input"] or {}).get("files", ()))
    return not {file["path"] for file in inputs}.isdisjoint(file.path for file in files)


def _leave_out(listing: Listing, outputs: dict[Location, list[str]]) -> None:
    """Skips the files of these outputs, and reports each output once in their place."""
    paths = {path for own in outputs.values() for path in own}
    folders = tuple(f"{folder}/" for folder in outputs)
    listing.files = [file for file in listing.files if file.path not in paths]
    for skipped in listing.skipped.values():
        skipped[:] = [path for path in skipped if not path.startswith(folders)]
    for folder, own in outputs.items():
        listing.sizes[str(folder)] = sum(listing.sizes[path] for path in own)
    listing.skipped["an output of beam-jobs; name it to read it"] += map(str, outputs)


def _refuse_others_work(listing: Listing) -> None:
    """Raises JobError if a folder holds what a download or another tool keeps while it works."""
    found_by = dict(listing.found_by)
    for cache in (Path(path) for path in listing.skipped[HIDDEN] if path.endswith("/.cache")):
        for part in cache.glob("huggingface/download/**/*.incomplete"):  # what `hf download` keeps
            found_by[str(part)] = found_by[str(cache)]
    for path, pattern in found_by.items():
        # A user who points into such a folder means it.
        is_unfinished = _OTHERS_WORK.search(path) and not _OTHERS_WORK.search(pattern)
        if is_unfinished and not listing.globs.excludes(path, pattern):
            raise JobError(
                f"{one_line(path)} shows that a download or a job in {pattern} has not finished.\n"
                "Wait for it, or delete this if it is left over, or leave it out with `exclude`."
            )


_STATE = "state.json"


def leave_out_loaders(listing: Listing) -> None:
    """Skips a lone Python file beside dataset_infos.json: the data set's loading script."""
    infos = (path for path in listing.found_by if path.endswith("/dataset_infos.json"))
    for folder in map(os.path.dirname, infos):
        beside = (file for file in listing.files if os.path.dirname(file.path) == folder)
        scripts = [file for file in beside if file.name.endswith(".py") and not file.named]
        if len(scripts) == 1 and not listing.globs.include:
            listing.leave_out({scripts[0].path}, "a data set's loading script")


def keep_saved_rows(listing: Listing) -> None:
    """Skips the Arrow files that a saved data set does not list, which are caches of `map`."""
    arrows = [file for file in listing.files if not file.named and file.name.endswith(".arrow")]
    for folder, pattern in {f.location.parent: listing.found_by[f.path] for f in arrows}.items():
        state = storage.read_json(folder / _STATE)
        if not isinstance(state, dict) or "_data_files" not in state:
            continue
        listed = [str(folder / entry["filename"]) for entry in state["_data_files"]]
        for path in listed:
            if path not in listing.found_by and would_match(pattern, path):
                raise JobError(f"{one_line(path)} is missing, and {folder / _STATE} lists it.")
        beside = {file.path for file in arrows if file.location.parent == folder}
        listing.leave_out(beside.difference(listed), f"not listed in {_STATE}")
        unnamed = {file.path for file in listing.files if not file.named}
        listing.leave_out(unnamed & {str(folder / _STATE)}, NOT_DATA)
