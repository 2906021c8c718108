"""Megatron-LM and MindSpeed-LLM, and CodeGeeX's fork, which reads three columns row by row."""

from typing import Any

from trainshards.catalog.outputs import Output
from trainshards.core.columns import SEQ_NUMBERS, with_role
from trainshards.core.errors import JobError
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import gpt_dataset
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.output import Files
from trainshards.trainers.checks.rows import TrainingRows

ALL_FOR_TRAINING = "100,0,0"  # by default, 3% of the rows are held back

_FORKS_COLUMNS = {"attention_mask", "input_ids", "labels"}


def check(output: Output) -> TrainerCheck:
    """Gives the flags for Megatron-LM, or for the fork if the rows have its three columns."""
    rows = TrainingRows(output, "Megatron", "megatron")
    is_for_fork = set(rows.names) - {"seq_lengths"} == _FORKS_COLUMNS
    found = _for_fork(rows) if is_for_fork else _for_gpt_dataset(rows)
    switches = ["eod-mask-loss"] if gpt_dataset.is_padded_with_eod(rows) else []
    if rows.settings.get("eod_reset"):
        switches += ["reset-position-ids", "reset-attention-mask"]
    found.settings += as_flags({name: [] for name in switches})
    if switches and rows.eod_id is not None:
        found.notes.append(f"The EOD of Megatron's tokenizer must be the id {rows.eod_id}.")
    return found


def _for_gpt_dataset(rows: TrainingRows) -> TrainerCheck:
    files = gpt_dataset.files_of(rows)
    flags: dict[str, Any]
    if validation := _paths(files, "validation"):
        flags = {"train-data-path": _paths(files, "train"), "valid-data-path": validation}
        others = "--split, --data-path and --test-data-path"
    else:
        flags = {"data-path": _paths(files, "train"), "split": ALL_FOR_TRAINING, "eval-iters": 0}
        others = "--train-data-path, --valid-data-path and --test-data-path"
    edits = [f"Remove --mock-data, {others}."]
    flags["data-cache-path"] = files.cache
    if length := rows.seq_length:
        flags["seq-length"] = length
        edits.append(f"Keep --max-position-embeddings at {length} or more.")
    warnings = gpt_dataset.warnings_for(rows, "--eod-mask-loss")
    found = TrainerCheck(as_flags(flags), warnings=warnings, joined=rows, syntax="sh", edits=edits)
    # It masks the pad id of its tokenizer.
    if rows.pad not in (None, rows.eod_id, rows.special_ids.get("pad")):
        found.faults.append(
            f"Rows are padded with {rows.pad}, which Megatron would train on. "
            "`convert --for megatron` writes the documents without padding."
        )
    return found


def _for_fork(rows: TrainingRows) -> TrainerCheck:
    width = rows.required_width()
    if rows.labels_are_shifted:
        raise JobError("These labels are shifted, and CodeGeeX's fork would shift them again.")
    files = rows.files("megatron")
    if with_role(rows.columns, SEQ_NUMBERS):
        raise JobError("These rows are for MindSpeed-LLM's fine-tuning. Use `--for mindspeed`.")
    flags = {"data-path": _paths(files, "train"), "split": ALL_FOR_TRAINING}
    if validation := _paths(files, "validation"):
        flags["valid-data-path"] = validation
    # Only that script reads the labels.
    script = "finetune_codegeex.py" if rows.selection else "pretrain_codegeex.py"
    return TrainerCheck(
        as_flags(flags | {"seq-length": width - 1}),
        syntax="sh",
        edits=[f"Run {script} of CodeGeeX's fork. No other Megatron reads these three columns."],
    )


def _paths(files: Files, split: str) -> list[str]:
    """Gives the values of a flag like `--data-path`. A single shard needs no weight."""
    blend = gpt_dataset.blend(files, split)
    return blend[1:] if len(blend) == 2 else blend


TRAINER = Trainer(
    name="megatron",
    title="Megatron-LM",
    takes={"documents": Needs("megatron", "documents")},
    check=check,
)
