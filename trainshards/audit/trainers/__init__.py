"""How each trainer finds its files and reads their rows, and the settings that it needs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainshards.audit.trainers import (
    frameworks,
    lora,
    megatron,
    megatron_bridge,
    mindformers,
    mindformers_sft,
    mindspeed,
    pangu,
    streams,
    trl,
    verl,
)
from trainshards.audit.trainers.findings import TrainerCheck
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.tasks.chat.layout import TrainerProfile

__all__ = ["CHAT_TRAINERS", "TrainerCheck", "advice_for", "check_for_trainer"]


class ChatTrainer(NamedTuple):
    """How `chat` lays out rows for a trainer, and the trainer's settings for such an output."""

    profile: TrainerProfile
    settings: Callable[[Output], TrainerCheck]


CHAT_TRAINERS = {
    "trl": ChatTrainer(trl.PROFILE, trl.settings),
    "megatron_bridge": ChatTrainer(megatron_bridge.PROFILE, megatron_bridge.settings),
    "mindspeed": ChatTrainer(mindspeed.PROFILE, mindspeed.settings),
    "mindformers": ChatTrainer(mindformers_sft.PROFILE, mindformers.current_settings),
    "mindformers_legacy": ChatTrainer(mindformers_sft.LEGACY_PROFILE, mindformers.legacy_settings),
    "verl": ChatTrainer(verl.PROFILE, verl.settings),
}
_TRAINERS: dict[str, Callable[[Output], TrainerCheck]] = {
    "pangu": pangu.check,
    "mindformers": mindformers.check,
    "megatron": megatron.check,
    "lora": lora.check,
    "trl": trl.check,
    "megatron_bridge": megatron_bridge.check,
    "mindspeed": mindspeed.check,
    "mindformers_legacy": mindformers.check_legacy,
    "verl": verl.check,
    "nanogpt": streams.check_nanogpt,
    "llmc": streams.check_llmc,
    "transformers": frameworks.check_transformers,
    "mindspore": frameworks.check_mindspore,
}


def check_for_trainer(trainer: str, output: Output) -> TrainerCheck:
    """An output that the trainer cannot read gives a fault, and does not raise JobError."""
    return _checked(trainer, output, most_pieces=None, was_chosen=False)


def advice_for(trainer: str, output: Output) -> TrainerCheck:
    """For a job that wrote for this trainer. Rows that it laid out itself are not read again."""
    job = output.manifest["job"]
    is_laid_out = output.manifest["settings"].get("sequences") or job == "chat"
    if (is_laid_out and trainer in CHAT_TRAINERS) or (
        trainer == "trl" and job in ("lm_corpus", "codegeex")
    ):
        return CHAT_TRAINERS[trainer].settings(output)
    # lm_corpus leaves an EOD out only if it is told to, or if the input is ids already.
    return _checked(trainer, output, most_pieces=1, was_chosen=job == "lm_corpus")


def _checked(
    trainer: str, output: Output, most_pieces: int | None, was_chosen: bool
) -> TrainerCheck:
    """Looks for missing boundaries in `most_pieces`. If that `was_chosen`, it only warns."""
    try:
        found = _TRAINERS[trainer](output)
        missing = found.joined.boundary_faults(most_pieces) if found.joined else []
    except JobError as error:
        return TrainerCheck(faults=[str(error)])
    (found.warnings if was_chosen else found.faults).extend(missing)
    if not isinstance(output.folder, Path):
        found.notes.append("The trainer reads local files. Copy the folder, and verify the copy.")
    return found
