"""The file with which a reader checks a block of a shard without the rest of it.

Each part of an output has one, if it has a shard's file of more than one block. For those files,
in the order of their paths, it holds each block's CRC-32C as a little-endian u32.
"""

import base64
from collections.abc import Iterator, Mapping

import numpy as np

from trainshards.catalog.manifest import FileEntry, Manifest, in_part
from trainshards.storage.checksums import CHECKED_BYTES


def name_in(part: int) -> str:
    """Gives the path, within the output, of one part's file of checksums."""
    return f"{in_part('blocks', part)}.crc32c"


def packed(checksums: list[int]) -> str:
    """Encodes the checksums of one file's blocks as text. A file of one block needs none."""
    content = np.array(checksums, "<u4").tobytes() if len(checksums) > 1 else b""
    return base64.b64encode(content).decode()


def content_of(shares: Mapping[str, str]) -> Iterator[bytes]:
    """Yields the content of a part's file, from what `packed` gave for each path."""
    return (base64.b64decode(shares[path]) for path in sorted(shares))


def places_in(manifest: Manifest) -> dict[str, tuple[FileEntry, int]]:
    """Maps each file of several blocks to the file with its checksums, and their offset there."""
    others, places = {file["path"]: file for file in manifest["files"]}, {}
    used = dict.fromkeys(range(len(manifest["parts"])), 0)
    files = ((f["path"], f["bytes"], s["part"]) for s in manifest["shards"] for f in s["files"])
    for path, size, part in sorted(files):
        if size > CHECKED_BYTES and (holder := others.get(name_in(part))):
            places[path] = holder, used[part]
            used[part] += 4 * -(-size // CHECKED_BYTES)
    return places
