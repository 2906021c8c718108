"""What a conversion hands on from the outputs that it reads."""

from collections.abc import Sequence
from typing import Any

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
        folder = holder.folder / TOKENIZER_FOLDER
        tokenizer = SavedTokenizer.in_folder(folder, holder.manifest["tokenizer"] or {})
    jobs, settings = zip(*(origin_of(output.manifest) for output in outputs), strict=True)
    return {"job": jobs[0], "settings": shared_settings(settings)}, tokenizer
