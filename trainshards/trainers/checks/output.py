"""An output as a trainer meets it: its columns, its files, and what to do if they do not suit."""

import hashlib
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.catalog.manifest import ShardEntry, are_conversations, origin_of, schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged
from trainshards.core.columns import METADATA, SEQ_ENDS
from trainshards.core.errors import JobError
from trainshards.storage.locations import Location
from trainshards.tasks.chat.kinds import PROMPT_LENGTH, Kind
from trainshards.tasks.chat.layout import is_laid_out

# A rule gets some rows' columns by name. It yields each problem, with a flag for each row.
Lists = dict[str, Ragged]
Problems = Iterator[tuple[str, Array]]


class CheckedOutput:
    """An output that is being checked for one trainer.

    Attributes:
        trainer: What messages call the trainer.
        choice: What `--for` calls it.
        settings: The options of the job that made the rows, which a conversion hands on.
        names: The names of the columns.
        kind: Whether the rows are pairs, labelled answers or prompts. All others, even documents,
            count as conversations here.
        is_chat: Whether the rows really are conversations.
        is_corpus: Whether the rows are documents that were fitted to a length.
    """

    def __init__(self, output: Output, trainer: str, choice: str) -> None:
        self.output, self.folder, self.manifest = output, output.folder, output.manifest
        self.trainer, self.choice = trainer, choice
        self.settings = origin_of(output.manifest)[1]
        self.columns = schema_of(output.manifest)
        self.names = [column.name for column in self.columns]
        self.kind = Kind.of(self.columns)
        self.is_chat = are_conversations(self.settings)
        self.is_corpus = self.settings.get("objective") == "causal_lm"

    def is_padded(self, name: str) -> bool:
        """Whether the schema declares a pad for the column of this name."""
        return any(column.name == name and column.pad is not None for column in self.columns)

    @property
    def sequence_length(self) -> int:
        """The job's `max_length` or `seq_length`, or the longest row's length if that is more."""
        lengths = self.manifest["lengths"]
        longest = max(
            lengths[column.name][1]
            for column in self.columns
            if column.shape and column.name in lengths and column.role not in (METADATA, SEQ_ENDS)
        )
        return max(longest, self.settings.get("max_length") or self.settings.get("seq_length") or 0)

    def longest_prompt(self) -> int:
        """Gives the job's `max_length`, or else reads the rows for the longest prompt's tokens."""
        if limit := self.settings.get("max_length"):
            return int(limit)
        return max(int(table[PROMPT_LENGTH.name].to_numpy().max()) for table in self.tables())

    @property
    def template_arguments(self) -> dict[str, Any]:
        """The chat template's variables, which the trainer needs to render prompts as we did."""
        return dict(json.loads(self.settings.get("template_arguments") or "{}"))

    @property
    def remedy(self) -> str:
        """A sentence that names the command which writes rows with this trainer's columns."""
        if not self.is_corpus:
            job = "convert" if self.is_chat and not is_laid_out(self.columns) else "chat"
            return f"`beam-jobs {job} --for {self.choice}` writes them."
        if is_laid_out(self.columns):
            return f"Run the job that read the text again, with `--for {self.choice}`."
        flags = "--columns input_ids --for" if "labels" in self.names else "--for"
        return f"`beam-jobs convert {flags} {self.choice}` writes them, if the trainer takes text."

    def conversion(self, format: str, *flags: str) -> str:
        """Gives the command that writes the output in `format` to a folder beside it."""
        words = ["--input", str(self.folder), "--format", format, *flags]
        return f"`beam-jobs convert {shlex.join([*words, '--output', f'{self.folder}-{format}'])}`"

    @property
    def serving_note(self) -> str:
        """The reminder for a trainer that has chat templates of its own."""
        return (
            f"Serve the model with the chat template in {self.folder / 'tokenizer'}, which made "
            f"these ids. {self.trainer}'s own templates can differ from it."
        )

    def require_format(self, format: str, remedy: str) -> None:
        """Raises JobError, which ends with `remedy`, unless the output has this format."""
        if format not in self.manifest["formats"]:
            raise JobError(f"{self.trainer} reads {format}, which this output lacks. {remedy}")

    def require_columns(self, names: Sequence[str]) -> None:
        """Raises JobError unless each of these columns is there, and holds lists of integers."""
        lists = {column.name for column in self.columns if column.shape and column.is_integer}
        if missing := [name for name in names if name not in lists]:
            raise JobError(
                f"{self.trainer} reads the columns {', '.join(names)}, and this output lacks "
                f"{', '.join(missing)}. {self.remedy}"
            )

    def require_path_for_datasets(self) -> None:
        """Raises JobError if `datasets.load_dataset` could not be pointed at the output."""
        # datasets expands variables, and takes "::" for a chain of URLs. Neither can be escaped.
        if mark := re.search(r"::|\$[\w{]", str(self.folder)):
            raise JobError(
                f"datasets cannot open a path with {mark[0]!r} in it. Rename the folder."
            )

    def files(self, format: str, *flags: str) -> "Files":
        """Gives the shards of one format.

        Raises:
            JobError: There are no training rows in that format. If the format is missing, the
                message gives the conversion that makes it, with `flags`.
        """
        self.require_format(format, f"{self.conversion(format, *flags)} makes it.")
        files = Files(self.output, self.trainer, format)
        if not files.has_rows("train"):
            raise JobError(f"{self.trainer} needs the split 'train', which this output lacks.")
        return files

    def tables(self, split: str | None = None) -> Iterator[pa.Table]:
        """Reads the rows of one split, or of all, a piece at a time."""
        entries = [shard for shard in self.manifest["shards"] if split in (None, shard["split"])]
        for shard in self.output.shards(entries):
            yield from shard.open().tables()

    def row_faults(self, names: Sequence[str], rules: Callable[[Lists], Problems]) -> list[str]:
        """Applies `rules` to these columns of every row, and gives a fault for each problem."""
        counts: Counter[str] = Counter()
        for table in self.tables():
            for problem, flags in rules({name: Ragged.from_arrow(table[name]) for name in names}):
                if flags.any():
                    counts[problem] += int(flags.sum())
                    break  # later rules take the earlier ones for granted, and could raise
        return [f"In {count:,} or more rows, {problem}." for problem, count in counts.items()]


@dataclass(frozen=True)
class Files:
    """An output's shards in the format that a trainer reads."""

    output: Output
    trainer: str
    format: str

    def shards(self, split: str) -> list[ShardEntry]:
        """Gives the manifest's entries for one split, or none if the output lacks that split."""
        every = self.output.manifest["shards"]
        return [s for s in every if (s["format"], s["split"]) == (self.format, split)]

    def has_rows(self, split: str) -> bool:
        """Whether the split is there, and is not empty."""
        return any(shard["rows"] for shard in self.shards(split))

    def paths(self, split: str) -> list[Location]:
        """Gives the first file of each of the split's shards."""
        return [self.output.folder / shard["files"][0]["path"] for shard in self.shards(split)]

    def folder(self, split: str) -> Location:
        """Gives the folder of the split's first shard."""
        return self.paths(split)[0].parent

    def prefixes(self, split: str) -> list[str]:
        """Gives what the paths of each shard's Megatron or bin files start with."""
        names = [column.name for column in self.output.columns_in(self.format)]
        suffix = f"_{min(names)}.bin" if len(names) > 1 else ".bin"
        return [str(path).removesuffix(suffix) for path in self.paths(split)]

    @property
    def cache(self) -> str:
        """The output's `cache_folder`."""
        return cache_folder(self.output)

    def listing_faults(self, taken: Sequence[str]) -> list[str]:
        """Compares the names that the trainer takes from its folder with the training shards."""
        folder, shards = self.folder("train"), [path.name for path in self.paths("train")]
        strays = [folder / name for name in taken if name not in shards]
        missed = [folder / name for name in shards if name not in taken]
        faults = [f"{path} is no shard, and {self.trainer} would take it" for path in strays]
        return faults + [f"{path} would not be found by {self.trainer}" for path in missed]


def cache_folder(output: Output) -> str:
    """A folder for the trainer's own files, which it would otherwise put among the shards.

    A trainer knows an index by its paths and settings, so other rows get another folder.
    """
    folder, shards = output.folder, output.manifest["shards"]
    digest = hashlib.sha256(json.dumps(shards).encode()).hexdigest()
    return f"{folder.parent / f'.{folder.name}-indexes'}/{digest[:8]}"
