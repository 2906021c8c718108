"""The record that an early shard leaves for the second pass, and for a run that resumes."""

from dataclasses import dataclass

from trainshards import storage
from trainshards.catalog.manifest import FileEntry
from trainshards.core.errors import JobError
from trainshards.sink.target import EARLY, Target
from trainshards.storage.locations import Location


@dataclass(frozen=True)
class EarlyShard:
    """The record of a shard that was written while its stretch was read.

    `files` and `blocks` go by the files' names alone. `chunks` names the stretch's staged chunks.
    """

    files: list[FileEntry]
    blocks: dict[str, str]
    chunks: list[str]

    @staticmethod
    def folder_of(name: str) -> str:
        """Gives the folder, under `Target.waiting`, with the files of the early shard `name`."""
        return f"{EARLY}-{name.replace('/', '-')}/"

    @staticmethod
    def record_of(target: Target, name: str) -> Location:
        """Gives the file with the record of the early shard of this name."""
        return target.early_shards / f"{name}.json"

    @classmethod
    def read(cls, target: Target, name: str) -> "EarlyShard":
        """Reads the record of the early shard of this name, or raises JobError if it has gone."""
        record = cls.record_of(target, name)
        if (content := storage.read_json(record)) is None:
            raise JobError(f"{record} has gone. Run the command again.")
        return cls(**content)
