"""PanGu-alpha, which reads one column of MindRecord."""

from typing import Any

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "PanGu-alpha"
_MASKED_ID = 6  # its own pad, which no flag changes
_USUAL_VOCABULARY = 40_000
_VOCABULARY_STEP = 1024  # so that the embeddings divide evenly among the devices


def check(output: Output) -> TrainerCheck:
    """Gives the flags for train.py, and checks the folder and the padding."""
    rows = TrainingRows(output, _NAME, TRAINER.name)
    rows.require_no_selection()
    rows.required_width()
    files = rows.files("mindrecord")
    folder = files.folder("train")
    found = training_flags(rows, {"data_url": folder, "data_column_name": rows.ids.name})
    # The trainer takes every entry of the folder but the indexes.
    taken = [entry.name for entry in storage.children(folder) if not entry.name.endswith(".db")]
    found.faults += files.listing_faults(taken)
    remedy = "`convert --for pangu --seq_length N` fills the rows with text."
    if rows.pad not in (None, rows.eod_id, _MASKED_ID):
        found.faults.append(
            f"Rows are padded with {rows.pad}, which {_NAME} would train on. {remedy}"
        )
    elif rows.pad != _MASKED_ID:
        found.faults += rows.padding_faults(remedy)
    if _MASKED_ID not in (rows.pad, rows.special_ids.get("pad")):
        found.edits.append(
            "In src/pangu_alpha_config.py, set pad_token=-1. Otherwise no token that follows the "
            f"id {_MASKED_ID} is trained."
        )
    if not rows.is_shuffled:
        found.notes.append(f"{_NAME} does not shuffle, and neither did the job: see --shuffle.")
    return found


def training_flags(rows: TrainingRows, paths: dict[str, Any]) -> TrainerCheck:
    """Gives the flags that CodeGeeX's trainer has too, after the `paths` that name the data."""
    flags = paths | {"seq_length": rows.required_width() - 1, "eod_reset": 1}
    found = TrainerCheck(syntax="sh")
    if rows.eod_id is None:
        found.edits.append("Set --eod_id to the id that ends a document, which is not recorded.")
    else:
        flags["eod_id"] = rows.eod_id
    if rows.vocabulary_size > _USUAL_VOCABULARY:
        flags["vocab_size"] = -(-rows.vocabulary_size // _VOCABULARY_STEP) * _VOCABULARY_STEP
        found.notes.append("To go on from a checkpoint with a larger --vocab_size, keep that.")
    if rows.settings.get("eod_reset") == 0:
        found.faults.append(
            f"{rows.trainer} crashes with --eod_reset 0, since its model then gets no positions. "
            "Run the job again without that flag."
        )
    found.settings += as_flags(flags)
    return found


TRAINER: Trainer = Trainer(
    name="pangu",
    title=_NAME,
    takes={"documents": Needs("mindrecord", trains_on_padding=True)},
    check=check,
)
