"""An output's files in one format, as a trainer is pointed at them."""

import hashlib
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from trainshards.catalog.manifest import ShardEntry
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.storage.locations import Location


def conversion(output: Output, format: str, *flags: str) -> str:
    """The command that writes the output in `format` to a folder beside it."""
    words = ["--input", str(output.folder), "--format", format, *flags]
    return f"`beam-jobs convert {shlex.join([*words, '--output', f'{output.folder}-{format}'])}`"


@dataclass(frozen=True)
class Files:
    """The shards of one format, which the output has."""

    output: Output
    trainer: str
    format: str

    @classmethod
    def required(cls, output: Output, trainer: str, format: str, *flags: str) -> "Files":
        """Raises JobError if the format is absent, and advises a conversion with `flags`."""
        if format not in output.manifest["formats"]:
            raise JobError(
                f"{trainer} reads {format}, which this output lacks. "
                f"{conversion(output, format, *flags)} makes it."
            )
        files = cls(output, trainer, format)
        if not any(shard["rows"] for shard in files.shards("train")):
            raise JobError(f"{trainer} needs the split 'train', which this output lacks.")
        return files

    @property
    def folder(self) -> Location:
        """The folder of the training split."""
        return self.path(self.shards("train")[0]).parent

    @property
    def cache(self) -> str:
        """A folder for the trainer's own files, which it would otherwise put among the shards.

        A trainer knows an index by its paths and settings, so other rows get another folder.
        """
        folder, shards = self.output.folder, self.output.manifest["shards"]
        digest = hashlib.sha256(json.dumps(shards).encode()).hexdigest()
        return f"{folder.parent / f'.{folder.name}-indexes'}/{digest[:8]}"

    def shards(self, split: str) -> list[ShardEntry]:
        """Those of one split. The list is empty if the output lacks that split."""
        every = self.output.manifest["shards"]
        return [s for s in every if (s["format"], s["split"]) == (self.format, split)]

    def path(self, shard: ShardEntry) -> Location:
        """Its first file."""
        return self.output.folder / shard["files"][0]["path"]

    def prefix(self, shard: ShardEntry) -> str:
        """What the names of its Megatron or bin files start with."""
        names = [column.name for column in self.output.columns_in(self.format)]
        return str(self.path(shard)).removesuffix(
            f"_{min(names)}.bin" if len(names) > 1 else ".bin"
        )

    def faults(self, taken: Sequence[str]) -> list[str]:
        """Compares the names that the trainer takes from the folder with the training shards."""
        shards = [self.path(shard).name for shard in self.shards("train")]
        return [
            *(
                f"{self.folder / name} is no shard, and {self.trainer} would take it"
                for name in taken
                if name not in shards
            ),
            *(
                f"{self.folder / name} would not be found by {self.trainer}"
                for name in shards
                if name not in taken
            ),
        ]
