"""Conversations to dialog rows, and a tiny T5 that learns to reply."""

import torch
from common import made_up_records, parse_flags, run_job
from torch.utils.data import DataLoader
from torch_training import train
from transformers import T5Config, T5ForConditionalGeneration

import trainshards
from trainshards.loaders.pytorch import ShardDataset, collator_for


def turn(_: int, person: str, place: str) -> dict[str, object]:
    context = ["Hello.", "Hello, can I help?", f"Where is {person}?"]
    return {"context": context, "knowledge": f"{person} is at {place}.", "target": f"Try {place}."}


flags = parse_flags(__doc__, "t5_dialog")
source = flags.input or made_up_records(flags.folder / "turns.jsonl", turn)
output = run_job("dialog", flags.folder / "rows", input=source, tokenizer="google-t5/t5-small")

shards = trainshards.open(output)
sampler = trainshards.TrainSampler(shards, batch_size=8)
batches = DataLoader(ShardDataset(shards), batch_sampler=sampler, collate_fn=collator_for(shards))

torch.manual_seed(0)
sizes = {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_layers": 2, "num_heads": 2}
model = T5ForConditionalGeneration(
    T5Config(vocab_size=shards.manifest["tokenizer"]["vocab_size"], **sizes)
)


def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    del batch["token_types"]  # the stock T5 has no embedding for them
    return model(**batch).loss


train(model, batches, loss_of, flags.steps)
