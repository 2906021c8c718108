"""A source's files before any is left out as a copy, and which of them belong together."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainshards.inputs.plan import Plan, Source
from trainshards.storage.files import InputFile


@dataclass(frozen=True)
class Found:
    """All the files that a source would read, before any is left out for its content."""

    source: Source
    exclude: Sequence[str]

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that reads them all."""
        return self.source.plan(self.exclude)

    @functools.cached_property
    def document_paths(self) -> set[str]:
        """The paths of the files that are one record each. Two may be alike, as two lines may."""
        return {file.path for file in self.plan.documents}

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
        return {file: shard.files for shard in self.plan.shards for file in shard.files}
