"""What PanGu-alpha shares with CodeGeeX's Ascend trainer, which was made from it."""

from typing import Any

from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.rows import TrainingRows

_USUAL_VOCABULARY = 40_000
_VOCABULARY_STEP = 1024  # so that the embeddings divide evenly among the devices


def with_flags(rows: TrainingRows, paths: dict[str, Any]) -> TrainerCheck:
    """Gives the flags for train.py, of which `paths` are those that name the data."""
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
