"""Where a run writes, and how. Every stage of the sink is given the run's `Target`."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER, Identity, Manifest, in_part
from trainshards.core.options import Effect, with_flags
from trainshards.formats.base import Format
from trainshards.sink.options import Permissions
from trainshards.sink.progress import ProgressLog
from trainshards.sink.sources import Sources
from trainshards.storage.locations import Location

OWN_PIPELINE = "pipeline"
GIVEN_FLAGS = "given_flags"
"""The setting that names those of a built-in job's settings which the user chose."""
OWNER = "recipe"
"""The setting that names the recipe which made an output, and so may replace it."""
SOURCES_DIGEST = "sources_digest"
"""The setting with a hash of the files that a recipe's sources were made from."""

# The staging folders that grow with the input.
CHUNKS, MERGES, KEYS, EXCHANGES = "chunks", "merges", "keys", "exchanges"
EARLY = "early"

# No plan has so many portions. Higher numbers are the random keys of rows that were dicts.
_MOST_PORTIONS = 2**48
_RANDOM_KEYS_PER_GROUP = 2**55


@dataclass(frozen=True)
class FromRecipe:
    """What a recipe asks of one of its jobs, beyond the flags.

    Attributes:
        digests: Those that the input and the tokenizer must have.
        owner: The recipe's name. The job replaces an output that has it, without `overwrite`.
        may_lack_validation: Whether the job is one source of several, and may be too small for it.
        whole: For a mixture, the recipe that its output is to hold, which has its sources too.
        check_rejects: Takes the list of the rejected records before anything is published, and
            raises JobError if the output may not lose them.
    """

    digests: Mapping[str, Any] = field(default_factory=dict)
    owner: str | None = None
    may_lack_validation: bool = False
    whole: Mapping[str, Any] | None = None
    check_rejects: Callable[[Location], None] | None = None


@dataclass(frozen=True)
class Command:
    """What the command line knows of a run.

    Attributes:
        job: The name of one of our jobs, or OWN_PIPELINE for a user's own.
        settings: The values of its flags, for the manifest.
        effects: For each flag, what a change of it means. One that cannot apply has "none".
        keep: The fields that `--keep` asks to have in the output.
        recipe: The keys of the recipe that gives this run. A user's own pipeline has none.
        versions: The launcher's libraries, for that recipe.
    """

    job: str = OWN_PIPELINE
    settings: Mapping[str, Any] = field(default_factory=dict)
    effects: Mapping[str, Effect] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
    recipe: Mapping[str, Any] | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    from_recipe: FromRecipe = field(default_factory=FromRecipe)


@dataclass(frozen=True)
class Target:
    """One run's output folder, and all that the workers need to know to fill it.

    Attributes:
        first_portions: By the route of a chunk's key, the number of its source's first portion.
        is_planned: Whether all portions of those sources must arrive, each once, and nothing else.
        by_stretches: Whether the shards of train may follow the stretches of a large input.
        portions_per_group: The chunks of so many portions are staged in one folder.
        is_large: Whether workers add up and remove those folders side by side.
        earlier: The manifest of the output that this run appends to.
        has_virtual_ids: Whether the rows hold ids beyond the tokenizer's on purpose.
        has_user_code: Whether a function of the user's makes the rows.
        sources: Those that the funnel tells apart.
        of_keys: Whether it stages the keys of deduplication's first pass, and not the rows.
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
    by_stretches: bool = False
    portions_per_group: int = 1
    is_large: bool = False
    has_virtual_ids: bool = False
    has_user_code: bool = False
    sources: Sources = field(default_factory=Sources)
    of_keys: bool = False
    progress: ProgressLog = field(default_factory=ProgressLog)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def main_formats(self) -> list[Format]:
        """The formats of the shards, without those of the side files."""
        return [format for format in self.formats if not format.is_beside_shards]

    @property
    def staging(self) -> Location:
        """The folder of the run's unfinished work.

        It is named after the fingerprint and the release, so only a run that would stage the same
        chunks finds it. A run without a fingerprint gets a folder that no other finds.
        """
        name = f"{self.identity['fingerprint'] or self.run_id}-{self.identity['version']}"
        return self.output / WORK_FOLDER / name

    @property
    def scratch(self) -> Location:
        """The folder of half-written files. Whatever a dead run left here is worthless."""
        return self.staging / "scratch"

    def save(self, path: Location, buffers: Iterable[Any], *, durable: bool = True) -> None:
        """Writes a file so that it is whole or absent. A `durable` one outlasts a power cut."""
        storage.write_atomically(path, buffers, scratch=self.scratch, durable=durable)

    @property
    def chunks(self) -> Location:
        """The folder of the staged chunks, with a folder in it for each group."""
        return self.staging / (KEYS if self.of_keys else CHUNKS)

    @property
    def early_shards(self) -> Location:
        """The folder of the records of early shards, with a folder in it for each stretch."""
        return self.staging / EARLY

    @property
    def exchanges(self) -> Location:
        """The folder of what the stages of deduplication hand on, with a folder for each."""
        return self.staging / EXCHANGES

    @property
    def key_entries(self) -> Location:
        """The folder of the manifest's entries for the files of keys, which are waiting already."""
        return self.staging / "key-entries"

    @property
    def lists(self) -> Location:
        """The staged lists of files, such as inputs.jsonl."""
        return self.staging / "lists"

    @property
    def journal(self) -> Location:
        """The folder of the notes on the files that a user's steps have read."""
        return self.staging / "journal"

    def group_of(self, portion: int) -> int:
        """Gives a portion's group. Groups are runs of neighbouring portions, numbered in order."""
        if portion >= _MOST_PORTIONS:
            return _MOST_PORTIONS + portion // _RANDOM_KEYS_PER_GROUP
        return portion // self.portions_per_group

    @property
    def waiting(self) -> Location:
        """The folder in which finished files wait until they are published."""
        return self.staging / "files"

    @property
    def tokenizer(self) -> Location:
        """The workers' copy of the tokenizer, which a retry finds even after publishing."""
        return self.staging / "tokenizer"

    @property
    def part(self) -> int:
        """The number of the part that the run writes. It is 0 unless the run appends."""
        return len(self.earlier["parts"]) if self.earlier else 0

    def in_part(self, stem: str) -> str:
        """Gives a file's name in this run's part, such as rejects-added-0001 for rejects."""
        return in_part(stem, self.part)

    def with_flags(self, message: str) -> str:
        """Writes the options that a message names in backticks as this run's flags."""
        has_keys = self.command.from_recipe.owner  # in place of the job's own flags
        return with_flags(message, vars(self.permissions) if has_keys else self.command.effects)

    def folder_of(self, format: Format) -> str:
        """Gives a format's folder within the output, with its slash. The only format has none."""
        is_alone = len(self.main_formats) == 1 and not format.is_beside_shards
        return "" if is_alone else f"{format.name}/"
