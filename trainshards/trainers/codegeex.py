"""CodeGeeX's trainer for Ascend, which reads each LMDB database that lies two folders down."""

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.pangu_family import with_flags
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "CodeGeeX on Ascend"
_LARGEST_ID = 60_000  # its loader raises an error above this


def check(output: Output) -> TrainerCheck:
    """It trains nothing where the input is the EOD, so that is the only right pad."""
    rows = TrainingRows(output, _NAME)
    rows.require_no_selection()
    rows.required_width()
    files = Files.required(output, _NAME, "codegeex", *rows.only_ids)
    shards = [files.path(shard).parent.parent for shard in files.shards("train")]
    folder = shards[0].parent
    found = with_flags(rows, {"code_data": folder, "train_and_eval_mode": 0})
    found.faults += [
        f"{entry} is no shard, and {_NAME} would search it"
        for entry in storage.children(folder)
        if entry not in shards
    ]
    if rows.pad not in (None, rows.eod_id):
        found.faults.append(f"Rows are padded with {rows.pad}, which {_NAME} would train on.")
    if rows.vocabulary_size - 1 > _LARGEST_ID:
        found.edits.append(f"In src/dataset.py, remove the check for ids above {_LARGEST_ID}.")
    if files.shards("validation"):
        found.notes.append(
            "The trainer has no flag for validation data. To evaluate, set "
            f"--train_and_eval_mode 1, and put "
            f"{folder.parent / 'validation'} into its src/dataset.py."
        )
    return found


TRAINER = Trainer(name="codegeex", title=_NAME, takes={"documents": Needs("codegeex")}, check=check)
