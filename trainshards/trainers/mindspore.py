"""A script of the user's own, which reads any MindRecord through MindDataset."""

from typing import get_args

from trainshards.catalog.outputs import Output
from trainshards.formats.mindrecord import MindRecord
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Data, Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.output import CheckedOutput, Files


def check(output: Output) -> TrainerCheck:
    """Gives the Python lines that open each split as one list of files."""
    rows = CheckedOutput(output, "MindDataset", "mindspore")
    rows.require_format("mindrecord", f"{rows.conversion('mindrecord')} makes it.")
    files = Files(output, rows.trainer, "mindrecord")
    lines = ["from pathlib import Path", "from mindspore.dataset import MindDataset", "data = {}"]
    for split in output.manifest["splits"]:
        lines.append(
            f"files = sorted(map(str, Path({str(files.folder(split))!r}).glob('*.mindrecord')))"
        )
        lines.append(f"data[{split!r}] = MindDataset(files, {rows.names!r})")
    found = TrainerCheck(lines)
    if ragged := [name for name, (low, high) in output.manifest["lengths"].items() if low != high]:
        found.notes.append(
            f"The rows of {', '.join(ragged)} differ in length, so batch them with padded_batch, "
            "or with trainshards.loaders.mindspore."
        )
    return found


TRAINER = Trainer(
    name="mindspore",
    title="Your own MindSpore script",
    takes=dict.fromkeys(get_args(Data), Needs("mindrecord")),
    chats=TrainerLayout(
        "MindDataset",
        MindRecord(),
        ("pad", "pack", "none"),
        kinds=(Kind.CONVERSATIONS, Kind.PAIRS, Kind.LABELLED),
    ),
    check=check,
)
