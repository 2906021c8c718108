"""PanGu-alpha, which reads one column of MindRecord."""

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "PanGu-alpha"
_MASKED_ID = 6  # its own pad, which no flag changes


def check(output: Output) -> TrainerCheck:
    """It takes every entry of the folder but the indexes."""
    rows = TrainingRows(output, _NAME)
    rows.require_no_selection()
    width = rows.required_width()
    files = Files.required(output, _NAME, "mindrecord")
    taken = [e.name for e in storage.children(files.folder) if not e.name.endswith(".db")]
    flags = {
        "data_url": files.folder,
        "data_column_name": rows.ids.name,
        "seq_length": width - 1,
        "eod_id": rows.eod_id,
        "eod_reset": rows.settings.get("eod_reset"),
    }
    given = {name: value for name, value in flags.items() if value is not None}
    found = TrainerCheck(as_flags(given), files.faults(taken))
    if rows.pad not in (None, rows.eod_id, _MASKED_ID):
        found.faults.append(
            f"Rows are padded with {rows.pad}, which {_NAME} would train on. "
            "`convert --for pangu --seq_length N --fit concat` fills the rows with text."
        )
    is_shuffled = rows.settings.get("shuffle") or output.manifest["settings"].get("shuffle")
    if not (is_shuffled or output.manifest["counts_by_source"]):
        found.notes.append(f"{_NAME} does not shuffle, and neither did the job: see --shuffle.")
    return found


TRAINER = Trainer(name="pangu", title=_NAME, takes={"documents": Needs("mindrecord")}, check=check)
