"""Adding a part to a finished output: whether that is allowed, and what the whole then is."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from trainshards import storage
from trainshards.catalog.manifest import Identity, Manifest, schema_of, shared_settings
from trainshards.core.columns import is_auxiliary
from trainshards.core.errors import JobError
from trainshards.core.profile import ColumnProfile, Profile
from trainshards.formats.base import Format
from trainshards.sink.identity import FILES_LISTED, differences, digest_of, settings_for_readers
from trainshards.sink.rejects import merged_reasons
from trainshards.sink.target import Target
from trainshards.sink.widths import Width
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held


def other_settings(old: Manifest, target: Target) -> list[str]:
    """What differs between an output and a run, apart from the input."""
    return differences(*_but_for_input(old, target.identity), target.command)


def check_may_append(target: Target) -> None:
    """Raises JobError, saying what differs, unless this run makes its rows as the earlier did."""
    assert target.earlier
    if changes := other_settings(target.earlier, target):
        headline = f"Nothing was appended, since {target.output} was made otherwise:"
        remedy = "Use the same settings, or choose another output folder."
        raise JobError("\n".join([headline, *(f"  {change}" for change in changes), remedy]))


def lookalike_warnings(held: Held, new: Sequence[InputFile]) -> Iterator[str]:
    """Files are known by their paths, so one that was moved would be taken in twice."""
    by_name = {(os.path.basename(path), size): path for path, (size, _) in held.items()}
    by_version = {facts: path for path, facts in held.items()}
    for file in new:
        old = by_name.get((file.name, file.size)) or by_version.get((file.size, file.version))
        if old and not os.path.exists(old):
            yield (
                f"Warning: {file.path} is new, and looks like {old}, which the output holds. "
                "If it was only moved, its records will be in the output twice."
            )
            return


def conformed(target: Target, profile: Profile) -> Profile:
    """Gives the new rows' columns the order and the types of the output's, or raises JobError."""
    if target.earlier is None or not profile.rows:
        return profile
    old = schema_of(target.earlier)
    new = [column for column in profile.columns if not is_auxiliary(column.name)]
    if {column.name for column in old} == {column.name for column in new}:
        entries = [profile.of(column.name).merged(ColumnProfile(column)) for column in old]
        if [entry.column.bare for entry in entries] == [column.bare for column in old]:
            own = (replace(profile.of(column.name), column=column) for column in old)
            auxiliary = profile.only(is_auxiliary).by_column
            return replace(profile, by_column=(*own, *auxiliary))
    before, now = (", ".join(f"{c.name} {c.describe()}" for c in side) for side in (old, new))
    raise JobError(
        f"Nothing was appended, since {target.output} has the columns {before}, "
        f"and the new rows have {now}."
    )


def like_earlier(target: Target, format: Format, split: str) -> Format:
    """The variant of a format whose shards go with those that the output has."""
    shards = [s for s in (target.earlier or {"shards": []})["shards"] if s["format"] == format.name]
    if not shards:
        return format
    shard = next((shard for shard in shards if shard["split"] == split), shards[0])
    with storage.open_binary(target.output / shard["files"][0]["path"]) as file:
        return format.like(file)


def earlier_widths(target: Target) -> Iterator[Width]:
    """Of the output's columns whose rows have one width."""
    for name, (shortest, longest) in target.earlier["lengths"].items() if target.earlier else ():
        if target.earlier and shortest == longest:
            rows = target.earlier["counts"]["rows_written"]
            yield Width(name, longest, str(target.output), rows)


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
        "splits": dict(sorted(splits.items())),
        "formats": old["formats"],
        "files": [*old["files"], *new["files"]],
        "shards": sorted(
            [*old["shards"], *added], key=lambda s: (old["formats"].index(s["format"]), s["split"])
        ),
        "parts": [*old["parts"], *new["parts"]],
    }
    return cast(Manifest, {**new, **whole})


def _but_for_input(old: Identity, new: Identity) -> tuple[Identity, Identity]:
    """A source describes only those of its options that apply to the files that it found."""
    before, now = (
        cast(
            Identity, {**side, "input": None, "pipeline": [list(p) for p in side["pipeline"] or ()]}
        )
        for side in (old, new)
    )
    paths = [*(before["pipeline"] or ()), *(now["pipeline"] or ())]
    shared = set.intersection(*(set(path[0]["settings"]) for path in paths)) if paths else set()
    for path in paths:
        settings = {name: path[0]["settings"][name] for name in shared - {"files"}}
        path[0] = {"name": path[0]["name"], "settings": settings}
    return before, now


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
        "fingerprint": digest_of([old["fingerprint"], new["fingerprint"]]),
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
