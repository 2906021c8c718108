"""MindFormers' legacy Llama and its like, which cut inputs and labels from a row one id longer."""

from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.formats.mindrecord import MindRecord
from trainshards.tasks.chat.layout import IDS, UNSHIFTED_LABELS, Arrays, Packs, TrainerLayout
from trainshards.trainers import mindformers
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "MindFormers"


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Gives the YAML: for MindDataset if there are MindRecord rows, and else for GPTDataset.

    Conversations that were just laid out for this trainer (`is_fresh`) are not read again.
    """
    rows, formats = TrainingRows(output, _NAME, TRAINER.name), output.manifest["formats"]
    if is_fresh and rows.is_chat:
        return _for_mind_dataset(rows)
    if rows.labels_are_shifted:
        raise JobError(
            f"These labels are shifted, and {_NAME}' legacy models would shift them again. "
            "For GLM, which does not, use `--for mindformers_glm`."
        )
    if rows.mask and rows.mask_selects:
        raise JobError(
            f"{_NAME} would apply column {rows.mask.name!r} one token late: its legacy models drop "
            "a mask's last entry, and this one is for dropping the first. "
            "`codegeex --keep_loss_mask --with_labels` puts the mask into `labels`, and so does "
            "FitToSeqLen(with_labels=True)."
        )
    has_whole_rows = rows.width and "mindrecord" in formats
    if "megatron" in formats and not has_whole_rows and not rows.selection:
        loader = mindformers.megatron_loader(rows)
        loader.found.edits.append("For GLM, take the settings of `--for mindformers_glm` instead.")
        return mindformers.graph_mode_settings(loader, {"input_sliced_sig": True}, is_legacy=True)
    found = _for_mind_dataset(rows)
    if rows.is_chat and _holds_pad_inside(rows):
        found.faults.append(
            f"The pad id {rows.pad} is also inside conversations, and {_NAME}' legacy models would "
            "mask it there. `beam-jobs chat --for mindformers_legacy` pads with a spare id."
        )
    return found


def _for_mind_dataset(rows: TrainingRows) -> TrainerCheck:
    """Gives the YAML for rows of `seq_length + 1` ids, which the model cuts and shifts."""
    arguments = {rows.ids.name: "input_ids"} | ({rows.labels.name: "labels"} if rows.labels else {})
    loader = mindformers.mindrecord_loader(rows, list(arguments), rows.required_width() - 1)
    model: dict[str, int] = {"input_sliced_sig": False}
    pad = rows.filler
    if pad is not None:
        model["pad_token_id"] = pad  # the loss is masked where it is the input
    found = mindformers.graph_mode_settings(loader, model, is_legacy=True, renamed=arguments)
    found.edits.append(
        "These rows are not for GLM, which stops on their shape, and with a greater seq_length "
        "would learn to copy its input. Write its rows with `--for mindformers_glm`."
    )
    if pad is None:
        found.warnings.append("No pad id is recorded. If rows are padded, set pad_token_id to it.")
    elif rows.is_chat:
        found.notes.append(
            f"The trainer masks every token with the id of pad_token_id, so keep that at {pad}."
        )
    if rows.settings.get("fit") in ("concat", "pack"):
        found.notes.append("Documents that share a row will attend to each other.")
    return found


def _holds_pad_inside(rows: TrainingRows) -> bool:
    """Whether another token follows the pad's id in some row."""
    for (ids,) in rows.lists(rows.ids):
        is_pad = ids.values.reshape(len(ids.lengths), -1) == rows.pad
        if (is_pad[:, :-1] & ~is_pad[:, 1:]).any():
            return True
    return False


def _columns(packs: Packs) -> Arrays:
    return packs.padded({IDS: packs.ids.values, UNSHIFTED_LABELS: packs.labels}, packs.length + 1)


TRAINER: Trainer = Trainer(
    name="mindformers_legacy",
    title=f"{_NAME}, legacy models other than GLM",
    takes={"documents": Needs("mindrecord")},
    chats=TrainerLayout(
        f"{_NAME}' legacy models", MindRecord(), ("pad",), _columns, masks_by_pad_id=True
    ),
    check=check,
    settings=partial(check, is_fresh=True),
)
