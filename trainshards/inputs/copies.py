"""Finds the input files that hold the same as an earlier one, so that their records come once."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import DEEPEST_FILE
from trainshards.catalog.selection import COPY
from trainshards.core.display import one_line
from trainshards.inputs.digests import START_BYTES, start_of, unpacked_digest
from trainshards.inputs.plan import Plan, Source
from trainshards.inputs.stored.portion import ShardPortion
from trainshards.inputs.stored.source import StoredPlan
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.locations import Location
from trainshards.storage.signatures import COMPRESSED_SUFFIX


@dataclass(frozen=True)
class Found:
    """All the files that a source would read, before any is left out for its content."""

    source: Source
    exclude: Sequence[str]

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that reads them all."""
        return self.source.plan(self.exclude)

    @property
    def are_documents(self) -> bool:
        """Whether each file is one record. Two such files may be alike, just as two lines may."""
        is_whole = getattr(self.source, "documents", None) in ("auto", "files")
        return is_whole and "text_field" in self.plan.unused

    def shard_of(self, file: InputFile) -> Sequence[InputFile]:
        """The files that are read together with it, such as a .bin and its .idx."""
        return self._shards.get(file, [file])

    def whole_shards(self, copies: Mapping[InputFile, str]) -> dict[InputFile, str]:
        """Keeps the copies whose whole shard is known. Different shards may have equal indexes."""
        return {
            file: original
            for file, original in copies.items()
            if file.path == original or all(other in copies for other in self.shard_of(file))
        }

    @functools.cached_property
    def _shards(self) -> dict[InputFile, Sequence[InputFile]]:
        if not isinstance(self.plan, StoredPlan):
            return {}
        plan = (
            replace(self.source, limit=None).plan(self.exclude) if self.source.limit else self.plan
        )
        shards = (one.shard.files for one in plan.portions() if isinstance(one, ShardPortion))
        return {file: files for files in shards for file in files}


def copies_among(files: Sequence[InputFile]) -> dict[InputFile, str]:
    """Gives each file that repeats an earlier one, with that one's path. Packing does not count.

    Each test is dearer than the one before, and is only for the files that are still alike.
    """
    packings = {"".join(COMPRESSED_SUFFIX.findall(file.name)) for file in files}
    is_packed_alike = len(packings) <= 1
    groups = _alike([files], _size) if is_packed_alike else [list(files)]
    groups = _alike(groups, lambda file: start_of(file).sha256)
    groups = [group for group in groups if not are_of_one_output(group)]
    if is_packed_alike:
        groups = _alike(groups, _middle)
    return {
        file: first.path
        for first, *others in _alike(groups, unpacked_digest)
        for file in others
        if not are_of_one_output([first, file])
    }


def copy_notices(copies: Mapping[InputFile, str]) -> list[str]:
    """A line about the files that are left out, if there are any. A touched file is no news."""
    pairs = [(file.path, original) for file, original in copies.items() if file.path != original]
    if not pairs:
        return []
    more = ", ..." if pairs[1:] else ""
    return [f"Skipped {len(pairs):,} ({COPY}): {' is '.join(map(one_line, pairs[0]))}{more}"]


def are_of_one_output(files: Iterable[InputFile]) -> bool:
    """Whether they are shards of one output of ours, which repeats rows only on purpose."""
    outputs = set(map(_output_around, {file.location.parent for file in files}))
    return len(outputs) == 1 and None not in outputs


def _output_around(folder: Location) -> Location | None:
    for _ in range(DEEPEST_FILE):
        if read_manifest(folder):
            return folder
        folder = folder.parent
    return None


def _alike(
    groups: Iterable[Sequence[InputFile]], key: Callable[[InputFile], Hashable]
) -> list[list[InputFile]]:
    """Divides the groups by a key, and drops the files that are then alone."""
    numbered = [(number, file) for number, group in enumerate(groups) for file in group]
    files = [file for _, file in numbered]
    keys = map(key, files) if key is _size else for_each_file(key, files)
    by_key = defaultdict(list)
    for (number, file), own in zip(numbered, keys, strict=True):
        by_key[number, own].append(file)
    return [group for group in by_key.values() if len(group) > 1]


def _size(file: InputFile) -> int:
    return file.size


def _middle(file: InputFile) -> int:
    """Tells apart the shards that begin with a long header."""
    with file.open() as stream:
        stream.seek(file.size // 2)
        return hash(stream.read(START_BYTES))
