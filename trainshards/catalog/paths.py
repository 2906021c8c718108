"""An output may come from anyone, so the paths that it lists must not lead out of its folder."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainshards.core.errors import DamagedFileError
from trainshards.storage.locations import Location


def paths_in(manifest: Mapping[str, Any]) -> list[Any]:
    """Lists every name in a manifest that is ever joined to a folder, including the splits."""
    shards = manifest["shards"]
    return [
        *(file["path"] for shard in shards for file in shard["files"]),
        *(file["path"] for file in manifest["files"]),
        *(part["rejects"] for part in manifest.get("parts", ())),
        *{shard["split"] for shard in shards},
        *manifest["splits"],
    ]


def require_inside(paths: Iterable[Any], record: Location) -> None:
    """Raises DamagedFileError for `record`, which lists the paths, unless all lead downwards."""
    for path in paths:
        if not isinstance(path, str) or "\0" in path or {"", ".", ".."} & set(path.split("/")):
            problem = f"it lists {path!r}, which is no path inside its output"
            raise DamagedFileError.at(str(record), problem)


def is_special(location: Location) -> bool:
    """Whether it is a device, a pipe or a folder, or a link to one. Reading it may never end."""
    return isinstance(location, Path) and not location.is_file() and location.exists()


def links_out(folder: Location, path: str) -> bool:
    """Whether a symbolic link on the way to one of an output's files leads out of its folder."""
    return isinstance(folder, Path) and not _real(folder / path).is_relative_to(_real(folder))


def _real(path: Path) -> Path:
    """Follows links, and unlike `resolve` does not fail on a loop of them."""
    return Path(os.path.realpath(path))
