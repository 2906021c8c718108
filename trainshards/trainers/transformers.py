"""transformers' Trainer, with the data sets and the collators of `trainshards.loaders`."""

from trainshards.catalog.outputs import Output
from trainshards.core.columns import METADATA, SEQ_LENGTHS, SPAN_START, with_role
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among
from trainshards.formats.arrow import Arrow
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.tasks.dialog.features import is_dialog
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.output import CheckedOutput

_LOADERS = "from trainshards.loaders.pytorch import"
_PACKED_COLUMNS = {"input_ids", "labels", "loss_mask", "attention_mask", "seq_lengths"}


def check(output: Output) -> TrainerCheck:
    """Gives the Python lines that make Trainer's `train_dataset` and its `data_collator`."""
    rows = CheckedOutput(output, "transformers", "transformers")
    path, columns = str(output.folder), rows.columns
    if with_role(columns, SPAN_START):
        split = next(name for name in output.manifest["splits"] if name != "validation")
        return TrainerCheck(
            [f"{_LOADERS} SquadDataset", f"train_dataset = SquadDataset({path!r}, {split!r})"]
        )
    lines = [f"{_LOADERS} ShardDataset, collator_for", f"train_dataset = ShardDataset({path!r})"]
    if "validation" in output.manifest["splits"]:
        lines.append(f"eval_dataset = ShardDataset({path!r}, 'validation')")
    names = [column.name for column in columns if column.role != METADATA]
    if is_dialog(names):
        return TrainerCheck([*lines, "data_collator = collator_for(train_dataset)"])
    ids = ids_among(columns)
    if not (ids and ids.name == "input_ids" and set(names) <= _PACKED_COLUMNS):
        raise JobError(f"No collator gives a transformers model the columns {', '.join(names)}.")
    is_packed = bool(with_role(columns, SEQ_LENGTHS))
    if ids.pad is not None and not is_packed and "attention_mask" not in names:
        raise JobError(
            "Nothing tells these rows' padding from their tokens. "
            f"{rows.conversion('arrow', '--for', 'transformers')} takes it off."
        )
    lines.append("data_collator = collator_for(train_dataset, model=model)")
    lines.append("args = transformers.TrainingArguments(remove_unused_columns=False)")
    found = TrainerCheck(["import transformers", *lines])
    found.notes.append("Make `model` first. The collator tries it once, to see how it takes packs.")
    if "arrow" in (formats := output.manifest["formats"]):
        folder = path if len(formats) == 1 else f"{path}/arrow"
        found.notes.append(f"datasets.load_from_disk({folder!r}) opens the same rows.")
    if rows.is_corpus:
        longest = output.manifest["lengths"][ids.name][1]
        found.notes.append(f"The model needs a context of {longest:,} tokens.")
    return found


TRAINER = Trainer(
    name="transformers",
    title="transformers' Trainer",
    takes={
        "documents": Needs("arrow", "packed"),
        "questions": Needs("arrow"),
        "dialogs": Needs("arrow"),
    },
    chats=TrainerLayout("transformers' Trainer", Arrow(), ("none", "pack", "pad")),
    check=check,
    in_order='args.train_sampling_strategy = "sequential"',
)
