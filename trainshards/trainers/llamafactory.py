"""LLaMA-Factory, whose `tokenized_path` names a folder that `datasets.load_from_disk` opens."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from trainshards.catalog.manifest import are_conversations, origin_of, schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged, ranks_within
from trainshards.core.columns import IGNORED_LABEL, POSITIONS, RAGGED, SEQ_NUMBERS, Column
from trainshards.formats.arrow import Arrow
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import (
    IDS,
    UNSHIFTED_LABELS,
    Arrays,
    Packs,
    TrainerLayout,
    mask_of_ones,
)
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import REPLACE_KEYS, TrainerCheck
from trainshards.trainers.checks.yaml_text import as_yaml

_NAME = "llamafactory"
_MASK = Column("attention_mask", "int32", RAGGED, SEQ_NUMBERS, IDS.name, 0)
_POSITIONS = Column("position_ids", "int32", RAGGED, POSITIONS, IDS.name, 0)
_READ = [column.name for column in (IDS, UNSHIFTED_LABELS, _MASK, _POSITIONS)]
_MEDIA = ["images", "videos", "audios"]
# Its collator pads a batch to a multiple of this, and leaves `position_ids` as they are.
_MULTIPLE = 8


def _columns(packs: Packs) -> Arrays:
    values = {IDS: packs.ids.values, UNSHIFTED_LABELS: packs.labels_within_sequences()}
    if not packs.is_packed:
        return packs.as_they_are(values) | mask_of_ones(IDS.name, packs.ids)
    # Eager attention and SDPA part the sequences by the mask, and FlashAttention by the positions.
    lengths = packs.seq_lengths
    values[_MASK] = np.repeat(1 + ranks_within(lengths.lengths)[1], lengths.values)
    values[_POSITIONS] = ranks_within(lengths.values)[1]
    return packs.padded(values, packs.length + -packs.length % _MULTIPLE)


def _pair_columns(table: pa.Table) -> Arrays:
    """Its collator of pairs asks each row for its media, so those are empty lists."""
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
    """YAML for `llamafactory-cli train`."""
    files = Files.required(output, LAYOUT.name, "arrow")
    has_validation = any(shard["rows"] for shard in files.shards("validation"))
    config = {
        "stage": "dpo" if sequences.has_pairs(output) else "sft",
        "tokenized_path": str(files.folder.parent),
        # Its parser wants these names, though it then opens only `tokenized_path`.
        "dataset": "unused",
        **({"eval_dataset": "unused"} if has_validation else {}),
        # Other templates replace the tokenizer's EOS or its chat template.
        "template": "empty",
        "cutoff_len": sequences.sequence_length(output),
        "neat_packing": _is_packed(output),
    }
    found = TrainerCheck(as_yaml(config), syntax="yaml")
    found.edits = [REPLACE_KEYS, "Remove val_size and max_samples, which it ignores for ids."]
    if not has_validation:
        found.edits.append("Remove eval_dataset and eval_strategy: there is no split 'validation'.")
    if _is_packed(output):
        found.notes.append(
            "With FlashAttention, neat_packing needs per_device_train_batch_size: 1."
        )
    if are_conversations(origin_of(output.manifest)[1]):
        found.notes.append(sequences.serving_note(output, LAYOUT.name))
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
    if sequences.has_pairs(output):
        masks = [side + _MASK.name for side in sequences.SIDES]
        names = [*sequences.PAIR_COLUMNS, *masks]
        sequences.require_columns(output, LAYOUT.name, _NAME, [*names, *_MEDIA])
        found = settings(output)
        found.faults += sequences.row_faults(output, names, _pair_rules)
        return found
    held, remedy = sequences.names_in(output), sequences.remedy_for(output, _NAME)
    is_padded = any(c.name == IDS.name and c.pad is not None for c in schema_of(output.manifest))
    # Its collator makes a mask of ones for rows that have none.
    needs_mask = _MASK.name in held or is_padded or _is_packed(output)
    names = _READ[:2] + [_MASK.name] * needs_mask + [_POSITIONS.name] * _is_packed(output)
    sequences.require_columns(output, LAYOUT.name, _NAME, names)
    found = settings(output)
    if "seq_lengths" in held:
        found.faults.append(
            f"{LAYOUT.name} ignores 'seq_lengths', so the sequences of a row would see each "
            f"other. {remedy}"
        )
    elif others := [name for name in held if name not in _READ]:
        found.faults.append(
            f"{LAYOUT.name} hands every column to its model, also {', '.join(others)}. {remedy}"
        )
    if _is_packed(output):
        shortest, longest = output.manifest["lengths"][IDS.name]
        if shortest != longest or longest % _MULTIPLE:
            found.faults.append(
                f"Rows with 'position_ids' must have one length, a multiple of {_MULTIPLE}, since "
                f"{LAYOUT.name} pads all columns but that one. {remedy}"
            )
    found.faults += sequences.row_faults(output, names, _rules)
    return found


def _is_packed(output: Output) -> bool:
    return _POSITIONS.name in sequences.names_in(output)


def _rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    yield from sequences.label_rules(lists)
    if _POSITIONS.name not in lists:
        if _MASK.name in lists:
            yield from _mask_rules(lists)
        return
    yield from sequences.numbering_rules(lists)
    mask, positions = lists[_MASK.name], lists[_POSITIONS.name]
    yield "'position_ids' is not as long as the ids", positions.lengths != mask.lengths
    is_start = mask.values != np.roll(mask.values, 1)
    is_start[mask.offsets[:-1]] = True
    right = ranks_within(np.diff(np.flatnonzero(is_start), append=len(is_start)))[1]
    is_wrong = (positions.values != right) & (mask.values != 0)
    yield "'position_ids' does not count from 0 in each sequence", mask.rows_with(is_wrong)


def _pair_rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    yield from sequences.pair_rules(lists, trains_all=False)
    for side in sequences.SIDES:
        yield from _mask_rules(lists, side)


def _mask_rules(lists: sequences.Lists, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """For rows of one sequence."""
    name = prefix + _MASK.name
    mask, labels = lists[name], lists[f"{prefix}labels"]
    yield f"{name!r} is not as long as the ids", mask.lengths != labels.lengths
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
    settings=settings,
)
