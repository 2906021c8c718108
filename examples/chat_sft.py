"""A ShareGPT file to packed rows, and a tiny Llama that TRL's SFTTrainer teaches to answer."""

import datasets
import torch
import trl
from common import made_up_records, parse_flags, report, run_job
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PrinterCallback


def conversation(_: int, person: str, place: str) -> dict[str, object]:
    turns = [f"I saw {person} at {place}.", "I see.", f"Where is {person}?", f"At {place}."]
    speakers = ("human", "gpt") * 2
    return {
        "conversations": [{"from": s, "value": t} for s, t in zip(speakers, turns, strict=True)]
    }


flags = parse_flags(__doc__, "chat_sft", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
source = flags.input or made_up_records(flags.folder / "sharegpt.jsonl", conversation)
rows = {"trainer": "trl", "fit": "pack", "max_length": 512, "too_long": "drop_turns"}
output = run_job("chat", flags.folder / "rows", input=source, tokenizer=flags.tokenizer, **rows)

data = datasets.Dataset.from_parquet(f"{output}/train/*.parquet", cache_dir=flags.folder / "cache")
tokenizer = AutoTokenizer.from_pretrained(output / "tokenizer")

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes))

config = trl.SFTConfig(
    flags.folder / "model",
    # The rows are tokenized and packed already.
    max_length=None,
    packing=False,
    dataset_kwargs={"skip_prepare_dataset": True},
    max_steps=flags.steps,
    per_device_train_batch_size=1,
    learning_rate=3e-3,
    bf16=False,
    logging_steps=1,
    disable_tqdm=True,
    save_strategy="no",
)
trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
trainer.remove_callback(PrinterCallback)
trainer.train()
report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
