"""How each trainer finds its files and reads their rows, and the settings that it needs."""

from collections.abc import Callable
from pathlib import Path

from trainshards.audit.trainers import lora, megatron, mindformers, pangu
from trainshards.audit.trainers.findings import TrainerCheck
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError

__all__ = ["TrainerCheck", "check_for_trainer"]

_TRAINERS: dict[str, Callable[[Output], TrainerCheck]] = {
    "pangu": pangu.check,
    "mindformers": mindformers.check,
    "megatron": megatron.check,
    "lora": lora.check,
}


def check_for_trainer(trainer: str, output: Output) -> TrainerCheck:
    """An output that the trainer cannot read gives a fault, and does not raise JobError."""
    try:
        found = _TRAINERS[trainer](output)
    except JobError as error:
        return TrainerCheck(faults=[str(error)])
    if not isinstance(output.folder, Path):
        found.notes.append("The trainer reads local files. Copy the folder, and verify the copy.")
    return found
