"""axolotl, which takes one sequence in each row, and packs the rows itself."""

from collections.abc import Iterator
from typing import Any

from trainshards.catalog.manifest import are_conversations, origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array
from trainshards.core.columns import IGNORED_LABEL
from trainshards.formats.parquet import Parquet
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
from trainshards.trainers.checks.findings import REPLACE_KEYS, TrainerCheck, glob_of
from trainshards.trainers.checks.yaml_text import as_yaml

_NAME = "axolotl"
# It takes rows for tokenized only if they have all three.
_READ = ["input_ids", "labels", "attention_mask"]


def _columns(packs: Packs) -> Arrays:
    values = {IDS: packs.ids.values, UNSHIFTED_LABELS: packs.labels_within_sequences()}
    return packs.as_they_are(values) | mask_of_ones(IDS.name, packs.ids)


# It opens Arrow too, but would then write its caches among the shards.
LAYOUT = TrainerLayout(_NAME, Parquet(), ("none",), _columns, takes_kept=False)


def settings(output: Output) -> TrainerCheck:
    """YAML for `axolotl train`."""
    files = Files.required(output, _NAME, "parquet")
    sequences.require_path_for_datasets(output)
    has_validation = any(shard["rows"] for shard in files.shards("validation"))
    config = {
        "datasets": [_source(files, "train")],
        **({"test_datasets": [_source(files, "validation")]} if has_validation else {}),
        "val_set_size": 0,
        # It knows prepared rows by their path alone, and would keep them after the output changed.
        "dataset_prepared_path": files.cache,
        "sequence_len": sequences.sequence_length(output),
        "excess_length_strategy": "raise",
        "sample_packing": True,
        "eval_sample_packing": False,  # which raises if the split fills too few batches
    }
    found = TrainerCheck(as_yaml(config), syntax="yaml", edits=[REPLACE_KEYS])
    found.edits.append("Remove chat_template, which would replace the one in the saved tokenizer.")
    if not has_validation:
        found.edits.append("Remove evals_per_epoch and eval_steps: there is no split 'validation'.")
    found.notes.append(
        "Keep an attn_implementation that parts packed sequences: flash_attention_2, "
        "flex_attention, sdpa or eager."
    )
    if are_conversations(origin_of(output.manifest)[1]):
        found.notes.append(sequences.serving_note(output, _NAME))
    return found


def _source(files: Files, split: str) -> dict[str, Any]:
    """`datasets` calls any files that it is given the split "train"."""
    folder = files.path(files.shards(split)[0]).parent
    return {
        "path": str(folder),
        "ds_type": "parquet",
        "data_files": [glob_of(folder, ".parquet")],
        "split": "train",
        "type": None,
    }


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns and every row."""
    if sequences.kind_of(output) not in LAYOUT.kinds:
        kind = sequences.kind_of(output).value
        return TrainerCheck(faults=[f"axolotl takes {kind} only as text, and tokenizes it itself."])
    held, remedy = sequences.names_in(output), sequences.remedy_for(output, _NAME)
    if "seq_lengths" in held:
        problem = "axolotl takes a row for one sequence, so those of these packed rows would see"
        return TrainerCheck(faults=[f"{problem} each other. {remedy}"])
    sequences.require_columns(output, _NAME, _NAME, _READ)
    found = settings(output)
    if others := [name for name in held if name not in _READ]:
        found.faults.append(f"axolotl packs every column, also {', '.join(others)}. {remedy}")
    found.faults += sequences.row_faults(output, _READ, _rules)
    return found


def _rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    yield from sequences.label_rules(lists)
    ids, labels, mask = (lists[name] for name in _READ)
    yield "'attention_mask' is not as long as the ids", ids.lengths != mask.lengths
    problem = "there is padding or a second sequence, and axolotl packs a row as one sequence"
    yield problem, mask.rows_with(mask.values != 1)
    problem = "the first token is trained, which in a pack would be from the sequence before it"
    yield problem, labels.values[labels.offsets[:-1]] != IGNORED_LABEL


TRAINER = Trainer(
    name=_NAME,
    title=_NAME,
    takes={"documents": Needs("parquet", "packed", layout=LAYOUT)},
    chats=LAYOUT,
    check=check,
    settings=settings,
)
