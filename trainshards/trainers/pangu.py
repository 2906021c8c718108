"""PanGu-alpha, which reads one column of MindRecord."""

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.pangu_family import with_flags
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "PanGu-alpha"
_MASKED_ID = 6  # its own pad, which no flag changes


def check(output: Output) -> TrainerCheck:
    """It takes every entry of the folder but the indexes."""
    rows = TrainingRows(output, _NAME)
    rows.require_no_selection()
    rows.required_width()
    files = Files.required(output, _NAME, "mindrecord")
    taken = [e.name for e in storage.children(files.folder) if not e.name.endswith(".db")]
    found = with_flags(rows, {"data_url": files.folder, "data_column_name": rows.ids.name})
    found.faults += files.faults(taken)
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
    is_shuffled = rows.settings.get("shuffle") or output.manifest["settings"].get("shuffle")
    if not (is_shuffled or output.manifest["counts_by_source"]):
        found.notes.append(f"{_NAME} does not shuffle, and neither did the job: see --shuffle.")
    return found


TRAINER = Trainer(
    name="pangu",
    title=_NAME,
    takes={"documents": Needs("mindrecord", trains_on_padding=True)},
    check=check,
)
