"""Finds the shards of the one data set that a path names, for `trainshards.open`."""

from pathlib import Path

from trainshards.catalog.foreign import TABLE, all_shards, is_shard, of_one_kind, with_prefixes
from trainshards.catalog.gaps import check_numbers
from trainshards.catalog.manifest import WORK_FOLDER, read_manifest
from trainshards.catalog.outputs import Output, take_outputs
from trainshards.catalog.search import find_input, unfinished_error
from trainshards.catalog.shard import StoredShard
from trainshards.core.errors import JobError
from trainshards.storage.listing import as_patterns
from trainshards.storage.locations import PathLike, locate


def find_shards(
    path: PathLike, split: str, format: str | None
) -> tuple[list[StoredShard], Output | None]:
    """Gives the shards of one split, and their output, which is None if they are another tool's.

    Raises JobError unless the path is exactly one data set.
    """
    folder = locate(path)
    if manifest := read_manifest(folder):
        choices = ("split", split, manifest["splits"]), ("format", format, manifest["formats"])
        for kind, name, present in choices:
            if name is not None and name not in present:
                raise JobError(f"{folder} has no {kind} {name!r}. It has: {', '.join(present)}.")
        entries = [
            e for e in manifest["shards"] if e["split"] == split and format in (None, e["format"])
        ]
        output = Output(folder, manifest)
        shards = output.shards(entries)
        # A job removes the manifest before it replaces any file. So if the manifest is still there,
        # the files that were just looked up are the ones that it lists.
        if isinstance(folder, Path) and read_manifest(folder) != manifest:
            return find_shards(path, split, format)
        return shards, output
    if (folder / WORK_FOLDER).is_dir():
        raise unfinished_error(folder)
    listing = find_input(with_prefixes(as_patterns(path)), (), is_shard)
    outputs = take_outputs(listing)
    foreign = all_shards(listing)
    # A trainer cannot open a table, so one is left out if there is anything else.
    others = [shard for shard in foreign if shard.format != TABLE]
    foreign = of_one_kind(listing, others if others or outputs else foreign, has_options=False)
    if not (outputs or foreign):
        raise listing.nothing_found("shard")
    if table := next((shard for shard in foreign if shard.format == TABLE), None):
        raise JobError(f"{table.path} is CSV or TSV. Make shards of it with `beam-jobs convert`.")
    check_numbers(listing, (file.path for shard in foreign for file in shard.files))
    if len(outputs) + bool(foreign) > 1 or len({s.split for _, own in outputs for s in own}) > 1:
        raise JobError(f"{path} holds several data sets. Open one, or join them with convert.")
    shards = foreign or outputs[0][1]
    if len({shard.split for shard in shards}) > 1:  # nanoGPT's folder
        shards = [shard for shard in shards if shard.split == split] or shards
    check_choice(str(path), shards, split, format)
    return shards, None if foreign else outputs[0][0]


def check_choice(path: str, shards: list[StoredShard], split: str, format: str | None) -> None:
    """Raises JobError if shards that a path has already picked are of another split or format.

    The split "train" is the default, so it passes with any shards.
    """
    if split not in ("train", shards[0].split):
        raise JobError(f"{path} is not the split {split!r}. Give the output folder's path.")
    if format not in (None, shards[0].format):
        raise JobError(f"{path} is {shards[0].format}, not {format}.")
