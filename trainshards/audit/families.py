"""What a user must know of MindRecord splits with very many shards."""

from collections import defaultdict
from collections.abc import Iterator

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.formats.mindrecord import LARGEST_FAMILY, MindRecord
from trainshards.formats.mindrecord.header import header_json


def family_remarks(output: Output) -> Iterator[str]:
    """Yields a note or a warning for each split with more files than MindSpore opens at once.

    A family is the files that one header lists. This reads a header, so verify the files first.
    """
    paths: dict[tuple[str, int], list[str]] = defaultdict(list)
    for shard in output.manifest["shards"]:
        if shard["format"] == MindRecord.name:
            paths[shard["split"], shard["part"]].append(shard["files"][0]["path"])
    for (split, _), own in paths.items():
        if len(own) <= LARGEST_FAMILY:
            continue
        with storage.open_binary(output.folder / own[0]) as file:
            size = len(header_json(file)["shard_addresses"])
        if size > LARGEST_FAMILY:
            yield (
                f"Warning: {split} is one MindRecord family of {size:,} files, which MindSpore "
                "opens slowly or not at all. `beam-jobs convert` writes it with fewer."
            )
        else:
            yield (
                f"Note: The {len(own):,} MindRecord shards of {split} are "
                f"{-(-len(own) // size):,} families of up to {size:,}. One name gives MindDataset "
                "only its own family, so give it a list."
            )
