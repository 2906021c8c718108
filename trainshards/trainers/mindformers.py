"""MindFormers, whose legacy models shift a row themselves, and whose current models do not."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainshards import storage
from trainshards.catalog.manifest import are_conversations
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Ragged
from trainshards.core.columns import IGNORED_LABEL
from trainshards.core.errors import JobError
from trainshards.trainers import mindformers_sft
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import gpt_dataset, sequences
from trainshards.trainers.checks.files import Files, conversion
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows
from trainshards.trainers.checks.yaml_text import as_yaml
from trainshards.trainers.mindformers_sft import ENDS

_NAME = "MindFormers"
_SHIFTED_COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
_USUAL_SEQ_LENGTH = 4096


def check(output: Output) -> TrainerCheck:
    """Rows of one length go through MindDataset, and documents through GPTDataset."""
    rows, formats = TrainingRows(output, _NAME), output.manifest["formats"]
    has_whole_rows = rows.width and "mindrecord" in formats
    if has_whole_rows or rows.selection or (rows.pad is not None and "megatron" not in formats):
        return _for_current_models(rows) if rows.labels_are_shifted else _for_legacy_models(rows)
    return _for_gpt_dataset(rows)


def check_legacy(output: Output) -> TrainerCheck:
    """For a user who has a legacy model, and so needs no word about the others."""
    rows = TrainingRows(output, _NAME)
    if rows.labels_are_shifted:
        raise JobError(
            f"These labels are shifted, and {_NAME}' legacy models would shift them again."
        )
    return _checked_for_legacy_models(rows)


def legacy_settings(output: Output) -> TrainerCheck:
    """The YAML for a legacy model. Only rows other than conversations are checked."""
    rows = TrainingRows(output, _NAME)
    return _legacy_settings(rows) if are_conversations(rows.settings) else check_legacy(output)


def current_settings(output: Output) -> TrainerCheck:
    """The YAML for a current model. Only rows other than conversations are checked."""
    rows = TrainingRows(output, _NAME)
    return _current_settings(rows) if are_conversations(rows.settings) else check(output)


def _legacy_settings(rows: TrainingRows) -> TrainerCheck:
    model = {"seq_length": rows.required_width() - 1, "input_sliced_sig": False}
    if (pad := rows.eod_id if rows.pad is None else rows.pad) is not None:
        model["pad_token_id"] = pad  # the loss is masked where it is the input
    columns = {"input_ids": rows.ids.name} | ({"labels": rows.labels.name} if rows.labels else {})
    found = _for_mind_dataset(rows, columns, {"use_legacy": True, "model": {"model_config": model}})
    if pad is None:
        found.warnings.append("No pad id is recorded. If rows are padded, set pad_token_id to it.")
    elif "train_on" in rows.settings:
        found.notes.append(
            f"The trainer masks every token with the id of pad_token_id, so keep that at {pad}."
        )
    if rows.settings.get("fit") in ("concat", "pack"):
        found.notes.append("Documents that share a row will attend to each other.")
    return found


def _checked_for_legacy_models(rows: TrainingRows) -> TrainerCheck:
    if rows.mask and rows.mask_selects:
        raise JobError(
            f"{_NAME} would apply column {rows.mask.name!r} one token late: its legacy models drop "
            "a mask's last entry, and this one is for dropping the first. "
            "`codegeex --keep_loss_mask --with_labels` puts the mask into `labels`, and so does "
            "FitToSeqLen(with_labels=True)."
        )
    found = _legacy_settings(rows)
    if "train_on" in rows.settings and mindformers_sft.holds_pad_inside(rows):
        found.faults.append(
            f"The pad id {rows.pad} is also inside conversations, and {_NAME}' legacy models would "
            "mask it there. `beam-jobs chat --for mindformers_legacy` pads with a spare id."
        )
    return found


def _for_legacy_models(rows: TrainingRows) -> TrainerCheck:
    found, width = _checked_for_legacy_models(rows), rows.required_width()
    formats = rows.output.manifest["formats"]
    if rows.selection:
        remedy = "For conversations, `beam-jobs chat --for mindformers` writes those."
    elif "megatron" in formats and not rows.only_ids and not rows.boundary_faults():
        remedy = "For those, take the second settings, which read the Megatron files."
        other = _for_gpt_dataset(rows)
        lines = ["For current models instead:", *other.settings]
        found.settings += ["", *(f"# {line}" for line in lines)]
        found.warnings += [f"With the second settings: {line}" for line in other.warnings]
    else:
        command = conversion(rows.output, "megatron", *rows.only_ids, "--for", "mindformers")
        remedy = f"For those, {command} makes documents."
    found.warnings.insert(
        0,
        f"These MindRecord rows of {width:,} ids are for legacy models only. Current models "
        f"(use_legacy: False) need rows of seq_length with shifted labels. {remedy}",
    )
    return found


def _for_current_models(rows: TrainingRows) -> TrainerCheck:
    """Rows from elsewhere, or from a user's pipeline, may have their labels shifted already."""
    names = {column.name for column in rows.columns}
    if missing := [name for name in _SHIFTED_COLUMNS if name not in names]:
        raise JobError(f"With shifted labels, {_NAME} also needs: {', '.join(missing)}.")
    if rows.labels and rows.mask and _differ(rows.lists(rows.labels, rows.mask)):
        raise JobError(
            "The loss mask does not match the labels of -100. The labels are shifted, and "
            f"{_NAME} needs the mask to be shifted with them."
        )
    found = _current_settings(rows)
    if ENDS in names:
        found.faults += sequences.row_faults(
            rows.output, [*_SHIFTED_COLUMNS, ENDS], mindformers_sft.packing_rules
        )
    return found


def _current_settings(rows: TrainingRows) -> TrainerCheck:
    model = {"seq_length": rows.required_width(), "input_sliced_sig": True}
    names, loader = list(_SHIFTED_COLUMNS), {}
    if is_packed := ENDS in sequences.names_in(rows.output):
        names.append(ENDS)
        model |= {"use_flash_attention": True, "use_eod_attn_mask_compression": True}
        loader = {"create_compressed_eod_mask": True}
    config = {"use_legacy": False, "model": {"model_config": model}}
    found = _for_mind_dataset(rows, {name: name for name in names}, config, loader)
    found.notes.append("The labels and the loss mask are shifted already, as the model needs.")
    if is_packed:
        found.warnings.append(
            f"{_NAME} documents create_compressed_eod_mask, which offsets {ENDS} within a batch, "
            "only for its other loaders. If MindDataset refuses that key, leave it out and use a "
            "batch size of 1 on each device."
        )
    return found


def _differ(labels_and_masks: Iterator[list[Ragged]]) -> bool:
    """Labels without any -100 leave it all to the mask."""
    for labels, mask in labels_and_masks:
        is_trained = labels.values != IGNORED_LABEL
        if not (is_trained.all() or np.array_equal(is_trained, mask.values != 0)):
            return True
    return False


def _for_mind_dataset(
    rows: TrainingRows,
    columns: dict[str, str],
    config: dict[str, Any],
    loader: dict[str, Any] | None = None,
) -> TrainerCheck:
    """`columns` gives the stored column for each of the model's arguments."""
    files = Files.required(rows.output, _NAME, "mindrecord")
    names = storage.files_under(files.folder)
    taken = [name for name in names if re.search(r"(mindrecord\d*|\.tfrecord)$", name)]
    dataset = {
        "data_loader": {"type": "MindDataset", "dataset_dir": str(files.folder), **(loader or {})},
        "input_columns": list(columns.values()),
        "construct_args_key": list(columns),
    }
    found = TrainerCheck(as_yaml(config | {"train_dataset": dataset}), files.faults(taken))
    if others := [column.name for column in rows.columns if column.name not in columns.values()]:
        found.notes.append(f"The model must not be given these columns: {', '.join(others)}.")
    return found


def _for_gpt_dataset(rows: TrainingRows) -> TrainerCheck:
    files = gpt_dataset.pairs_of(rows)
    found = TrainerCheck(warnings=gpt_dataset.warnings_for(rows, "eod_mask_loss"), joined=rows)
    if not (length := gpt_dataset.seq_length(rows)):
        length = _USUAL_SEQ_LENGTH
        found.notes.append("Any seq_length will do, if the model and the loader have the same.")
    tokens = sum(gpt_dataset.token_counts(files, "train"))
    found.notes.append("`sizes` starts with the samples to train on: here, those of one epoch.")
    if files.shards("validation"):
        found.notes.append("These settings leave the split 'validation' out.")
    resets = bool(rows.settings.get("eod_reset"))
    is_eod_padded = gpt_dataset.is_padded_with_eod(rows)
    loader = {
        "type": "BlendedMegatronDatasetDataLoader",
        "datasets_type": "GPTDataset",
        "sizes": [max(1, (tokens - 1) // length), 0, 0],
        "config": {
            "split": "1, 0, 0",
            "seq_length": length,
            "eod": -1 if rows.eod_id is None else rows.eod_id,
            # A label that is `pad` has no loss, so with the EOD here no document would end.
            "pad": -1 if rows.pad is None or is_eod_padded else rows.pad,
            "eod_mask_loss": is_eod_padded,
            "reset_position_ids": resets,
            "reset_attention_mask": resets,
            "create_attention_mask": resets,
            "path_to_cache": gpt_dataset.cache_of(files),
            "data_path": gpt_dataset.blend(files, "train"),
        },
    }
    columns = [*_SHIFTED_COLUMNS, "attention_mask"] if resets else _SHIFTED_COLUMNS
    config = {
        "model": {"model_config": {"seq_length": length, "input_sliced_sig": True}},
        "train_dataset": {
            "data_loader": loader,
            "input_columns": columns,
            "construct_args_key": columns,
        },
    }
    found.settings += as_yaml(config)
    if resets:
        found.notes.append("A `dataset_strategy` needs [dp, 1, 1, 1] last, for attention_mask.")
    return found


TRAINER = Trainer(
    name="mindformers",
    title=_NAME,
    takes={"documents": Needs("megatron", "documents")},
    chats=mindformers_sft.PROFILE,
    check=check,
    settings=current_settings,
)
LEGACY_TRAINER = Trainer(
    name="mindformers_legacy",
    title=f"{_NAME}, legacy models",
    takes={"documents": Needs("mindrecord")},
    chats=mindformers_sft.LEGACY_PROFILE,
    check=check_legacy,
    settings=legacy_settings,
)
