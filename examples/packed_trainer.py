"""Code and prose to packed rows, and a tiny Llama that transformers' Trainer teaches a mixture."""

import torch
from common import GPT2, made_up_records, parse_flags, report, run_job, some_source_code
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

import trainshards
from trainshards.loaders.pytorch import ShardDataset, collator_for

BATCH = 4


def story(_: int, person: str, place: str) -> dict[str, str]:
    return {"text": f"One day {person} went to {place}."}


flags = parse_flags(__doc__, "packed_trainer")
prose = flags.input or made_up_records(flags.folder / "stories.jsonl", story)
shared = {"tokenizer": GPT2, "seq_length": 64, "trainer": "transformers"}
code = run_job("lm_corpus", flags.folder / "code", input=some_source_code(), fim_rate=0.5, **shared)
web = run_job("lm_corpus", flags.folder / "web", input=prose, **shared)

mixture = trainshards.mix({code: 0.3, web: 0.7}, seed=0, rows=flags.steps * BATCH)
print(*mixture.sources, sep="\n")

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
vocab_size = mixture.tokenizer["vocab_size"]
model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_attention_heads=2, **sizes))

arguments = TrainingArguments(
    flags.folder / "model",
    remove_unused_columns=False,  # the collator needs seq_lengths
    max_steps=flags.steps,
    per_device_train_batch_size=BATCH,
    learning_rate=6e-3,
    logging_steps=1,
    disable_tqdm=True,
    save_strategy="no",
)
dataset = ShardDataset(mixture)
trainer = Trainer(model, arguments, collator_for(dataset, model=model), dataset)
trainer.remove_callback(PrinterCallback)
trainer.train()
report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
