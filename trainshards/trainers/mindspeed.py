"""MindSpeed-LLM's fine-tuning and DPO, which read a Megatron pair for each column."""

import re

from trainshards.catalog.outputs import Output
from trainshards.core.columns import LABELS, MASK, SHIFTED_MASK, TARGETS, with_role
from trainshards.core.errors import JobError
from trainshards.formats.megatron import MindSpeedPairs
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import IDS, UNSHIFTED_LABELS, Arrays, Packs, TrainerLayout
from trainshards.trainers import megatron
from trainshards.trainers.base import Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.output import CheckedOutput, Files

_NAMES = ["input_ids", "attention_mask", "labels"]


def _columns(packs: Packs) -> Arrays:
    values = {IDS: packs.ids.values, sequences.NUMBERED_MASK: sequences.sequence_numbers(packs)}
    values[UNSHIFTED_LABELS] = packs.labels
    return packs.padded(values, packs.length) if packs.is_packed else packs.as_they_are(values)


LAYOUT = TrainerLayout(
    "MindSpeed-LLM",
    MindSpeedPairs("int32"),
    ("none", "pack"),
    _columns,
    padded_fits=("pack",),
    kinds=(Kind.CONVERSATIONS, Kind.PAIRS),
    masks_within_pairs=False,
    unused_places=1,
)


def settings(output: Output) -> TrainerCheck:
    """Gives the flags for posttrain_gpt.py, or Megatron's for rows without labels."""
    rows = CheckedOutput(output, LAYOUT.name, "mindspeed")
    if _is_for_pretraining(rows):
        return megatron.check(output)
    files = rows.files("megatron")
    found, prefix = TrainerCheck(syntax="sh"), _prefix(rows, files)
    flags = {
        "data-path": prefix,
        "split": megatron.ALL_FOR_TRAINING,
        "eval-iters": 0,
        "seq-length": rows.sequence_length,
    }
    if rows.kind is Kind.PAIRS:
        flags |= {"stage": "dpo", "is-pairwise-dataset": []}
        found.edits.append("Remove --is-instruction-dataset.")
    else:
        flags |= {"stage": "sft", "is-instruction-dataset": []}
        found.edits.append("Remove --is-pairwise-dataset.")
    if rows.is_padded("input_ids"):  # only packed rows are
        flags |= {name: [] for name in ("reset-attention-mask", "reset-position-ids", "neat-pack")}
        found.notes.append(
            "Without --neat-pack, the trainer would start a new sequence after every EOS."
        )
    if files.shards("validation"):
        found.warnings.append("The trainer never reads 'validation'. Its --split sets rows aside.")
    # It uses the prefix as a glob, as a regular expression and as a path, so no escape can serve.
    if mark := re.search(r"[\[*?+^$()|\\]|\{(\d*,\d*|\d+)\}", prefix):
        found.faults.append(
            f"{LAYOUT.name} takes the {mark[0]!r} in the output's path for a pattern. "
            "Rename the folder."
        )
    found.notes.append(
        "The trainer writes *_indexmap*.npy beside the files, so it needs to write there. Delete "
        "those before verify or --overwrite, which take them for strays."
    )
    found.settings += as_flags(flags)
    return found


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks every row. Rows without labels are checked for Megatron."""
    rows = CheckedOutput(output, LAYOUT.name, "mindspeed")
    if _is_for_pretraining(rows):
        return megatron.check(output)
    are_pairs = rows.kind is Kind.PAIRS
    names = sequences.PAIR_COLUMNS if are_pairs else _NAMES
    rows.require_columns(names)
    found = settings(output)
    if (count := len(rows.files("megatron").shards("train"))) > 1:
        found.faults.append(f"There are {count} shards, and {LAYOUT.name} reads only the first.")
    if rows.is_padded("input_ids") and len(set(output.manifest["lengths"]["input_ids"])) > 1:
        found.faults.append("Packed rows must all have the sequence length, and these differ.")
    rules = sequences.pair_rules if are_pairs else sequences.numbering_rules
    found.faults += rows.row_faults(names, rules)
    return found


def _is_for_pretraining(rows: CheckedOutput) -> bool:
    return not with_role(rows.columns, LABELS, TARGETS, MASK, SHIFTED_MASK)


def _prefix(rows: CheckedOutput, files: Files) -> str:
    """Gives the start of the paths by which the trainer finds each column's files."""
    match = re.fullmatch(r"(.*)_packed_\w+_document\.bin", str(files.paths("train")[0]), re.DOTALL)
    if not match:
        raise JobError(
            f"{LAYOUT.name} looks for files named PREFIX_packed_COLUMN_document.bin. {rows.remedy}"
        )
    return match[1]


TRAINER = Trainer(
    name="mindspeed",
    title=LAYOUT.name,
    takes=megatron.TRAINER.takes,
    chats=LAYOUT,
    check=check,
    settings=settings,
)
