"""What a conversion hands on from the outputs that it reads."""

from collections.abc import Sequence
from typing import Any

from trainshards.catalog.manifest import origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer


def shared_origin(outputs: Sequence[Output]) -> tuple[dict[str, Any] | None, SavedTokenizer | None]:
    """The job that made the rows, and its tokenizer."""
    tokenizers = {
        output.manifest["tokenizer"]["fingerprint"]: output
        for output in outputs
        if output.manifest["tokenizer"]
    }
    # Outputs may differ in the special ids that their jobs looked up.
    if len({_definition(output) for output in tokenizers.values()}) > 1:
        one, other, *_ = (output.folder for output in tokenizers.values())
        raise JobError(f"{one} and {other} have different tokenizers, so their ids do not mix.")
    if not outputs:
        return None, None
    job, settings = origin_of(outputs[0].manifest)
    shared = {
        name: value
        for name, value in settings.items()
        if all(origin_of(output.manifest)[1].get(name) == value for output in outputs)
    }
    tokenizer = None
    if holder := next(iter(tokenizers.values()), None):
        folder = holder.folder / TOKENIZER_FOLDER
        tokenizer = SavedTokenizer.in_folder(folder, holder.manifest["tokenizer"] or {})
    return {"job": job, "settings": shared}, tokenizer


def _definition(output: Output) -> str | None:
    wanted = f"{TOKENIZER_FOLDER}/tokenizer.json"
    return next((f["crc32c"] for f in output.manifest["files"] if f["path"] == wanted), None)
