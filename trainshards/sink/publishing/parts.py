"""The manifest of an output that has gained a part."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

from trainshards.catalog.manifest import Manifest, shared_settings
from trainshards.sink.layout.rejects import merged_reasons
from trainshards.sink.provenance.identity import FILES_LISTED, json_digest, settings_for_readers
from trainshards.sink.target import Target


def with_part(target: Target, new: Manifest) -> Manifest:
    """The manifest of the earlier output with a part more. `new` describes that part alone."""
    old = target.earlier
    assert old
    counts = Counter((shard["format"], shard["split"]) for shard in old["shards"])
    added = [s | {"index": s["index"] + counts[s["format"], s["split"]]} for s in new["shards"]]
    splits = _summed(old["splits"], new["splits"])
    whole = {
        "version": old["version"],
        "settings": _settings(target, old),
        "input": _joined_input(old["input"], new["input"]),
        "schema": old["schema"],
        "lengths": {
            name: [min(ends := own + new["lengths"].get(name, [])), max(ends)]
            for name, own in old["lengths"].items()
        },
        "counts": _summed(old["counts"], new["counts"]),
        "counts_by_step": _summed(old["counts_by_step"], new["counts_by_step"]),
        "reject_reasons": merged_reasons(old["reject_reasons"], new["reject_reasons"]),
        "tokenizer_backends": sorted({*old["tokenizer_backends"], *new["tokenizer_backends"]}),
        "splits": dict(sorted(splits.items())),
        "formats": old["formats"],
        "files": [*old["files"], *new["files"]],
        "shards": sorted(
            [*old["shards"], *added], key=lambda s: (old["formats"].index(s["format"]), s["split"])
        ),
        "parts": [*old["parts"], *new["parts"]],
    }
    return cast(Manifest, {**new, **whole})


def _settings(target: Target, old: Manifest) -> dict[str, Any]:
    settings = settings_for_readers(old, target.identity, target.command)
    if "converted_from" in settings:
        origins = [side.get("converted_from") for side in (old["settings"], settings)]
        known = [origin["settings"] for origin in origins if origin]
        shared = origins[0] and origins[1] and origins[0] | {"settings": shared_settings(known)}
        settings["converted_from"] = shared
    return settings


def _joined_input(old: Any, new: Any) -> dict[str, Any]:
    return {
        "fingerprint": json_digest([old["fingerprint"], new["fingerprint"]]),
        "file_count": old["file_count"] + new["file_count"],
        "bytes": old["bytes"] + new["bytes"],
        "files": [*old["files"], *new["files"]][:FILES_LISTED],
    }


def _summed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Adds numbers of one name, at any depth."""
    total = dict(old)
    for name, value in new.items():
        is_nested = isinstance(value, dict)
        total[name] = _summed(old.get(name, {}), value) if is_nested else old.get(name, 0) + value
    return total
