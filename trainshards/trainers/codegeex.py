"""CodeGeeX's trainer for Ascend, which reads each LMDB database that lies two folders down.

It was made from PanGu-alpha's trainer, and has most of its flags.
"""

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.trainers import pangu
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

_NAME = "CodeGeeX on Ascend"
_LARGEST_ID = 60_000  # its loader raises an error above this


def check(output: Output) -> TrainerCheck:
    """Gives the flags for train.py, and checks the folder, the padding and the vocabulary."""
    rows = TrainingRows(output, _NAME, "codegeex")
    rows.require_no_selection()
    rows.required_width()
    files = rows.files("codegeex", *rows.only_ids)
    shards = [path.parent.parent for path in files.paths("train")]
    folder = shards[0].parent
    found = pangu.training_flags(rows, {"code_data": folder, "train_and_eval_mode": 0})
    found.faults += [
        f"{entry} is no shard, and {_NAME} would search it"
        for entry in storage.children(folder)
        if entry not in shards
    ]
    # It trains nothing where the input is the EOD, so that is the only right pad.
    if rows.pad not in (None, rows.eod_id):
        found.faults.append(f"Rows are padded with {rows.pad}, which {_NAME} would train on.")
    if rows.vocabulary_size - 1 > _LARGEST_ID:
        found.edits.append(f"In src/dataset.py, remove the check for ids above {_LARGEST_ID}.")
    if files.shards("validation"):
        found.notes.append(
            "The trainer has no flag for validation data. To evaluate, set "
            f"--train_and_eval_mode 1, and put {folder.parent / 'validation'} into its "
            "src/dataset.py."
        )
    return found


TRAINER = Trainer(name="codegeex", title=_NAME, takes={"documents": Needs("codegeex")}, check=check)
