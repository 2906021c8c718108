"""The folders that Hugging Face's `datasets` writes with `save_to_disk`."""

from trainshards import storage
from trainshards.core.errors import JobError
from trainshards.storage.globs import would_match
from trainshards.storage.listing import Listing

METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")

_STATE = "state.json"


def keep_saved_rows(listing: Listing) -> None:
    """Of such a folder, keeps the Arrow files that it lists. The others are caches of `map`."""
    arrows = [file for file in listing.files if not file.named and file.name.endswith(".arrow")]
    for folder, pattern in {f.location.parent: listing.found_by[f.path] for f in arrows}.items():
        state = storage.read_json(folder / _STATE)
        if not isinstance(state, dict) or "_data_files" not in state:
            continue
        listed = [str(folder / entry["filename"]) for entry in state["_data_files"]]
        for path in listed:
            if path not in listing.found_by and would_match(pattern, path):
                raise JobError(f"{path} is missing, and {folder / _STATE} lists it.")
        beside = {file.path for file in arrows if file.location.parent == folder}
        listing.leave_out(beside.difference(listed), f"not listed in {_STATE}")
        metadata = {str(folder / _STATE), str(folder / METADATA[0])}
        listing.files = [file for file in listing.files if file.named or file.path not in metadata]
