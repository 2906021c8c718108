"""Adding a part to a finished output: what the new rows must share with the old."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from trainshards import storage
from trainshards.catalog.manifest import Identity, Manifest, schema_of
from trainshards.core.errors import JobError
from trainshards.core.stats import ColumnStats, TableStats
from trainshards.formats.base import Format
from trainshards.sink.provenance.identity import differences
from trainshards.sink.provenance.input_list import has_stamps
from trainshards.sink.provenance.opened_files import changes_since
from trainshards.sink.staging.widths import Width
from trainshards.sink.target import Target


def other_settings(old: Manifest, target: Target) -> list[str]:
    """What differs between an output and a run, apart from the input."""
    changes = differences(*_with_shared_options(old, target.identity), target.command)
    return [*changes, *changes_since(old, target)]


def check_may_append(target: Target, *, has_new_files: bool) -> None:
    """Raises JobError, saying what differs, unless this run makes its rows as the earlier did."""
    assert target.earlier
    if changes := other_settings(target.earlier, target):
        headline = f"Nothing was appended, since {target.output} was made otherwise:"
        remedy = "Use the same settings, or choose another output folder."
        raise JobError("\n".join([headline, *(f"  {change}" for change in changes), remedy]))
    # Only running the steps on a new file would show whether they read any other.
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
    """The variant of a format whose shards go with those that the output has."""
    shards = [s for s in (target.earlier or {"shards": []})["shards"] if s["format"] == format.name]
    if not shards:
        return format
    shard = next((shard for shard in shards if shard["split"] == split), shards[0])
    with storage.open_binary(target.output / shard["files"][0]["path"]) as file:
        return format.like(file)


def earlier_widths(target: Target) -> Iterator[Width]:
    """Of the output's columns whose rows have one width."""
    if target.earlier is None:
        return
    rows = target.earlier["counts"]["rows_written"]
    for name, (shortest, longest) in target.earlier["lengths"].items():
        if shortest == longest:
            yield Width(name, longest, str(target.output), rows)


def _with_shared_options(old: Identity, new: Identity) -> tuple[Identity, Identity]:
    """A source describes only those of its options that apply to the files that it found."""
    before, now = copy.deepcopy(old), copy.deepcopy(new)
    for one, other in zip(before["pipeline"] or (), now["pipeline"] or (), strict=False):
        shared = (one[0]["settings"].keys() & other[0]["settings"].keys()) - {"files"}
        # An option that applies only now is compared by its flag.
        flags = (other[0]["settings"].keys() - shared) & old["settings"].keys()
        for source, side in ((one[0], old), (other[0], new)):
            source["settings"] = {name: source["settings"][name] for name in shared}
            source["settings"] |= {name: side["settings"].get(name) for name in flags}
        # A source's revision only rises, so a higher one in the output marks no correction.
        one[0]["revision"] = min(source.get("revision", 0) for source in (one[0], other[0]))
    return before, now
