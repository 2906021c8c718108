"""Where a run writes, and how."""

import uuid
from dataclasses import dataclass, field

from trainshards.catalog.manifest import WORK_FOLDER
from trainshards.core.errors import UsageError, require_at_least
from trainshards.formats.base import Format
from trainshards.sink.identity import Identity
from trainshards.sink.progress import ProgressLog
from trainshards.storage.locations import Location

DEFAULT_MAX_REJECT_FRACTION = 0.01


@dataclass(frozen=True)
class Target:
    output: Location
    formats: tuple[Format, ...]
    identity: Identity
    num_shards: int | None = None
    max_reject_fraction: float = DEFAULT_MAX_REJECT_FRACTION
    planned_splits: int | None = None
    shuffle_seed: int | None = None
    progress: ProgressLog = field(default_factory=ProgressLog)
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        require_at_least(1, num_shards=self.num_shards)
        require_at_least(0, seed=self.shuffle_seed)
        if not 0 <= self.max_reject_fraction <= 1:
            raise UsageError(
                f"max_reject_fraction must be from 0 to 1, got {self.max_reject_fraction!r}"
            )

    @property
    def staging(self) -> Location:
        """Without a fingerprint nothing can be reused, so each run stages under its own name."""
        return self.output / WORK_FOLDER / str(self.identity["fingerprint"] or self.run_id)

    @property
    def scratch(self) -> Location:
        """Files in the making. Whatever a dead run left here is worthless."""
        return self.staging / "scratch"

    @property
    def waiting(self) -> Location:
        """Finished files, until they are published."""
        return self.staging / "files"

    @property
    def tokenizer(self) -> Location:
        """The workers' copy, which a retry still finds once publishing has begun."""
        return self.staging / "tokenizer"

    def split_folder(self, format: Format, split: str) -> str:
        if format.is_beside_shards:
            return format.name
        is_alone = sum(not format.is_beside_shards for format in self.formats) == 1
        return split if is_alone else f"{format.name}/{split}"
