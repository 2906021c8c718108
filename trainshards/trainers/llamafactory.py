"""LLaMA-Factory, whose `tokenized_path` names a folder that `datasets.load_from_disk` opens."""

import numpy as np
import pyarrow as pa

from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Ragged, ranks_within
from trainshards.core.columns import IGNORED_LABEL, POSITIONS, RAGGED, Column
from trainshards.formats.arrow import Arrow
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import IDS, Arrays, Packs, TrainerLayout, mask_of_ones
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import REPLACE_KEYS, TrainerCheck, as_yaml
from trainshards.trainers.checks.output import CheckedOutput, Lists, Problems

_NAME = "llamafactory"
_POSITIONS = Column("position_ids", "int32", RAGGED, POSITIONS, IDS.name, 0)
_READ = ["input_ids", "labels", "attention_mask", "position_ids"]
_MEDIA = ["images", "videos", "audios"]
# Its collator pads a batch to a multiple of this, and leaves `position_ids` as they are.
_MULTIPLE = 8


def _columns(packs: Packs) -> Arrays:
    if not packs.is_packed:
        return sequences.unpacked_columns(packs)
    # Eager attention and SDPA part the sequences by the mask, and FlashAttention by the positions.
    values = sequences.ids_and_labels(packs)
    values[sequences.NUMBERED_MASK] = sequences.sequence_numbers(packs)
    values[_POSITIONS] = ranks_within(packs.seq_lengths.values)[1]
    return packs.padded(values, packs.length + -packs.length % _MULTIPLE)


def _pair_columns(table: pa.Table) -> Arrays:
    """Gives a pair its attention masks, and the empty lists of media that the collator asks for."""
    arrays: Arrays = {}
    for name in Kind.PAIRS.ids:
        arrays |= mask_of_ones(name, Ragged.from_arrow(table[name]))
    empty = Ragged.from_lengths(np.zeros(0, np.int32), np.zeros(table.num_rows, np.int64))
    return arrays | {Column(name, "int32", RAGGED): empty.to_arrow() for name in _MEDIA}


LAYOUT = TrainerLayout(
    "LLaMA-Factory",
    Arrow(),
    ("none", "pack"),
    _columns,
    padded_fits=("pack",),
    kinds=(Kind.CONVERSATIONS, Kind.PAIRS),
    pair_columns=_pair_columns,
    takes_kept=False,
)


def settings(output: Output) -> TrainerCheck:
    """Gives the YAML for `llamafactory-cli train`."""
    rows = CheckedOutput(output, LAYOUT.name, _NAME)
    files = rows.files("arrow")
    has_validation, is_packed = files.has_rows("validation"), "position_ids" in rows.names
    config = {
        "stage": "dpo" if rows.kind is Kind.PAIRS else "sft",
        "tokenized_path": str(files.folder("train").parent),
        # Its parser wants these names, though it then opens only `tokenized_path`.
        "dataset": "unused",
        **({"eval_dataset": "unused"} if has_validation else {}),
        # Other templates replace the tokenizer's EOS or its chat template.
        "template": "empty",
        "cutoff_len": rows.sequence_length,
        "neat_packing": is_packed,
    }
    found = TrainerCheck(as_yaml(config), syntax="yaml")
    found.edits = [REPLACE_KEYS, "Remove val_size and max_samples, which it ignores for ids."]
    if not has_validation:
        found.edits.append("Remove eval_dataset and eval_strategy: there is no split 'validation'.")
    if is_packed:
        found.notes.append(
            "With FlashAttention, neat_packing needs per_device_train_batch_size: 1."
        )
    if rows.is_chat:
        found.notes.append(rows.serving_note)
    else:
        found.notes.append(
            "The stage is sft for text too. The stage pt lets documents see each other, and never "
            "trains an EOD that is also the pad."
        )
    # datasets takes "::" for a chain of URLs.
    if "::" in str(output.folder):
        found.faults.append("datasets cannot open a path with '::' in it. Rename the folder.")
    return found


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns and every row."""
    rows = CheckedOutput(output, LAYOUT.name, _NAME)
    if rows.kind is Kind.PAIRS:
        names = [*sequences.PAIR_COLUMNS, *(f"{side}attention_mask" for side in sequences.SIDES)]
        rows.require_columns([*names, *_MEDIA])
        found = settings(output)
        found.faults += rows.row_faults(names, _pair_rules)
        return found
    is_packed = "position_ids" in rows.names
    names = _READ if is_packed else ["input_ids", "labels"]
    # Its collator makes a mask of ones for rows that have none, which is wrong for padded ones.
    if not is_packed and ("attention_mask" in rows.names or rows.is_padded("input_ids")):
        names.append("attention_mask")
    rows.require_columns(names)
    found = settings(output)
    if "seq_lengths" in rows.names:
        found.faults.append(
            f"{LAYOUT.name} ignores 'seq_lengths', so the sequences of a row would see each "
            f"other. {rows.remedy}"
        )
    elif others := ", ".join(name for name in rows.names if name not in _READ):
        found.faults.append(
            f"{LAYOUT.name} hands every column to its model, also {others}. {rows.remedy}"
        )
    shortest, longest = output.manifest["lengths"]["input_ids"]
    if is_packed and (shortest != longest or longest % _MULTIPLE):
        found.faults.append(
            f"Rows with 'position_ids' must have one length, a multiple of {_MULTIPLE}, since "
            f"{LAYOUT.name} pads all columns but that one. {rows.remedy}"
        )
    found.faults += rows.row_faults(names, _packed_rules if is_packed else _unpacked_rules)
    return found


def _unpacked_rules(lists: Lists) -> Problems:
    yield from sequences.label_rules(lists)
    if "attention_mask" in lists:
        yield from _mask_rules(lists)


def _packed_rules(lists: Lists) -> Problems:
    yield from sequences.numbering_rules(lists)
    yield sequences.length_rule(lists, "position_ids")
    mask, positions = lists["attention_mask"], lists["position_ids"]
    is_start = mask.values != np.roll(mask.values, 1)
    is_start[mask.offsets[:-1]] = True
    right = ranks_within(np.diff(np.flatnonzero(is_start), append=len(is_start)))[1]
    is_wrong = (positions.values != right) & (mask.values != 0)
    yield "'position_ids' does not count from 0 in each sequence", mask.rows_with(is_wrong)


def _pair_rules(lists: Lists) -> Problems:
    yield from sequences.pair_rules(lists, trains_all=False)
    for side in sequences.SIDES:
        yield from _mask_rules(lists, side)


def _mask_rules(lists: Lists, prefix: str = "") -> Problems:
    """Checks the attention mask of rows that must hold one sequence."""
    yield sequences.length_rule(lists, "attention_mask", prefix)
    mask, labels = lists[f"{prefix}attention_mask"], lists[f"{prefix}labels"]
    problem = "sequences are packed without 'position_ids', by which FlashAttention parts them"
    yield problem, mask.rows_with(mask.values > 1)
    is_trained = labels.values != IGNORED_LABEL
    yield "padding is trained", mask.rows_with(is_trained & (mask.values == 0))


TRAINER = Trainer(
    name=_NAME,
    title=LAYOUT.name,
    takes={"documents": Needs("arrow", "packed", layout=LAYOUT)},
    chats=LAYOUT,
    check=check,
    reads_any_split=False,
    settings=settings,
)
