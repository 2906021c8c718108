"""TRL's trainers.

SFTTrainer reads ids, and GRPOTrainer reads messages. DPOTrainer and KTOTrainer would tokenize text
themselves, so the settings hold subclasses that take ids.
"""

from trainshards.catalog.outputs import Output
from trainshards.core.sequences import row_totals
from trainshards.formats.parquet import Parquet
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import TrainerCheck, glob_of
from trainshards.trainers.checks.output import CheckedOutput, Lists, Problems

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
    """Gives the Python lines to run before the trainer is made."""
    rows = CheckedOutput(output, LAYOUT.name, "trl")
    files = rows.files("parquet")
    rows.require_path_for_datasets()
    paths = {split: glob_of(files.folder(split), ".parquet") for split in output.manifest["splits"]}
    found = TrainerCheck([f'data = datasets.load_dataset("parquet", data_files={paths!r})'])
    if rows.kind in _SUBCLASSES:
        name, code = _SUBCLASSES[rows.kind]
        found.settings += code.splitlines()
        found.notes.append(f"{name} would tokenize anew, so train with the subclass below.")
        return found
    if rows.kind is Kind.PROMPTS:
        folder = str(output.folder / "tokenizer")
        found.settings += [
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})",
            f"args = trl.GRPOConfig(chat_template_kwargs={rows.template_arguments!r})",
        ]
        found.notes.append(
            "Give GRPOTrainer this tokenizer as processing_class. It passes the other columns to "
            "each reward, as in: def reward(completions, answer, **others)"
        )
        return found
    if "labels" in rows.names:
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
    if "seq_lengths" in rows.names:
        found.notes.append(
            "A model with recurrent or convolutional layers needs padding_free=True."
        )
    return found


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns and every row."""
    rows = CheckedOutput(output, LAYOUT.name, "trl")
    if rows.kind is Kind.PROMPTS:
        return settings(output)
    names = [prefix + name for prefix in rows.kind.prefixes for name in ("input_ids", "labels")]
    if rows.kind is Kind.CONVERSATIONS:
        if rows.is_corpus and "labels" not in rows.names:  # TRL then trains on every token
            names.remove("labels")
        if "seq_lengths" in rows.names:
            names.append("seq_lengths")
    rows.require_columns(names)
    found = settings(output)
    if any(name.endswith("input_ids") and rows.is_padded(name) for name in rows.names):
        found.faults.append(
            "The rows are padded. TRL drops a stored attention mask, and pads each batch itself."
        )
    else:
        found.faults += rows.row_faults(names, _rules)
    return found


def _rules(lists: Lists) -> Problems:
    if "chosen_labels" in lists:
        yield from sequences.pair_rules(lists, trains_all=False)
    elif "kto_labels" in lists:
        yield from sequences.label_rules(lists, "kto_")
    elif "labels" in lists:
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
    in_order='args.train_sampling_strategy = "sequential"',
    settings=settings,
)
