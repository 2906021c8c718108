"""MindSpeed-LLM's fine-tuning and DPO, which read a Megatron pair for each column."""

import re
from collections.abc import Iterator

import numpy as np

from trainshards.catalog.manifest import schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, ranks_within
from trainshards.core.columns import (
    LABELS,
    MASK,
    RAGGED,
    SEQ_NUMBERS,
    SHIFTED_MASK,
    TARGETS,
    Column,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.formats.megatron import MindSpeedPairs
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import IDS, UNSHIFTED_LABELS, Arrays, Packs, TrainerLayout
from trainshards.trainers import megatron
from trainshards.trainers.base import Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck, as_flags

_MASK = Column("attention_mask", "int32", RAGGED, SEQ_NUMBERS, IDS.name, 0)
_NAMES = [column.name for column in (IDS, _MASK, UNSHIFTED_LABELS)]


def _columns(packs: Packs) -> Arrays:
    numbers = np.repeat(1 + ranks_within(packs.seq_lengths.lengths)[1], packs.seq_lengths.values)
    values = {IDS: packs.ids.values, _MASK: numbers, UNSHIFTED_LABELS: packs.labels}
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
    """Flags for posttrain_gpt.py, or for pretrain_gpt.py if the rows have no labels."""
    if _is_text(output):
        return megatron.check(output)
    files = Files.required(output, LAYOUT.name, "megatron")
    found, prefix = TrainerCheck(syntax="sh"), _prefix(output, files)
    flags = {
        "data-path": prefix,
        "split": megatron.ALL_FOR_TRAINING,
        "eval-iters": 0,
        "seq-length": sequences.sequence_length(output),
    }
    other = "--is-instruction-dataset" if sequences.has_pairs(output) else "--is-pairwise-dataset"
    found.edits.append(f"Remove {other}.")
    if sequences.has_pairs(output):
        flags |= {"stage": "dpo", "is-pairwise-dataset": []}
    else:
        flags |= {"stage": "sft", "is-instruction-dataset": []}
    if _is_packed(output):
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
    if _is_text(output):
        return megatron.check(output)
    are_pairs = sequences.has_pairs(output)
    names = list(sequences.PAIR_COLUMNS) if are_pairs else _NAMES
    sequences.require_columns(output, LAYOUT.name, "mindspeed", names)
    found = settings(output)
    if (count := len(Files(output, LAYOUT.name, "megatron").shards("train"))) > 1:
        found.faults.append(f"There are {count} shards, and {LAYOUT.name} reads only the first.")
    if _is_packed(output) and len(set(output.manifest["lengths"][IDS.name])) > 1:
        found.faults.append("Packed rows must all have the sequence length, and these differ.")
    found.faults += sequences.row_faults(
        output, names, sequences.pair_rules if are_pairs else _rules
    )
    return found


def _is_text(output: Output) -> bool:
    return not with_role(schema_of(output.manifest), LABELS, TARGETS, MASK, SHIFTED_MASK)


def _prefix(output: Output, files: Files) -> str:
    path = str(files.path(files.shards("train")[0]))
    if not (match := re.fullmatch(r"(.*)_packed_\w+_document\.bin", path, re.DOTALL)):
        raise JobError(
            f"{LAYOUT.name} looks for files named PREFIX_packed_COLUMN_document.bin. "
            + sequences.remedy_for(output, "mindspeed")
        )
    return match[1]


def _is_packed(output: Output) -> bool:
    return any(c["name"] == IDS.name and c["pad"] is not None for c in output.manifest["schema"])


def _rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    yield from sequences.label_rules(lists)
    yield from sequences.numbering_rules(lists)


TRAINER = Trainer(
    name="mindspeed",
    title=LAYOUT.name,
    takes=megatron.TRAINER.takes,
    chats=LAYOUT,
    check=check,
    settings=settings,
)
