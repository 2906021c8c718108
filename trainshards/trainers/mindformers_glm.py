"""MindFormers' legacy GLM, which neither cuts nor shifts a row, unlike its other legacy models."""

from dataclasses import replace
from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.trainers import mindformers
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "MindFormers' legacy GLM"


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Gives the YAML for GLM, which reads what the current models read, unless it is packed."""
    loader = mindformers.shifted_loader(TrainingRows(output, _NAME, TRAINER.name), is_fresh)
    if loader.is_packed:
        raise JobError(
            f"{_NAME} takes no {mindformers.ENDS}, so the sequences of a packed row would "
            f"attend to each other. `beam-jobs chat --for {TRAINER.name}` pads them instead."
        )
    model = {"input_sliced_sig": True}
    if "attention_mask" in loader.columns:
        # GLM hands GPTDataset's int32 mask on uncast, and flash attention takes only bytes.
        model["use_flash_attention"] = False
    return mindformers.graph_mode_settings(loader, model, True, {"loss_mask": "input_mask"})


TRAINER: Trainer = Trainer(
    name="mindformers_glm",
    title="MindFormers, legacy GLM",
    takes={"documents": Needs("megatron", "documents")},
    chats=replace(mindformers.LAYOUT, name=_NAME, fits=("pad",)),
    check=check,
    settings=partial(check, is_fresh=True),
)
