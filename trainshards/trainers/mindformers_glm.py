"""MindFormers' legacy GLM, which neither cuts nor shifts a row, unlike its other legacy models."""

from dataclasses import replace
from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import mindformers_feed, mindformers_rows
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "MindFormers' legacy GLM"


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """It reads what the current models read, except for packed conversations."""
    feed = mindformers_feed.shifted(TrainingRows(output, _NAME), TRAINER.name, is_fresh)
    if feed.is_packed:
        raise JobError(
            f"{_NAME} takes no {mindformers_rows.ENDS}, so the sequences of a packed row would "
            f"attend to each other. `beam-jobs chat --for {TRAINER.name}` pads them instead."
        )
    model = {"input_sliced_sig": True}
    if "attention_mask" in feed.columns:
        # GLM hands GPTDataset's int32 mask on uncast, and flash attention takes only bytes.
        model["use_flash_attention"] = False
    return mindformers_feed.graph_mode_settings(feed, True, model, {"loss_mask": "input_mask"})


TRAINER: Trainer = Trainer(
    name="mindformers_glm",
    title="MindFormers, legacy GLM",
    takes={"documents": Needs("megatron", "documents")},
    chats=replace(mindformers_rows.LAYOUT, name=_NAME, fits=("pad",)),
    check=check,
    settings=partial(check, is_fresh=True),
)
