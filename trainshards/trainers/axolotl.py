"""axolotl, which takes one sequence in each row, and packs the rows itself."""

from typing import Any

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.formats.parquet import Parquet
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import REPLACE_KEYS, TrainerCheck, as_yaml, glob_of
from trainshards.trainers.checks.output import CheckedOutput, Files, Lists, Problems

_NAME = "axolotl"
# It takes rows for tokenized only if they have all three.
_READ = ["input_ids", "labels", "attention_mask"]
# It opens Arrow too, but would then write its caches among the shards.
LAYOUT = TrainerLayout(_NAME, Parquet(), ("none",), sequences.unpacked_columns, takes_kept=False)


def settings(output: Output) -> TrainerCheck:
    """Gives the YAML for `axolotl train`."""
    rows = CheckedOutput(output, _NAME, _NAME)
    files = rows.files("parquet")
    rows.require_path_for_datasets()
    has_validation = files.has_rows("validation")
    config = {
        "datasets": [_source(files, "train")],
        **({"test_datasets": [_source(files, "validation")]} if has_validation else {}),
        "val_set_size": 0,
        # It knows prepared rows by their path alone, and would keep them after the output changed.
        "dataset_prepared_path": files.cache,
        "sequence_len": rows.sequence_length,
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
    if rows.is_chat:
        found.notes.append(rows.serving_note)
    return found


def _source(files: Files, split: str) -> dict[str, Any]:
    """Gives one split's entry for `datasets` or `test_datasets`."""
    return {
        "path": str(files.folder(split)),
        "ds_type": "parquet",
        "data_files": [glob_of(files.folder(split), ".parquet")],
        "split": "train",  # what the library datasets calls any files that it is given
        "type": None,
    }


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns and every row."""
    rows = CheckedOutput(output, _NAME, _NAME)
    if rows.kind not in LAYOUT.kinds:
        raise JobError(f"axolotl takes {rows.kind.value} only as text, and tokenizes it itself.")
    if "seq_lengths" in rows.names:
        raise JobError(
            "axolotl takes a row for one sequence, so those of these packed rows would see each "
            f"other. {rows.remedy}"
        )
    rows.require_columns(_READ)
    found = settings(output)
    if others := [name for name in rows.names if name not in _READ]:
        found.faults.append(f"axolotl packs every column, also {', '.join(others)}. {rows.remedy}")
    found.faults += rows.row_faults(_READ, _rules)
    return found


def _rules(lists: Lists) -> Problems:
    yield from sequences.label_rules(lists)
    yield sequences.length_rule(lists, "attention_mask")
    mask = lists["attention_mask"]
    problem = "there is padding or a second sequence, and axolotl packs a row as one sequence"
    yield problem, mask.rows_with(mask.values != 1)
    problem = "the first token is trained, which in a pack would be from the sequence before it"
    yield problem, sequences.trains_first_token(lists)


TRAINER = Trainer(
    name=_NAME,
    title=_NAME,
    takes={"documents": Needs("parquet", "packed", layout=LAYOUT)},
    chats=LAYOUT,
    check=check,
    settings=settings,
)
