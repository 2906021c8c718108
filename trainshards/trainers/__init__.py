"""The trainers that `--for` names. Each `Trainer` in a module of this package adds one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from trainshards.catalog.manifest import Manifest, are_conversations, has_schedule, stage_splits
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.formats.registry import Registry
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Data, Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck

TRAINERS = Registry(
    __name__,
    Trainer,
    # As `--help` and the manual list them. Any other follows.
    order=(
        *("transformers", "trl", "llamafactory", "axolotl", "verl", "megatron", "megatron_bridge"),
        *("olmo", "mindspeed", "mindformers", "mindformers_pynative", "mindformers_legacy"),
        *("mindformers_glm", "pangu", "codegeex", "mindspore", "nanogpt", "llmc", "lora"),
    ),
)

_STAGE = "Stage {} of {} of the schedule. Train one epoch of it in a run of its own{}."
_FROM_THE_LAST = ", from the weights of the stage before, and from the start of this data"

_Kind = Data | Literal["conversations"]


@dataclass(frozen=True, eq=False)
class _Takers(Mapping[str, Any]):
    """What each trainer that takes a kind of data needs of it, by the trainer's name.

    It is no dict, so that a plug-in is imported only once it is asked for.
    """

    data: _Kind

    def __getitem__(self, name: str) -> Any:
        if needs := _needs_of(TRAINERS[name], self.data):
            return needs
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        usable = TRAINERS.usable
        return (name for name in TRAINERS if name in usable and _needs_of(usable[name], self.data))

    def __len__(self) -> int:
        return sum(1 for _ in self)


CHAT_LAYOUTS: Mapping[str, TrainerLayout] = _Takers("conversations")


def needs_for(data: Data) -> Mapping[str, Needs]:
    """Gives the trainers that take this kind of data, by name, with what each needs of it."""
    return _Takers(data)


def choices_for(data: _Kind) -> tuple[str, ...]:
    """Names the trainers that a flag offers for this kind of data.

    They include every plug-in, since finding out what one takes would import it for `--help`.
    """
    ours = TRAINERS.built_in
    return tuple(name for name in TRAINERS if name not in ours or _needs_of(ours[name], data))


def _needs_of(trainer: Trainer, data: _Kind) -> Needs | TrainerLayout | None:
    return trainer.chats if data == "conversations" else trainer.takes.get(data)


def check_for_trainer(name: str, output: Output) -> TrainerCheck:
    """Checks all of an output. What the trainer cannot read is a fault, and raises no error."""
    check = partial(_checked, TRAINERS[name].check, most_pieces=None, was_chosen=False)
    return _in_order(check, TRAINERS[name], output)


def advice_for(name: str, output: Output) -> TrainerCheck:
    """Checks an output that was just written for a trainer, without reading all of it again."""
    trainer, own = TRAINERS[name], output.manifest["settings"]
    is_fresh = "converted_from" not in own
    check = trainer.settings if is_fresh or are_conversations(own) else None
    # Fresh documents lack an EOD only if the user said so, or if the input was ids already.
    was_chosen = is_fresh and "append_eod" in own
    check = partial(_checked, check or trainer.check, most_pieces=1, was_chosen=was_chosen)
    return _in_order(check, trainer, output)


def _in_order(
    check: Callable[[Output], TrainerCheck], trainer: Trainer, output: Output
) -> TrainerCheck:
    """Runs a check, and has its settings take the trainer through any schedule in order."""
    remedy = f"Make the mixture for {trainer.name}."
    if splits := stage_splits(output.manifest):
        stages = [check(_as_stage(output, split)) for split in splits]
        found = TrainerCheck(
            faults=list(dict.fromkeys(one for stage in stages for one in stage.faults)),
            notes=list(dict.fromkeys(one for stage in stages for one in stage.notes)),
            warnings=list(dict.fromkeys(one for stage in stages for one in stage.warnings)),
            stages=stages,
        )
        if not found.faults and (stages[0].text == stages[1].text or not trainer.reads_any_split):
            found.faults.append(f"{trainer.title} would read only the first stage. {remedy}")
        for number, stage in enumerate(stages, 1):
            start = _FROM_THE_LAST if number > 1 else ""
            stage.edits.insert(0, _STAGE.format(number, len(stages), start))
        return found
    found = check(output)
    if has_schedule(output.manifest):
        if trainer.in_order:
            found.settings.append(trainer.in_order)
        else:
            found.faults.append(f"{trainer.title} would shuffle the stages together. {remedy}")
    return found


def _as_stage(output: Output, split: str) -> Output:
    """Shows a check the output as if this stage were its split "train", and the only stage."""
    manifest, stages = output.manifest, stage_splits(output.manifest)
    names = {own: own for own in manifest["splits"] if own not in stages} | {split: "train"}
    shards = [one for one in manifest["shards"] if one["split"] in names]
    view: Manifest = {
        **manifest,
        "splits": {names[own]: one for own, one in manifest["splits"].items() if own in names},
        "shards": [{**one, "split": names[one["split"]]} for one in shards],
        "origins": {},
    }
    return Output(output.folder, view)


def _checked(
    check: Callable[[Output], TrainerCheck],
    output: Output,
    most_pieces: int | None,
    was_chosen: bool,
) -> TrainerCheck:
    """Runs a check, and looks for documents without a boundary in up to `most_pieces` tables.

    Those are faults, or only warnings if leaving the boundaries out `was_chosen`.
    """
    try:
        found = check(output)
        if not isinstance(found, TrainerCheck):
            raise JobError(f"The trainer's check gave {type(found).__name__}, not a TrainerCheck.")
        missing = found.joined.boundary_faults(most_pieces) if found.joined else []
    except JobError as error:
        return TrainerCheck(faults=[str(error)])
    except FileNotFoundError as error:
        return TrainerCheck(faults=[f"The trainer would not find {error.filename}."])
    (found.warnings if was_chosen else found.faults).extend(missing)
    if not isinstance(output.folder, Path):
        found.notes.append("The trainer reads local files. Copy the folder, and verify the copy.")
    return found
