"""`--for TRAINER`, which gives a job's other options their defaults."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from beam_jobs.options import FileOptions, JobOptions, PaddingOptions
from trainshards.core.errors import UsageError
from trainshards.core.options import option
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import ANY_TRAINER
from trainshards.trainers import CHAT_LAYOUTS, TRAINERS, choices_for, needs_for
from trainshards.trainers.base import Data, Needs

__all__ = ["ChatLayoutOptions", "RecordOptions", "TrainerOptions", "trainer_option"]


def trainer_option(data: Data | Literal["conversations"] | None) -> Any:
    """Declares `trainer`, whose choices are the trainers that take `data`, or else all."""
    meaning = "write what this trainer reads, and print its settings"
    return option(
        None, meaning, choices=choices_for(data) if data else tuple(TRAINERS), alias="for"
    )


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(JobOptions):
    """JobOptions with `--for`, which names a trainer and changes the defaults of other options.

    A job whose rows are not documents sets `data` to "completions", "questions", "dialogs" or
    "records", and declares `trainer` again with `trainer_option` for the same kind.
    """

    heading = "input and output"
    data: ClassVar[Data] = "documents"

    trainer: str | None = trainer_option(data)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_rows()

    def check_rows(self) -> None:
        """Raises UsageError if the trainer could not read what these options make."""
        if self.trainer and not self.needs:  # the flag offers any plug-in
            raise UsageError(f"{self.trainer} takes no {self.data}")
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
        """Gives the format and the kind of rows that a trainer needs of this job, if any."""
        return needs_for(cls.data).get(trainer) if trainer else None

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the defaults that follow from the flags that were typed, such as the format."""
        needs = cls.needs_of(given.get("trainer"))
        return {"format": [needs.format]} if needs else {}

    @property
    def needs(self) -> Needs | None:
        """What the chosen trainer needs of this job, or None if no trainer is chosen."""
        return self.needs_of(self.trainer)


@dataclass(frozen=True, kw_only=True)
class RecordOptions(FileOptions, TrainerOptions):
    """TrainerOptions for a job that reads text files, and whose rows are not documents."""

    splits_tails = False


@dataclass(frozen=True, kw_only=True)
class ChatLayoutOptions(PaddingOptions, JobOptions):
    """JobOptions with the options of LayOutChat: the trainer, packing and padding."""

    splits_tails = False

    trainer: str | None = trainer_option("conversations")
    fit: str | None = option(
        None,
        "how conversations become rows. none: one to a row; pack: whole conversations share a "
        "row; pad: rows of one length (default: what the trainer needs, or none)",
        choices=("none", "pack", "pad"),
    )

    @property
    def takes_only_prompts(self) -> bool:
        """Whether the trainer does only reinforcement learning, and so reads no answers."""
        return CHAT_LAYOUTS.get(self.trainer or "", ANY_TRAINER).kinds == (Kind.PROMPTS,)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `pad_id` if nothing is padded."""
        yield from super().unused()
        layout = CHAT_LAYOUTS.get(self.trainer or "", ANY_TRAINER)
        if not (self.pad_multiple or layout.pads(self.fit)):
            yield "pad_id", "on rows that are not padded"
