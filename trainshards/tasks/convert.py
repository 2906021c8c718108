"""What a conversion hands on from the outputs that it reads."""

from collections.abc import Sequence
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import origin_of, shared_settings
from trainshards.catalog.outputs import Output
from trainshards.catalog.tokenizers import holder_of_tokenizer
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer


def shared_origin(outputs: Sequence[Output]) -> tuple[dict[str, Any] | None, SavedTokenizer | None]:
    """The job that made the rows, and its tokenizer."""
    if not outputs:
        return None, None
    tokenizer = None
    if holder := holder_of_tokenizer(outputs):
        tokenizer = _tokenizer_of(holder)
    jobs, settings = zip(*(origin_of(output.manifest) for output in outputs), strict=True)
    shared = shared_settings(settings)
    if any(one.get("has_pieces") for one in settings):
        shared["has_pieces"] = True
    if {one.get("fit") for one in settings} == {"pack", "concat"}:
        shared["fit"] = "concat"  # either may have cut documents
    return {"job": jobs[0], "settings": shared}, tokenizer


def _tokenizer_of(output: Output) -> SavedTokenizer:
    """It has only the files that the manifest lists, and they have their checksums."""
    folder, listed = output.folder / TOKENIZER_FOLDER, output.check_files(f"{TOKENIZER_FOLDER}/")
    present = storage.files_under(folder)
    strays = [name for name in present if f"{TOKENIZER_FOLDER}/{name}" not in listed]
    tokenizer = SavedTokenizer.in_folder(folder, output.manifest["tokenizer"] or {})
    return tokenizer.with_files(dict.fromkeys(strays))
