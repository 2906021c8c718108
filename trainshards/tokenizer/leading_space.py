"""Many tokenizers put a space before a text, which is wrong in the middle of a document."""

import json
from collections.abc import Iterator
from typing import Any


def without_leading_space(definition: str) -> str | None:
    """The tokenizer.json of one that adds none, or None if there is nothing to change."""
    content = json.loads(definition)
    steps = [*_steps(content.get("normalizer")), *_steps(content.get("pre_tokenizer"))]
    if any(step["type"] == "WhitespaceSplit" for step in steps):  # each word needs its space
        return None
    before = json.dumps(steps)
    for step in steps:
        if step["type"] == "Prepend":
            step["prepend"] = ""
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step.get("add_prefix_space"):
            step["add_prefix_space"] = False
    return None if json.dumps(steps) == before else json.dumps(content)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step:
        yield step
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
