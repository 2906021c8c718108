"""MindFormers' current models (`use_legacy: False`), which neither cut nor shift a row.

So conversations are stored with shifted labels, and reach the model through MindDataset. Documents
go through GPTDataset, which shifts them. MindFormers' other models and its second trainer have
modules of their own, which use the loaders and the YAML from here.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.core import columns as roles
from trainshards.core.arrays import Ragged, join_rows, ranks_within
from trainshards.core.columns import IGNORED_LABEL, RAGGED, Column
from trainshards.core.errors import JobError
from trainshards.formats.mindrecord import MindRecord
from trainshards.ops.pad import padded_column
from trainshards.tasks.chat.layout import IDS, Arrays, Packs, TrainerLayout
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import gpt_dataset
from trainshards.trainers.checks.findings import TrainerCheck, as_yaml
from trainshards.trainers.checks.output import Lists, Problems
from trainshards.trainers.checks.rows import TrainingRows

ENDS = "actual_seq_len"  # where each sequence of a packed row ends
_ENDS_PER_ROW = 128  # the default of compressed_eod_mask_length
_USUAL_SEQ_LENGTH = 4096
_LABELS = Column("labels", "int32", RAGGED, roles.TARGETS, IDS.name, IGNORED_LABEL)
_MASK = Column("loss_mask", "int32", RAGGED, roles.SHIFTED_MASK, IDS.name, 0)
_POSITIONS = Column("position_ids", "int32", RAGGED, roles.POSITIONS, IDS.name)
_NAMES = ("input_ids", "labels", "loss_mask", "position_ids")


def _columns(packs: Packs) -> Arrays:
    """Lays conversations out as padded rows whose labels and loss mask are shifted."""
    labels, lengths, width = packs.shifted_labels(), packs.seq_lengths, packs.length
    mask = (labels != IGNORED_LABEL).view(np.uint8)
    arrays = packs.padded({IDS: packs.ids.values, _LABELS: labels, _MASK: mask}, width)
    # The padding counts as one more sequence, as in MindFormers' own packing.
    padding = Ragged.from_matrix((width - packs.ids.lengths)[:, np.newaxis])
    positions = ranks_within(join_rows(lengths, padding).values)[1]
    arrays[_POSITIONS] = Ragged.from_matrix(positions.reshape(-1, width)).to_arrow()
    if packs.is_packed:
        ends = np.cumsum(lengths.values) - np.repeat(packs.ids.offsets[:-1], lengths.lengths)
        column = Column(ENDS, "int32", RAGGED, roles.SEQ_ENDS, pad=width)
        arrays |= padded_column(column, ends, lengths.offsets[:-1], lengths.lengths, _ENDS_PER_ROW)
    return arrays


LAYOUT = TrainerLayout(
    "MindFormers",
    MindRecord(),
    ("pad", "pack"),
    _columns,
    padded_fits=("pad", "pack"),
    most_sequences=_ENDS_PER_ROW - 1,  # the padding needs an end too
)


class Loader(NamedTuple):
    """One of MindFormers' data loaders, pointed at an output.

    Attributes:
        config: Its section of the YAML.
        columns: What it gives the model, in order.
        seq_length: The number of tokens that the model sees of a row.
        found: The faults and remarks so far, without any settings.
    """

    config: dict[str, Any]
    columns: list[str]
    seq_length: int
    found: TrainerCheck

    @property
    def is_packed(self) -> bool:
        """Whether the model is told where each sequence of a row ends."""
        return ENDS in self.columns

    @property
    def attention_settings(self) -> dict[str, bool]:
        """The settings with which a current model keeps the sequences of a packed row apart."""
        flash = {"use_flash_attention": True} if self.is_packed else {}
        return flash | {"use_eod_attn_mask_compression": self.is_packed}


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Gives the YAML for a current model. `is_fresh` is as in `shifted_loader`."""
    loader = shifted_loader(TrainingRows(output, TRAINER.title, TRAINER.name), is_fresh)
    model = {"input_sliced_sig": True, **loader.attention_settings}
    found = graph_mode_settings(loader, model, is_legacy=False)
    found.notes.append(
        "`--mode 1` takes other keys, which `beam-jobs verify --for mindformers_pynative` prints."
    )
    return found


def shifted_loader(rows: TrainingRows, is_fresh: bool) -> Loader:
    """Chooses the loader that gives a model shifted labels. Raises JobError if neither can.

    Conversations that were just laid out for the trainer (`is_fresh`) are not read again.
    """
    if is_fresh and rows.is_chat:
        faults = []
    elif rows.labels_are_shifted:
        faults = _shifted_row_faults(rows)
    else:
        _require_documents(rows)
        return megatron_loader(rows)
    names = [*_NAMES, ENDS] if ENDS in rows.names else _NAMES
    loader = mindrecord_loader(rows, names, rows.required_width())
    loader.found.faults += faults
    loader.found.notes.append(
        "The labels and the loss mask are shifted already, as the model needs."
    )
    return loader


def mindrecord_loader(rows: TrainingRows, names: Sequence[str], seq_length: int) -> Loader:
    """Sets up MindDataset, which gives the named columns as they are stored."""
    files = rows.files("mindrecord")
    folder = files.folder("train")
    # This is how MindFormers searches the folder and all below it.
    taken = [n for n in storage.files_under(folder) if re.search(r"(mindrecord\d*|\.tfrecord)$", n)]
    found = TrainerCheck(faults=files.listing_faults(taken))
    if others := [name for name in rows.names if name not in names]:
        found.notes.append(f"The model must not be given these columns: {', '.join(others)}.")
    config = {"type": "MindDataset", "dataset_dir": str(folder), "shuffle": True}
    return Loader(config, list(names), seq_length, found)


def megatron_loader(rows: TrainingRows) -> Loader:
    """Sets up GPTDataset, which cuts samples from Megatron files and shifts their labels."""
    files = gpt_dataset.files_of(rows)
    found = TrainerCheck(warnings=gpt_dataset.warnings_for(rows, "eod_mask_loss"), joined=rows)
    length = rows.seq_length or _USUAL_SEQ_LENGTH
    if not rows.seq_length:
        found.notes.append("Any seq_length will do, if the model and the loader have the same.")
    tokens = sum(gpt_dataset.token_counts(files, "train"))
    found.notes.append("`sizes` starts with the samples to train on: here, those of one epoch.")
    if files.shards("validation"):
        found.notes.append("These settings leave the split 'validation' out.")
    resets = bool(rows.settings.get("eod_reset"))
    is_eod_padded = gpt_dataset.is_padded_with_eod(rows)
    config = {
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
    return Loader(config, [*_NAMES, "attention_mask"] if resets else list(_NAMES), length, found)


def graph_mode_settings(
    loader: Loader, model: dict[str, Any], is_legacy: bool, renamed: Mapping[str, str] | None = None
) -> TrainerCheck:
    """Writes the YAML for MindFormers' usual trainer, that of `--mode 0`.

    Args:
        loader: The data loader, whose findings the result takes over.
        model: The settings for `model_config`, beside `seq_length`.
        is_legacy: The value of `use_legacy`.
        renamed: The model's argument for each column whose name differs from it.
    """
    config = {
        "use_legacy": is_legacy,
        "model": {"model_config": {"seq_length": loader.seq_length, **model}},
        "train_dataset": {
            "data_loader": loader.config,
            "input_columns": loader.columns,
            "construct_args_key": [(renamed or {}).get(name, name) for name in loader.columns],
        },
    }
    # The example decides data_parallel, so this cannot be among the settings.
    strategy = ", ".join(
        "[*dp, 1, 1, 1]" if name == "attention_mask" else "[*dp, 1]" for name in loader.columns
    )
    # Without a strategy, one batch spans all devices, and packed rows would need offsets.
    condition = "" if loader.is_packed else ", if the example has one,"
    found = loader.found
    found.edits += [
        "Remove all of the example's train_dataset.data_loader.",
        "Merge these keys into the example's sections, and keep its anchor &train_dataset.",
        f"Set parallel.dataset_strategy{condition} to [{strategy}], where *dp is data_parallel.",
    ]
    if loader.is_packed:
        # MindDataset refuses create_compressed_eod_mask, the key that would add the offsets.
        config["runner_config"] = {"batch_size": 1}
        found.edits.append(
            f"Keep batch_size at 1, or {ENDS} is wrong from the second row on. For more rows in a "
            "step, raise gradient_accumulation_steps or micro_batch_num."
        )
    found.settings, found.syntax = as_yaml(config), "yaml"
    return found


def _require_documents(rows: TrainingRows) -> None:
    """Raises JobError, with the remedy, for unshifted rows that GPTDataset cannot stand in for."""
    problem = f"{rows.trainer} neither cuts nor shifts a row, and these have no shifted labels."
    if rows.is_chat:
        raise JobError(f"{problem} {rows.remedy}")
    if column := rows.selection:
        raise JobError(
            f"{problem} As documents they would lose column {column.name!r}. Legacy models other "
            "than GLM read the labels of `codegeex --with_labels`, with `--for mindformers_legacy`."
        )
    formats = rows.manifest["formats"]
    is_fitted = rows.pad is not None or (rows.width and "mindrecord" in formats)
    if is_fitted and ("megatron" not in formats or rows.only_ids):
        command = rows.conversion("megatron", *rows.only_ids, "--for", rows.choice)
        raise JobError(
            f"{problem} {command} makes documents, which it reads. For a legacy model other than "
            "GLM, use `--for mindformers_legacy`."
        )


def _shifted_row_faults(rows: TrainingRows) -> list[str]:
    """Checks the other columns of rows with shifted labels, which another tool may have made."""
    if missing := [name for name in _NAMES if name not in rows.names]:
        raise JobError(f"With shifted labels, {rows.trainer} also needs: {', '.join(missing)}.")
    if rows.labels and rows.mask:
        for labels, mask in rows.lists(rows.labels, rows.mask):
            is_trained = labels.values != IGNORED_LABEL
            # Labels without any -100 leave the choice of tokens to the mask.
            if not (is_trained.all() or np.array_equal(is_trained, mask.values != 0)):
                return [
                    "The loss mask does not match the labels of -100. The labels are shifted, and "
                    f"{rows.trainer} needs the mask to be shifted with them."
                ]
    return rows.row_faults([*_NAMES, ENDS], _packing_rules) if ENDS in rows.names else []


def _packing_rules(lists: Lists) -> Problems:
    ends, width = lists[ENDS], lists["input_ids"].lengths
    yield f"{ENDS!r} has no single length", ends.lengths != max(1, ends.lengths[0])
    matrix = ends.values.astype(np.int64).reshape(len(width), -1)
    rises = (np.diff(matrix, axis=1) >= 0).all(axis=1) & (matrix[:, 0] > 0)
    is_sound = rises & (matrix[:, -1] == width)
    yield f"{ENDS!r} does not rise from above 0 to the row's length", ~is_sound
    lasts = lists["labels"].offsets[:-1, np.newaxis] + matrix - 1
    is_trained = lists["loss_mask"].values[lasts] != 0
    yield "a sequence's last token is trained to predict the next", is_trained.any(axis=1)


TRAINER: Trainer = Trainer(
    name="mindformers",
    title="MindFormers",
    takes={"documents": Needs("megatron", "documents")},
    chats=LAYOUT,
    check=check,
    settings=partial(check, is_fresh=True),
)
