"""What an output says about its input: the files that it found, and the records that it lists."""

import functools
import json
import os
import re
from collections.abc import Container, Iterator

import numpy as np
import pyarrow.compute as pc

from trainshards import storage
from trainshards.catalog.dataset import Dataset
from trainshards.catalog.dataset import open as open_shards
from trainshards.catalog.holdings import source_files
from trainshards.catalog.manifest import DROPPED, FLAGGED, Entry, files_of, read_manifest
from trainshards.catalog.outputs import Output, output_around
from trainshards.core.arrays import Array
from trainshards.inputs.plan import SKIPPED
from trainshards.sink.provenance.file_lists import COPIES, inputs_of, published_list
from trainshards.storage.files import InputFile
from trainshards.storage.listing import upwards
from trainshards.storage.locations import Location, locate


def holder_of(source: str, paths: Container[str]) -> str | None:
    """Finds among `paths` a file itself, or else the archive or the folder that it lies in."""
    return next((path for path in upwards(source) if path in paths), None)


class Account:
    """An output's lists, over all its parts. Each is read when it is first needed."""

    def __init__(self, output: Output) -> None:
        self.output, self.path = output, str(output.folder)
        self._parts = range(len(output.manifest["parts"]))

    @functools.cached_property
    def splits(self) -> dict[str, Dataset]:
        """The splits that have rows."""
        splits = self.output.manifest["splits"]
        return {name: open_shards(self.path, name) for name in splits if splits[name]["rows"]}

    @functools.cached_property
    def inputs(self) -> dict[str, Entry]:
        """The files that the job set out to read, by their paths and in their order."""
        folder, manifest = self.output.folder, self.output.manifest
        parts = (part for part in self._parts if manifest["parts"][part]["input"])
        return {one["path"]: one for part in parts for one in inputs_of(folder, manifest, part)}

    @functools.cached_property
    def left_out(self) -> list[Entry]:
        """The files that it skipped, each with a `reason`, and the copies, each with `copy_of`."""
        folder, manifest = self.output.folder, self.output.manifest
        lists = ((stem, part) for stem in (SKIPPED, COPIES) for part in self._parts)
        return [entry for one in lists for entry in published_list(folder, manifest, *one)]

    @functools.cached_property
    def sources(self) -> set[str]:
        """The files that its rows came from."""
        return {source for dataset in self.splits.values() for source in source_files(dataset)}

    @property
    def reached_limit(self) -> int | None:
        """The limit on the number of records at which the job stopped, if it did."""
        manifest = self.output.manifest
        limits = (path[0]["settings"].get("limit") for path in manifest["pipeline"] or ())
        return next((n for n in limits if n and n <= manifest["counts"]["records_read"]), None)

    @functools.cached_property
    def _lists(self) -> list[str]:
        return [*self.output.check_files("rejects"), *self.output.check_files(DROPPED)]

    def lost_records(self, position: int | None = None) -> Iterator[Entry]:
        """Yields the lines of rejects.jsonl and dropped.jsonl, or those with this position."""
        return self._lines_of(self._lists, position)

    def flags_at(self, position: int) -> Iterator[Entry]:
        """Yields the lines of flagged.jsonl that have this position."""
        return self._lines_of(self.output.check_files(FLAGGED), position)

    def _lines_of(self, names: list[str], position: int | None) -> Iterator[Entry]:
        # The lists may be huge, and looking for bytes is far faster than parsing.
        wanted = re.compile(b"" if position is None else rb'"position": ?%d,' % position).search
        for name in names:
            with storage.open_binary(self.output.folder / name) as file:
                entries = (json.loads(line) for line in file if wanted(line))
                yield from (one for one in entries if position in (None, one["position"]))

    def count_unlisted(self) -> int:
        """Counts what was filtered and is in no list, as by an ordinary Beam transform."""
        filtered = self.output.manifest["counts"]["records_filtered"]
        return filtered and filtered - sum("step" in entry for entry in self.lost_records())

    def records_around(self, source: str, position: int) -> tuple[int | None, bool]:
        """Finds a file's last record before a position, and whether it has any after that."""
        before, has_later = -1, False
        for positions in self._positions_in(source):
            before = int(positions[positions < position].max(initial=before))
            has_later |= bool((positions > position).any())
        return (before if before >= 0 else None), has_later

    def _positions_in(self, source: str) -> Iterator[Array]:
        """Yields arrays with the positions of all of a file's records that the job has read."""
        name = source.encode(errors="surrogatepass")
        for file in (file for split in self.splits for file in self.output.origin_files(split)):
            for table in file.groups(columns=("source", "position")):
                yield table["position"].filter(pc.equal(table["source"], name)).to_numpy()
        lost = (one["position"] for one in self.lost_records() if one["source"] == source)
        yield np.fromiter((one for one in lost if isinstance(one, int)), np.int64)

    @functools.cached_property
    def earlier(self) -> dict[str, "Account | str"]:
        """The outputs that `convert` or `mix` made this one from, by their paths.

        In the place of one that can no longer tell what it held then, it says what is wrong.
        """
        settings = self.output.manifest["settings"]
        if "converted_from" not in settings:
            return {}
        manifest_in, entries = functools.cache(read_manifest), dict[Location, list[Entry]]()
        found: dict[str, Account | str] = {}
        for path, entry in self.inputs.items():
            if folder := output_around(locate(path).parent, manifest_in):
                entries.setdefault(folder, []).append(entry)
            elif settings["converted_from"]:  # so all its input was outputs of ours
                found[os.path.dirname(path)] = "is no longer there"
        for folder, own in entries.items():
            manifest = manifest_in(folder)
            assert manifest
            account = Account(Output(folder, manifest))
            found[account.path] = account._fault(own) or account
        return found

    def _fault(self, entries: list[Entry]) -> str | None:
        """Says why this output cannot speak for the files that a later job read in its folder."""
        listed = {str(self.output.folder / f["path"]): f for f in files_of(self.output.manifest)}
        for entry in entries:
            own = listed.get(entry["path"])
            if own is None or storage.size_of(locate(entry["path"])) != entry["bytes"]:
                return "has changed since"
            if "crc32c" in entry:
                is_same = entry["crc32c"] == own["crc32c"]
            else:  # `mix` records no checksums
                is_same = entry["version"] == InputFile.at(locate(entry["path"])).version
            if not is_same:
                return "has changed since"
        return None if all(one.has_origins for one in self.splits.values()) else "has no origins"
