"""What an appended part must share with the output, and how it joins the manifest.

A function that takes a `Target` without an earlier output leaves what it is given as it is.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from trainshards import storage
from trainshards.catalog.manifest import Identity, Manifest, schema_of, shared_settings
from trainshards.core.chunk import Numbering
from trainshards.core.errors import JobError
from trainshards.core.stats import ColumnStats, TableStats
from trainshards.formats.base import Format
from trainshards.sink.funnel import summed
from trainshards.sink.provenance.file_lists import has_stamps
from trainshards.sink.provenance.identity import (
    FILES_LISTED,
    differences,
    json_digest,
    settings_for_readers,
)
from trainshards.sink.provenance.opened_files import changes_since
from trainshards.sink.rejects import merged_reasons
from trainshards.sink.staging.checks import Width
from trainshards.sink.target import Target


def other_settings(old: Manifest, target: Target) -> list[str]:
    """Lists what differs between an output and a run, apart from the input."""
    changes = differences(*_with_shared_options(old, target.identity), target.command)
    return [*changes, *changes_since(old, target)]


def check_may_append(target: Target, *, has_new_files: bool) -> None:
    """Raises JobError, saying what differs, unless this run makes its rows as the earlier did."""
    assert target.earlier
    changes = other_settings(target.earlier, target)
    if changes:
        headline = f"Nothing was appended, since {target.output} was made otherwise:"
        remedy = "Use the same settings, or choose another output folder."
        raise JobError("\n".join([headline, *(f"  {change}" for change in changes), remedy]))
    # 0.2.0 did not record the files that steps read. With a new input file the steps run, and
    # `stage_opened_files` sees whether they read any. Without one, nothing can tell.
    if target.has_user_code and not has_new_files and not has_stamps(target.earlier, part=-1):
        raise JobError(
            f"No input file is new, but {target.output} may be out of date, since it does not "
            "record which files your steps read.\nMake it again with `overwrite=True`."
        )


def with_earlier_schema(target: Target, stats: TableStats) -> TableStats:
    """Gives the new rows' columns the order and the types of the output's, or raises JobError."""
    if target.earlier is None or not stats.rows:
        return stats
    old = schema_of(target.earlier)
    new = [column for column in stats.columns if not column.is_auxiliary]
    if {column.name for column in old} == {column.name for column in new}:
        entries = [stats.of(column.name).merged(ColumnStats(column)) for column in old]
        if [entry.column.bare for entry in entries] == [column.bare for column in old]:
            own = (replace(stats.of(column.name), column=column) for column in old)
            auxiliary = [entry for entry in stats.by_column if entry.column.is_auxiliary]
            return replace(stats, by_column=(*own, *auxiliary))
    before, now = (", ".join(f"{c.name} {c.describe()}" for c in side) for side in (old, new))
    raise JobError(
        f"Nothing was appended, since {target.output} has the columns {before}, "
        f"and the new rows have {now}."
    )


def like_earlier(target: Target, format: Format, split: str) -> Format:
    """Gives the variant of a format, such as its token type, that the output's shards have."""
    earlier = target.earlier["shards"] if target.earlier else []
    shards = [shard for shard in earlier if shard["format"] == format.name]
    if not shards:
        return format
    shard = next((shard for shard in shards if shard["split"] == split), shards[0])
    with storage.open_binary(target.output / shard["files"][0]["path"]) as file:
        return format.like(file)


def earlier_widths(target: Target) -> Iterator[Width]:
    """Yields the width of each column in which all the output's rows are equally long."""
    if target.earlier is None:
        return
    rows = target.earlier["counts"]["rows_written"]
    for name, (shortest, longest) in target.earlier["lengths"].items():
        if shortest == longest:
            yield Width(name, longest, str(target.output), rows)


def numbered_after_earlier(
    target: Target, split: str, numbered: tuple[Numbering, ...]
) -> tuple[Numbering, ...]:
    """Makes the columns that number a split's rows go on from those of its earlier parts."""
    earlier = target.earlier["splits"] if target.earlier else {}
    rows = earlier.get(split, {}).get("rows", 0)
    return tuple(n._replace(first=n.first + rows) if n.counts == "row" else n for n in numbered)


def _with_shared_options(old: Identity, new: Identity) -> tuple[Identity, Identity]:
    """Gives copies of both in which the sources can be compared.

    A source describes only those of its options that apply to the files that it found. The new
    files may be of another kind than the old, and that alone is no change of settings.
    """
    before, now = copy.deepcopy(old), copy.deepcopy(new)
    for one, other in zip(before["pipeline"] or (), now["pipeline"] or (), strict=False):
        shared = one[0]["settings"].keys() & other[0]["settings"].keys()
        shared -= {"files", "paths_digest", "records_per_chunk"}  # parts may differ in these
        # An option that applies only now is compared by its flag.
        flags = (other[0]["settings"].keys() - shared) & old["settings"].keys()
        for source, side in ((one[0], old), (other[0], new)):
            source["settings"] = {name: source["settings"][name] for name in shared}
            source["settings"] |= {name: side["settings"].get(name) for name in flags}
        # A source's revision only rises, so a higher one in the output marks no correction.
        one[0]["revision"] = min(source.get("revision", 0) for source in (one[0], other[0]))
    return before, now


def with_part(target: Target, new: Manifest) -> Manifest:
    """Gives the earlier output's manifest with one part more, which `new` describes alone."""
    old = target.earlier
    assert old
    counts = Counter((shard["format"], shard["split"]) for shard in old["shards"])
    added = [s | {"index": s["index"] + counts[s["format"], s["split"]]} for s in new["shards"]]
    lengths = {name: own + new["lengths"].get(name, []) for name, own in old["lengths"].items()}
    whole = {
        "version": old["version"],
        "settings": _settings(target, old),
        "input": _joined_input(old["input"], new["input"]),
        "schema": old["schema"],
        "lengths": {name: [min(ends), max(ends)] for name, ends in lengths.items()},
        "counts": summed(old["counts"], new["counts"]),
        "counts_by_step": summed(old["counts_by_step"], new["counts_by_step"]),
        "funnel": summed(old["funnel"], new["funnel"]),
        "reject_reasons": merged_reasons(old["reject_reasons"], new["reject_reasons"]),
        "tokenizer_backends": sorted({*old["tokenizer_backends"], *new["tokenizer_backends"]}),
        "splits": dict(sorted(summed(old["splits"], new["splits"]).items())),
        "formats": old["formats"],
        "files": [*old["files"], *new["files"]],
        "shards": sorted(
            [*old["shards"], *added], key=lambda s: (old["formats"].index(s["format"]), s["split"])
        ),
        "dedup_keys": [*old["dedup_keys"], *new["dedup_keys"]],
        "parts": [*old["parts"], *new["parts"]],
        "origins": {
            split: [*old["origins"].get(split, ()), *new["origins"].get(split, ())]
            for split in sorted({*old["origins"], *new["origins"]})
        },
    }
    return cast(Manifest, {**new, **whole})


def _settings(target: Target, old: Manifest) -> dict[str, Any]:
    """Gives the output's settings. Of a conversion's origin, it keeps what all parts share."""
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
