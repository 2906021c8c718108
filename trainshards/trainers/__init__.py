"""The trainers that `--for` names. Each has a module here, with one `Trainer`."""

from collections.abc import Callable
from pathlib import Path

from trainshards.catalog.manifest import are_conversations
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers import (
    axolotl,
    codegeex,
    llamafactory,
    llmc,
    lora,
    megatron,
    megatron_bridge,
    mindformers,
    mindformers_glm,
    mindformers_legacy,
    mindformers_pynative,
    mindspeed,
    mindspore,
    nanogpt,
    olmo,
    pangu,
    transformers,
    trl,
    verl,
)
from trainshards.trainers.base import Data, Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck

__all__ = ["CHAT_LAYOUTS", "TRAINERS", "advice_for", "check_for_trainer", "needs_for"]

TRAINERS: dict[str, Trainer] = {
    trainer.name: trainer
    for trainer in (
        transformers.TRAINER,
        trl.TRAINER,
        llamafactory.TRAINER,
        axolotl.TRAINER,
        verl.TRAINER,
        megatron.TRAINER,
        megatron_bridge.TRAINER,
        olmo.TRAINER,
        mindspeed.TRAINER,
        mindformers.TRAINER,
        mindformers_pynative.TRAINER,
        mindformers_legacy.TRAINER,
        mindformers_glm.TRAINER,
        pangu.TRAINER,
        codegeex.TRAINER,
        mindspore.TRAINER,
        nanogpt.TRAINER,
        llmc.TRAINER,
        lora.TRAINER,
    )
}
CHAT_LAYOUTS: dict[str, TrainerLayout] = {
    name: trainer.chats for name, trainer in TRAINERS.items() if trainer.chats
}


def needs_for(data: Data) -> dict[str, Needs]:
    """The trainers that take this kind of data, by name, with what each needs of it."""
    return {name: one.takes[data] for name, one in TRAINERS.items() if data in one.takes}


def check_for_trainer(name: str, output: Output) -> TrainerCheck:
    """Checks all of an output. What the trainer cannot read is a fault, and raises no error."""
    return _checked(TRAINERS[name].check, output, most_pieces=None, was_chosen=False)


def advice_for(name: str, output: Output) -> TrainerCheck:
    """Checks an output that was just written for a trainer, without reading all of it again."""
    trainer, own = TRAINERS[name], output.manifest["settings"]
    is_fresh = "converted_from" not in own
    check = trainer.settings if is_fresh or are_conversations(own) else None
    # Fresh documents lack an EOD only if the user said so, or if the input was ids already.
    was_chosen = is_fresh and "append_eod" in own
    return _checked(check or trainer.check, output, most_pieces=1, was_chosen=was_chosen)


def _checked(
    check: Callable[[Output], TrainerCheck],
    output: Output,
    most_pieces: int | None,
    was_chosen: bool,
) -> TrainerCheck:
    """Looks for missing boundaries in `most_pieces`. If that `was_chosen`, it only warns."""
    try:
        found = check(output)
        missing = found.joined.boundary_faults(most_pieces) if found.joined else []
    except JobError as error:
        return TrainerCheck(faults=[str(error)])
    (found.warnings if was_chosen else found.faults).extend(missing)
    if not isinstance(output.folder, Path):
        found.notes.append("The trainer reads local files. Copy the folder, and verify the copy.")
    return found
