"""The folders of Hugging Face's `datasets`: from `save_to_disk`, or cloned from the hub."""

import os

from trainshards import storage
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.globs import would_match
from trainshards.storage.listing import NOT_DATA, Listing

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
