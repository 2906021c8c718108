"""Whether the ids of several outputs mean the same."""

import json
from collections.abc import Sequence
from typing import Any

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError

_DEFINITION = "tokenizer/tokenizer.json"


def holder_of_tokenizer(outputs: Sequence[Output]) -> Output | None:
    """One whose tokenizer serves for all, if any has one. Raises JobError if there is none such.

    A tokenizer serves for another if it only has more special tokens, as after `fim_rate`.
    """
    holders = {_checksum(one): one for one in reversed(outputs) if one.manifest["tokenizer"]}
    if not holders:
        return None
    largest = max(holders.values(), key=lambda one: (one.manifest["tokenizer"] or {})["vocab_size"])
    for other in holders.values():
        if other is not largest and not _extends(_definition(largest), _definition(other)):
            raise JobError(
                f"{other.folder} and {largest.folder} have different tokenizers, so their ids do "
                f"not mix.\nMake both with one, such as {largest.folder / 'tokenizer'}."
            )
    return largest


def _checksum(output: Output) -> str | None:
    """Outputs may differ in the special ids that their jobs looked up, so the file decides."""
    return next((f["crc32c"] for f in output.manifest["files"] if f["path"] == _DEFINITION), None)


def _definition(output: Output) -> dict[str, Any]:
    output.check_files(_DEFINITION)
    return dict(json.loads((output.folder / _DEFINITION).read_bytes()))


def _extends(larger: dict[str, Any], smaller: dict[str, Any]) -> bool:
    more, fewer = ({t["id"]: t for t in one.pop("added_tokens")} for one in (larger, smaller))
    is_kept = all(
        more.get(id, {}).get("content") == token["content"] for id, token in fewer.items()
    )
    are_special = all(token["special"] for id, token in more.items() if id not in fewer)
    return is_kept and are_special and larger == smaller
