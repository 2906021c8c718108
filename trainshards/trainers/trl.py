"""TRL's trainers. That for SFT takes ids, those for DPO and KTO can, and GRPO's takes messages."""

import functools
from collections.abc import Iterator
from typing import cast

from trainshards.catalog.manifest import origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array
from trainshards.core.sequences import row_totals
from trainshards.formats.parquet import Parquet
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck, glob_of

LAYOUT = TrainerLayout("TRL", Parquet(), ("none", "pack"), kinds=tuple(Kind))

# Its own collator would train all that follows the prompt, and so a tool's result too.
_DPO = """\
args = trl.DPOConfig(max_length=None, remove_unused_columns=False)

def collate(rows):
    batch = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)(rows)
    sides = [row[name] for name in ("chosen_labels", "rejected_labels") for row in rows]
    for mask, labels in zip(batch["completion_mask"], sides):
        mask[: len(labels)] = mask.new_tensor(labels) != -100
    return batch

class IdsDPOTrainer(trl.DPOTrainer):
    def __init__(self, *given, **named):
        super().__init__(*given, data_collator=collate, **named)

    def _prepare_dataset(self, dataset, *_):
        def split(row):
            start = [label != -100 for label in row["chosen_labels"]].index(True)
            return {
                "prompt_ids": row["chosen_input_ids"][:start],
                "chosen_ids": row["chosen_input_ids"][start:],
                "rejected_ids": row["rejected_input_ids"][start:],
            }

        return dataset.map(split)
"""
# KTO estimates its KL term from each prompt with the answer of the row before it in the batch.
_KTO = """\
args = trl.KTOConfig(max_length=None)

class IdsKTOTrainer(trl.KTOTrainer):
    def _prepare_dataset(self, dataset, _, args, name):
        def split(rows):
            starts = [labels.count(-100) for labels in rows["kto_labels"]]
            answers = [ids[n:] for ids, n in zip(rows["kto_input_ids"], starts)]
            return {
                "prompt_ids": [ids[:n] for ids, n in zip(rows["kto_input_ids"], starts)],
                "completion_ids": answers,
                "KL_completion_ids": answers[-1:] + answers[:-1],
            }

        dataset = dataset.shuffle(seed=args.seed) if name == "train" else dataset
        return dataset.map(split, batched=True, batch_size=args.per_device_train_batch_size)
"""
_SUBCLASSES = {Kind.PAIRS: ("DPOTrainer", _DPO), Kind.LABELLED: ("KTOTrainer", _KTO)}


def settings(output: Output) -> TrainerCheck:
    """Python, to put before the trainer is made."""
    files = Files.required(output, LAYOUT.name, "parquet")
    sequences.require_path_for_datasets(output)
    paths = {
        s: glob_of(files.path(files.shards(s)[0]).parent, ".parquet")
        for s in output.manifest["splits"]
    }
    found = TrainerCheck([f'data = datasets.load_dataset("parquet", data_files={paths!r})'])
    if (kind := sequences.kind_of(output)) in _SUBCLASSES:
        name, code = _SUBCLASSES[kind]
        found.settings += code.splitlines()
        found.notes.append(f"{name} would tokenize anew, so train with the subclass below.")
        return found
    if kind is Kind.PROMPTS:
        folder, variables = str(output.folder / "tokenizer"), sequences.template_arguments(output)
        found.settings += [
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})",
            f"args = trl.GRPOConfig(chat_template_kwargs={variables!r})",
        ]
        found.notes.append(
            "Give GRPOTrainer this tokenizer as processing_class. It passes the other columns to "
            "each reward, as in: def reward(completions, answer, **others)"
        )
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
    kind, rules = sequences.kind_of(output), cast(sequences.Rules, _rules)
    if kind is Kind.PROMPTS:
        return settings(output)
    if kind is Kind.PAIRS:
        names = list(sequences.PAIR_COLUMNS)
        rules = functools.partial(sequences.pair_rules, trains_all=False)
    elif kind is Kind.LABELLED:
        names = ["kto_input_ids", "kto_labels"]
        rules = functools.partial(sequences.label_rules, prefix="kto_")
    else:
        is_corpus = origin_of(output.manifest)[1].get("objective") == "causal_lm"
        has_labels = "labels" in sequences.names_in(output)
        names = ["input_ids", *(["labels"] if has_labels or not is_corpus else [])]
        names += [name for name in sequences.names_in(output) if name == "seq_lengths"]
    sequences.require_columns(output, LAYOUT.name, "trl", names)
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


TRAINER = Trainer(
    name="trl",
    title=LAYOUT.name,
    takes={"documents": Needs("parquet", "packed")},
    chats=LAYOUT,
    check=check,
    settings=settings,
)
