"""`Trainer`: all that the jobs and `verify` need to know of a program that trains on outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from trainshards.catalog.outputs import Output
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.checks.findings import TrainerCheck

# What rows may be made of, other than conversations. "records" have any columns.
Data = Literal["documents", "completions", "questions", "dialogs", "records"]
Rows = Literal["documents", "stream", "fixed", "packed"]


class Needs(NamedTuple):
    """What a trainer needs of one kind of data: a format, and for documents the shape of rows.

    Attributes:
        format: The name of the format that it reads.
        rows: "documents" end with an EOD, and the trainer cuts its own samples from them, as it
            does from a "stream", which may do without. "fixed" rows have one id more than the
            context. "packed" rows have up to as many, no padding, and `seq_lengths`.
        reads_one_shard: Whether each split must be a single shard.
        trains_on_padding: Whether rows of one length must be filled with text.
        needs_validation: Whether the trainer cannot start without a validation split.
        layout: Gives "packed" rows the columns that the trainer reads of conversations.
    """

    format: str
    rows: Rows = "fixed"
    reads_one_shard: bool = False
    trains_on_padding: bool = False
    needs_validation: bool = False
    layout: TrainerLayout | None = None

    @property
    def cuts_its_own_samples(self) -> bool:
        """Whether the trainer cuts samples from running text, so rows may differ in length."""
        return self.rows in ("documents", "stream")

    @property
    def unpacked_to(self) -> str | None:
        """What Unpack must make of rows that were fitted already, unless they will do."""
        return "documents" if self.cuts_its_own_samples else {"packed": "rows"}.get(self.rows)


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """A program that trains on outputs: what it takes, and how to check and configure it.

    Attributes:
        name: What `--for` calls it.
        title: What its makers call it.
        takes: What it needs of each kind of data that it trains on. The kinds are "documents",
            "completions", "questions", "dialogs", and "records" with any columns.
        chats: How conversations are laid out for it, if it trains on them.
        check: Gives its settings for any output, and all that it would misread there. It raises
            JobError if the trainer cannot read the output at all.
        settings: A quicker `check`, for rows that were just laid out for this trainer.
        in_order: The line of its settings that has it read the rows in their stored order, as a
            mixture with a schedule needs. Without one, each stage is written as a split.
        reads_any_split: Whether its settings can name another split than "train" to train on.
            With neither this nor `in_order`, it cannot follow a schedule.
    """

    name: str
    title: str
    takes: Mapping[Data, Needs] = field(default_factory=dict)
    chats: TrainerLayout | None = None
    check: Callable[[Output], TrainerCheck]
    settings: Callable[[Output], TrainerCheck] | None = None
    in_order: str | None = None
    reads_any_split: bool = True

    def __post_init__(self) -> None:
        # A plug-in's mistyped word would otherwise be taken for another kind of rows.
        for data, needs in self.takes.items():
            for word, known in ((data, get_args(Data)), (needs.rows, get_args(Rows))):
                if word not in known:
                    raise ValueError(f"{word!r} is none of {', '.join(known)}")
