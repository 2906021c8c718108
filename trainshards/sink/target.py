"""Where a run writes, and how."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER, Identity, Manifest, in_part
from trainshards.core.options import with_flags
from trainshards.formats.base import Format
from trainshards.sink.command import Command
from trainshards.sink.options import Permissions
from trainshards.sink.progress import ProgressLog
from trainshards.storage.locations import Location

CHUNKS, MERGES = "chunks", "merges"  # the staging folders that grow with the input

# No plan has so many portions. Higher numbers are the random keys of rows that were dicts.
_MOST_PORTIONS = 2**48
_RANDOM_KEYS_PER_GROUP = 2**55


@dataclass(frozen=True)
class Target:
    """One run's output folder, and all that the workers need to know to fill it.

    Attributes:
        first_portions: By the route of a chunk's key, the number of its source's first portion.
        is_planned: Whether all portions of those sources must arrive, each once, and nothing else.
        portions_per_group: The chunks of so many portions are staged in one folder.
        is_large: Whether workers add up and remove those folders side by side.
        earlier: The manifest of the output that this run appends to.
        has_virtual_ids: Whether the rows hold ids beyond the tokenizer's on purpose.
        has_user_code: Whether a function of the user's makes the rows.
    """

    output: Location
    formats: tuple[Format, ...]
    identity: Identity
    num_shards: int | None = None
    shuffle_seed: int | None = None
    permissions: Permissions = field(default_factory=Permissions)
    command: Command = field(default_factory=Command)
    first_portions: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    is_planned: bool = False
    earlier: Manifest | None = None
    portions_per_group: int = 1
    is_large: bool = False
    has_virtual_ids: bool = False
    has_user_code: bool = False
    progress: ProgressLog = field(default_factory=ProgressLog)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def staging(self) -> Location:
        """The folder of its unfinished work. A rerun with this fingerprint and release finds it."""
        name = f"{self.identity['fingerprint'] or self.run_id}-{self.identity['version']}"
        return self.output / WORK_FOLDER / name

    @property
    def scratch(self) -> Location:
        """Files in the making. Whatever a dead run left here is worthless."""
        return self.staging / "scratch"

    def save(self, path: Location, buffers: Iterable[Any], *, durable: bool = True) -> None:
        """Writes a file so that it is whole or absent. A `durable` one outlasts a power cut."""
        storage.write_atomically(path, buffers, scratch=self.scratch, durable=durable)

    @property
    def chunks(self) -> Location:
        """The staged chunks, in a folder for each group."""
        return self.staging / CHUNKS

    @property
    def journal(self) -> Location:
        """The notes on the files that a user's steps have read."""
        return self.staging / "journal"

    def group_of(self, portion: int) -> int:
        """A group is a run of neighbouring portions, and groups are numbered in their order."""
        if portion >= _MOST_PORTIONS:
            return _MOST_PORTIONS + portion // _RANDOM_KEYS_PER_GROUP
        return portion // self.portions_per_group

    @property
    def waiting(self) -> Location:
        """Finished files, until they are published."""
        return self.staging / "files"

    @property
    def tokenizer(self) -> Location:
        """The workers' copy, which a retry still finds once publishing has begun."""
        return self.staging / "tokenizer"

    @property
    def part(self) -> int:
        """The number of the part that it writes, from 0."""
        return len(self.earlier["parts"]) if self.earlier else 0

    def in_part(self, stem: str) -> str:
        """A file's name in this part."""
        return in_part(stem, self.part)

    def with_flags(self, message: str) -> str:
        """With the options that it names written as this run's flags."""
        return with_flags(message, self.command.effects)

    def folder_of(self, format: Format) -> str:
        """What the paths of a format's files start with, within the output."""
        is_alone = sum(not format.is_beside_shards for format in self.formats) == 1
        return "" if is_alone and not format.is_beside_shards else f"{format.name}/"
