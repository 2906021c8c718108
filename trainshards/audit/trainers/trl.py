"""TRL's SFTTrainer, which takes ids and labels as they are, and its DPOTrainer, which can."""

import re
from collections.abc import Iterator

from trainshards.audit.trainers import sequences
from trainshards.audit.trainers.files import Files
from trainshards.audit.trainers.findings import TrainerCheck, glob_of
from trainshards.catalog.manifest import origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array
from trainshards.core.errors import JobError
from trainshards.core.sequences import row_totals
from trainshards.formats.parquet import Parquet
from trainshards.tasks.chat.layout import TrainerProfile

PROFILE = TrainerProfile("TRL", Parquet(), ("none", "pack"), takes_pairs=True)

_DPO = """\
class IdsDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        def split(row):
            start = row["chosen_labels"].count(-100)
            return {
                "prompt_ids": row["chosen_input_ids"][:start],
                "chosen_ids": row["chosen_input_ids"][start:],
                "rejected_ids": row["rejected_input_ids"][start:],
            }

        return dataset.map(split, remove_columns=dataset.column_names)
"""


def settings(output: Output) -> TrainerCheck:
    """Python, to put before the trainer is made."""
    files = Files.required(output, PROFILE.name, "parquet")
    # datasets expands variables, and takes "::" for a chain of URLs. Neither can be escaped.
    if mark := re.search(r"::|\$[\w{]", str(output.folder)):
        raise JobError(f"datasets cannot open a path with {mark[0]!r} in it. Rename the folder.")
    paths = {
        s: glob_of(files.path(files.shards(s)[0]).parent, ".parquet")
        for s in output.manifest["splits"]
    }
    found = TrainerCheck([f'data = datasets.load_dataset("parquet", data_files={paths!r})'])
    if sequences.has_pairs(output):
        found.settings += ["args = trl.DPOConfig(max_length=None)", "", *_DPO.splitlines()]
        found.notes.append("DPOTrainer would tokenize anew, so train with the subclass below.")
        return found
    if "labels" in sequences.names_in(output):
        found.settings.append(
            "args = trl.SFTConfig(\n"
            '    max_length=None, packing=False, dataset_kwargs={"skip_prepare_dataset": True}\n)'
        )
    else:  # it then makes the labels itself
        found.settings.append("args = trl.SFTConfig(max_length=None, packing=False)")
    found.notes.append(
        "TRL's default max_length would cut rows at 1,024, packing=True would lose the boundaries "
        "of packed rows, and assistant_only_loss=True is an error on ids."
    )
    if "seq_lengths" in sequences.names_in(output):
        found.notes.append(
            "A model with recurrent or convolutional layers needs padding_free=True."
        )
    return found


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns and every row."""
    if sequences.has_pairs(output):
        names, rules = list(sequences.PAIR_COLUMNS), sequences.pair_rules
    else:
        is_corpus = origin_of(output.manifest)[1].get("objective") == "causal_lm"
        has_labels = "labels" in sequences.names_in(output)
        names, rules = ["input_ids", *(["labels"] if has_labels or not is_corpus else [])], _rules
        names += [name for name in sequences.names_in(output) if name == "seq_lengths"]
    sequences.require_columns(output, PROFILE.name, "trl", names)
    found = settings(output)
    if any(
        c["name"].endswith("input_ids") and c["pad"] is not None for c in output.manifest["schema"]
    ):
        found.faults.append(
            "The rows are padded. TRL drops a stored attention mask, and pads each batch itself."
        )
    else:
        found.faults += sequences.row_faults(output, names, rules)
    return found


def _rules(lists: sequences.Lists) -> Iterator[tuple[str, Array]]:
    if "labels" in lists:
        yield from sequences.label_rules(lists)
    if "seq_lengths" in lists:
        totals = row_totals(lists["seq_lengths"])
        yield "'seq_lengths' does not add up to the row", totals != lists["input_ids"].lengths
