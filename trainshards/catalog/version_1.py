"""Fills in what a manifest of format version 1 left to the names of its job and its columns."""

from dataclasses import asdict, replace
from typing import Any

from trainshards.core.columns import TOKENS, Column
from trainshards.core.conventions import usual_roles

LATER_KEYS = ("pipeline", "counts_by_step")
_OBJECTIVES = {"codegeex": "causal_lm", "lm_corpus": "causal_lm"}


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """Changes `manifest` in place. Its `format_version` goes on telling what is on the disk."""
    origin = manifest["settings"].get("converted_from") or manifest
    settings, lengths = origin["settings"], manifest["lengths"]
    if origin["job"] in _OBJECTIVES:
        settings["objective"] = _OBJECTIVES[origin["job"]]

    def is_as_long(name: str, other: str) -> bool:
        is_own_text = origin["job"] == "dialog" and name == "labels"
        return lengths.get(name) == lengths.get(other) and not is_own_text

    columns = usual_roles([Column.from_json(entry) for entry in manifest["schema"]], is_as_long)
    if origin["job"] == "codegeex":
        columns = [
            replace(c, pad=settings.get("eod_id")) if c.role == TOKENS else c for c in columns
        ]
    manifest["schema"] = [asdict(column) | {"shape": list(column.shape)} for column in columns]
    manifest["counts"].setdefault("records_filtered", 0)
    return manifest | {"pipeline": None, "counts_by_step": {}}
