"""`--for TRAINER`, which gives a job's other options their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from beam_jobs.options import JobOptions
from trainshards.core.errors import UsageError
from trainshards.core.options import option
from trainshards.trainers import TRAINERS, needs_for
from trainshards.trainers.base import Data, Needs


def trainer_option(data: Data | None) -> Any:
    """Declares `trainer`, whose choices are the trainers that take `data`, or else all."""
    meaning = "write what this trainer reads, and print its settings"
    return option(None, meaning, choices=tuple(needs_for(data) if data else TRAINERS), alias="for")


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(JobOptions):
    """JobOptions with a trainer, which changes the defaults of the others."""

    heading = "input and output"
    data: ClassVar[Data] = "documents"

    trainer: str | None = trainer_option(data)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_rows()

    def check_rows(self) -> None:
        """Raises UsageError if the trainer could not read what these options make."""
        if not self.format:
            raise UsageError("give `format`, or a trainer to write for")
        if self.needs and self.needs.format not in self.format:
            raise UsageError(
                f"{self.trainer} reads {self.needs.format}, so `format` must include it"
            )
        if self.needs and self.needs.reads_one_shard and (self.num_shards or 1) > 1:
            raise UsageError(f"{self.trainer} reads only one shard, so leave `num_shards` out")

    @classmethod
    def needs_of(cls, trainer: str | None) -> Needs | None:
        """What a trainer takes of this job."""
        return needs_for(cls.data).get(trainer) if trainer else None

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values that options get if they are not given, by those that are."""
        needs = cls.needs_of(given.get("trainer"))
        return {"format": [needs.format]} if needs else {}

    @property
    def needs(self) -> Needs | None:
        """Those of its trainer, if it has one."""
        return self.needs_of(self.trainer)
