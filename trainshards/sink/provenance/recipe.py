"""recipe.yaml, from which `beam-jobs run` makes an output again, and the digests in it.

The launcher knows the flags and the tokenizer. The input's checksums are known only once the
workers have read it, so the layout adds them, and compares them with those that a recipe asks for.
"""

import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trainshards.catalog.manifest import Entry
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.sink.provenance.file_lists import inputs_of, within_folder
from trainshards.sink.provenance.identity import FILES_LISTED, json_digest
from trainshards.sink.target import Target
from trainshards.tokenizer.hub import name_and_revision
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.version import __version__

RECIPE = "recipe.yaml"
Digests = Mapping[str, Any]
"""`tokenizer` is a hash, and `files` has the `bytes` and the `crc32c` of each file by its name."""

_HEAD = "# To make this output again: beam-jobs run recipe.yaml --output FOLDER\n"
_LIBRARIES = (
    *("apache-beam", "numpy", "pyarrow", "transformers", "tokenizers", "sentencepiece"),
    *("gigatoken", "fastokens", "jinja2"),
)


@functools.cache
def library_versions() -> dict[str, str]:
    """Gives the versions of this package and of the libraries that could change an output."""
    versions = {"beam-jobs": __version__}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def with_tokenizer(recipe: Mapping[str, Any], tokenizer: SavedTokenizer | None) -> dict[str, Any]:
    """Adds the digest of the tokenizer and its template, and pins a hub's name to its commit."""
    if tokenizer is None:
        return {**recipe, "digests": {}}
    digest = json_digest([tokenizer.fingerprint, tokenizer.text_of("chat_template.jinja")])
    pinned = {**recipe, "digests": {"tokenizer": digest}}
    if tokenizer.commit and "tokenizer" in recipe:
        pinned["tokenizer"] = f"{name_and_revision(recipe['tokenizer'])[0]}@{tokenizer.commit}"
    return pinned


def with_files(recipe: Mapping[str, Any], entries: Sequence[Entry]) -> dict[str, Any]:
    """Adds the digests of these input files. A long list gets one digest for all of them."""
    names = within_folder([entry["path"] for entry in entries])
    files: dict[str, Any] = {}
    for name, entry in zip(names, entries, strict=True):
        own = files[name.lstrip("/")] = {"bytes": entry["bytes"]}
        if "crc32c" in entry:
            own["crc32c"] = entry["crc32c"]
    if len(files) > FILES_LISTED:
        whole = {"bytes": sum(entry["bytes"] for entry in entries)}
        if all("crc32c" in entry for entry in entries):
            whole["digest"] = json_digest(list(files.items()))
        files = {f"the {len(files)} files": whole}
    return {**recipe, "digests": {**recipe["digests"], "files": files}}


def check_digests(expected: Digests, found: Digests) -> None:
    """Raises JobError unless they agree. A checksum that either side lacks is not compared."""
    wanted, files = expected.get("files", found["files"]), found["files"]
    faults = [f"{name} is missing" for name in wanted if name not in files]
    faults += [f"{name} is new" for name in files if name not in wanted]
    for name in (name for name in wanted if name in files):
        if any(str(files[name].get(key, own)) != str(own) for key, own in wanted[name].items()):
            faults.append(f"the content of {name} differs")
    if expected.get("tokenizer", found.get("tokenizer")) != found.get("tokenizer"):
        faults.append("the tokenizer or its chat template is another")
    if faults:
        raise JobError(
            f"The input is not the one that the recipe was made with: {one_line(faults[0])}.\n"
            "Restore it, or take `digests` out of a copy of the recipe to use it as it is now."
        )


def write_recipe(target: Target, entries: Sequence[Entry] | None) -> list[str]:
    """Has the recipe wait with the shards, and lists its path. A user's own pipeline has none.

    Raises JobError if the input, as it was read, differs from the digests that were asked for.
    """
    import yaml

    recipe = target.command.recipe
    if recipe is None or entries is None:
        return []
    if "sources" not in recipe:
        recipe = recipe if "files" in recipe["digests"] else with_files(recipe, entries)
        check_digests(target.command.from_recipe.digests, recipe["digests"])
    if target.earlier:
        earlier = [inputs_of(target.output, target.earlier, part) for part in range(target.part)]
        parts = [
            with_files({"input": [one["path"] for one in own], "digests": recipe["digests"]}, own)
            for own in (*earlier, entries)
        ]
        recipe = {n: v for n, v in recipe.items() if n not in ("input", "digests")}
        recipe["parts"] = parts
    content = {**recipe, "made_with": target.command.versions}
    text = yaml.safe_dump(_plain(content), sort_keys=False, allow_unicode=True, width=100)
    target.save(target.waiting / RECIPE, [(_HEAD + text).encode()])
    return [RECIPE]


def _plain(value: Any) -> Any:
    """Copies nested values as dicts and lists, so that YAML needs neither tags nor anchors."""
    if isinstance(value, Mapping):
        return {name: _plain(one) for name, one in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
