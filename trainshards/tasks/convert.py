"""What a conversion hands on from the outputs that it reads."""

from collections.abc import Sequence
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import are_conversations, origin_of, shared_settings
from trainshards.catalog.outputs import Output, take_outputs
from trainshards.catalog.tokenizers import holder_of_tokenizer
from trainshards.core.errors import JobError
from trainshards.inputs.stored.source import StoredSource
from trainshards.storage.listing import Globs
from trainshards.storage.locations import locate
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer


def shared_origin(outputs: Sequence[Output]) -> tuple[dict[str, Any] | None, SavedTokenizer | None]:
    """Gives the job that made the outputs' rows with their shared settings, and their tokenizer."""
    if not outputs:
        return None, None
    tokenizer = None
    if holder := holder_of_tokenizer(outputs):
        tokenizer = _tokenizer_of(holder)
    jobs, settings = zip(*(origin_of(output.manifest) for output in outputs), strict=True)
    shared = shared_settings(settings)
    if any(one.get("has_pieces") for one in settings):
        shared["has_pieces"] = True
        lengths = [one.get("fim_length") for one in settings if one.get("has_pieces")]
        if all(lengths):
            shared["fim_length"] = max(filter(None, lengths))
    if {one.get("fit") for one in settings} == {"pack", "concat"}:
        shared["fit"] = "concat"  # either may have cut documents
    return {"job": jobs[0], "settings": shared}, tokenizer


def settings_of_chats(paths: Sequence[str], output: str, globs: Globs) -> dict[str, Any] | None:
    """Gives the settings that the outputs among the paths share, if they hold conversations.

    Gives None if none of them does, and raises JobError if only some do.
    """
    listing = StoredSource(paths, globs=globs).listing([str(locate(output))])
    outputs = [found for found, _ in take_outputs(listing)]
    origins = {one.folder: origin_of(one.manifest)[1] for one in outputs}
    chats = [folder for folder, settings in origins.items() if are_conversations(settings)]
    if not chats:
        return None
    if others := [folder for folder in origins if folder not in chats]:
        raise JobError(
            f"{chats[0]} holds conversations, which are never cut, and {others[0]} does not. "
            "So they cannot be laid out together."
        )
    return shared_settings(list(origins.values()))


def _tokenizer_of(output: Output) -> SavedTokenizer:
    """Loads an output's tokenizer, from the files that the manifest lists and after their check."""
    folder, listed = output.folder / TOKENIZER_FOLDER, output.check_files(f"{TOKENIZER_FOLDER}/")
    present = storage.files_under(folder)
    strays = [name for name in present if f"{TOKENIZER_FOLDER}/{name}" not in listed]
    tokenizer = SavedTokenizer.in_folder(folder, output.manifest["tokenizer"] or {})
    return tokenizer.with_files(dict.fromkeys(strays))
