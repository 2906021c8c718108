"""Whether the ids of several outputs mean the same."""

import json
from collections.abc import Sequence
from typing import Any

from trainshards.catalog.manifest import are_conversations, origin_of, schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.columns import MESSAGES, with_role
from trainshards.core.errors import JobError

_DEFINITION = "tokenizer/tokenizer.json"
_TEMPLATES = ("tokenizer/chat_template.jinja", "tokenizer/additional_chat_templates/tool_use.jinja")


def holder_of_tokenizer(outputs: Sequence[Output]) -> Output | None:
    """Picks an output whose tokenizer serves for all, or None if none of them has one.

    A tokenizer serves for another if it only has more special tokens, as after `fim_rate`. Raises
    JobError if none does, or if outputs of conversations differ in their template.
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
    _require_one_template([one for one in outputs if are_conversations(origin_of(one.manifest)[1])])
    return largest


def _require_one_template(chats: Sequence[Output]) -> None:
    """Raises JobError if the chat templates differ, since a model sees only one in use."""
    # Prompts for RL are rendered by their trainer, with one set of arguments for all.
    prompts = (one for one in chats if with_role(schema_of(one.manifest), MESSAGES))
    given = {_arguments_of(one): one.folder for one in prompts}
    if len(given) > 1:
        first, second, *_ = given.values()
        raise JobError(
            f"{first} and {second} were made with different template_arguments, and their trainer "
            "takes only one set. Make both with the same."
        )
    for path in _TEMPLATES:
        holders = {_checksum(one, path): one for one in chats}
        texts = {_template(one, path): one for one in holders.values()} if len(holders) > 1 else {}
        if len(texts) > 1:
            one, other, *_ = (output.folder for output in texts.values())
            raise JobError(
                f"{one} and {other} were made with different chat templates, so they do not mix.\n"
                f"Make both with one, such as the tokenizer {one / 'tokenizer'}."
            )


def _arguments_of(output: Output) -> str:
    arguments = json.loads(origin_of(output.manifest)[1].get("template_arguments") or "{}")
    return json.dumps(arguments, sort_keys=True)


def _template(output: Output, path: str) -> tuple[bytes, ...]:
    """Reads a saved template as lines, since Jinja ignores the kind of their ends."""
    return tuple(
        (output.folder / path).read_bytes().splitlines() if output.check_files(path) else ()
    )


def _checksum(output: Output, path: str = _DEFINITION) -> str | None:
    """Gives a saved file's checksum. Outputs of one tokenizer may record other special ids."""
    return next((f["crc32c"] for f in output.manifest["files"] if f["path"] == path), None)


def _definition(output: Output) -> dict[str, Any]:
    output.check_files(_DEFINITION)
    return dict(json.loads((output.folder / _DEFINITION).read_bytes()))


def _extends(larger: dict[str, Any], smaller: dict[str, Any]) -> bool:
    """Whether a tokenizer differs from another only by having more special tokens."""
    more, fewer = ({t["id"]: t for t in one.pop("added_tokens")} for one in (larger, smaller))
    is_kept = all(
        more.get(id, {}).get("content") == token["content"] for id, token in fewer.items()
    )
    are_special = all(token["special"] for id, token in more.items() if id not in fewer)
    return is_kept and are_special and larger == smaller
