"""The loaders that feed MindFormers' models, and the YAML that connects a loader to a model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainshards import storage
from trainshards.catalog.manifest import are_conversations
from trainshards.core.errors import JobError
from trainshards.trainers.checks import gpt_dataset, mindformers_rows, sequences
from trainshards.trainers.checks.files import Files, conversion
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.mindformers_rows import COLUMNS, ENDS
from trainshards.trainers.checks.rows import TrainingRows
from trainshards.trainers.checks.yaml_text import as_yaml

_USUAL_SEQ_LENGTH = 4096


class Feed(NamedTuple):
    """One of MindFormers' loaders, pointed at an output.

    Attributes:
        loader: Its section of the YAML.
        columns: What it gives the model, in order.
        found: The faults and remarks so far, without any settings.
    """

    loader: dict[str, Any]
    columns: list[str]
    seq_length: int
    found: TrainerCheck

    @property
    def is_packed(self) -> bool:
        """Whether the model is told where each sequence of a row ends."""
        return ENDS in self.columns


def shifted(rows: TrainingRows, choice: str, is_fresh: bool) -> Feed:
    """For a model that takes its labels as they come. `choice` is the trainer's `--for`.

    Conversations that were just laid out for that trainer (`is_fresh`) are not read again.
    """
    if is_fresh and are_conversations(rows.settings):
        faults = []
    elif rows.labels_are_shifted:
        faults = mindformers_rows.faults_of(rows)
    else:
        _require_documents(rows, choice)
        return from_documents(rows)
    columns = [*COLUMNS, ENDS] if mindformers_rows.are_packed(rows) else COLUMNS
    feed = from_mindrecord(rows, columns, rows.required_width())
    feed.found.faults += faults
    feed.found.notes.append("The labels and the loss mask are shifted already, as the model needs.")
    return feed


def _require_documents(rows: TrainingRows, choice: str) -> None:
    """Only GPTDataset can shift labels for such a model, and it reads nothing but the ids."""
    problem = f"{rows.trainer} neither cuts nor shifts a row, and these have no shifted labels."
    if are_conversations(rows.settings):
        raise JobError(f"{problem} {sequences.remedy_for(rows.output, choice)}")
    if column := rows.selection:
        raise JobError(
            f"{problem} As documents they would lose column {column.name!r}. Legacy models other "
            "than GLM read the labels of `codegeex --with_labels`, with `--for mindformers_legacy`."
        )
    formats = rows.output.manifest["formats"]
    is_fitted = rows.pad is not None or (rows.width and "mindrecord" in formats)
    if is_fitted and ("megatron" not in formats or rows.only_ids):
        command = conversion(rows.output, "megatron", *rows.only_ids, "--for", choice)
        raise JobError(
            f"{problem} {command} makes documents, which it reads. For a legacy model other than "
            "GLM, use `--for mindformers_legacy`."
        )


def from_mindrecord(rows: TrainingRows, columns: Sequence[str], seq_length: int) -> Feed:
    """MindDataset gives these columns as they are stored."""
    files = Files.required(rows.output, rows.trainer, "mindrecord")
    names = storage.files_under(files.folder)
    taken = [name for name in names if re.search(r"(mindrecord\d*|\.tfrecord)$", name)]
    found = TrainerCheck(faults=files.faults(taken))
    if others := [column.name for column in rows.columns if column.name not in columns]:
        found.notes.append(f"The model must not be given these columns: {', '.join(others)}.")
    loader = {"type": "MindDataset", "dataset_dir": str(files.folder), "shuffle": True}
    return Feed(loader, list(columns), seq_length, found)


def from_documents(rows: TrainingRows) -> Feed:
    """GPTDataset cuts samples from Megatron files, and shifts their labels."""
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
            "create_compressed_eod_mask": False,
            "path_to_cache": files.cache,
            "data_path": gpt_dataset.blend(files, "train"),
        },
    }
    return Feed(loader, [*COLUMNS, "attention_mask"] if resets else list(COLUMNS), length, found)


def graph_mode_settings(
    feed: Feed, is_legacy: bool, model: dict[str, Any], arguments: Mapping[str, str] | None = None
) -> TrainerCheck:
    """The YAML for the usual trainer, that of `--mode 0`.

    `arguments` has the model's name for each column that it calls otherwise.
    """
    config = {
        "use_legacy": is_legacy,
        "model": {"model_config": {"seq_length": feed.seq_length, **model}},
        "train_dataset": {
            "data_loader": feed.loader,
            "input_columns": feed.columns,
            "construct_args_key": [(arguments or {}).get(name, name) for name in feed.columns],
        },
    }
    # The example decides data_parallel, so this cannot be among the settings.
    strategy = ", ".join(
        "[*dp, 1, 1, 1]" if name == "attention_mask" else "[*dp, 1]" for name in feed.columns
    )
    # Without a strategy, one batch spans all devices, and packed rows would need offsets.
    condition = "" if feed.is_packed else ", if the example has one,"
    found = feed.found
    found.edits += [
        "Remove all of the example's train_dataset.data_loader.",
        "Merge these keys into the example's sections, and keep its anchor &train_dataset.",
        f"Set parallel.dataset_strategy{condition} to [{strategy}], where *dp is data_parallel.",
    ]
    if feed.is_packed:
        # MindDataset refuses create_compressed_eod_mask, the key that would add the offsets.
        config["runner_config"] = {"batch_size": 1}
        found.edits.append(
            f"Keep batch_size at 1, or {ENDS} is wrong from the second row on. For more rows in a "
            "step, raise gradient_accumulation_steps or micro_batch_num."
        )
    found.settings, found.syntax = as_yaml(config), "yaml"
    return found


def attention_settings(feed: Feed) -> dict[str, bool]:
    """Those with which a current model keeps the sequences of a packed row apart."""
    flash = {"use_flash_attention": True} if feed.is_packed else {}
    return flash | {"use_eod_attn_mask_compression": feed.is_packed}
