"""Source code to packed MindRecord rows, and a tiny GPT-2 on them, without MindSpore."""

import torch
from common import parse_flags, run_job, some_source_code
from torch.utils.data import DataLoader
from torch_training import masked_loss, train
from transformers import GPT2Config, GPT2LMHeadModel

import trainshards
from trainshards.loaders.pytorch import ShardDataset, collator_for

flags = parse_flags(__doc__, "gpt2_mindrecord")
source = flags.input or some_source_code()
output = run_job("codegeex", flags.folder / "rows", input=source, seq_length=64, fit="pack")

shards = trainshards.open(output)
sampler = trainshards.TrainSampler(shards, batch_size=4)
batches = DataLoader(ShardDataset(shards), batch_sampler=sampler, collate_fn=collator_for(shards))

torch.manual_seed(0)
vocab_size = shards.manifest["tokenizer"]["vocab_size"]
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=vocab_size, n_positions=64, n_embd=64, n_layer=2, n_head=2)
)


def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    # transformers takes a mask for each head, to add to the scores.
    mask = torch.where(batch["attention_mask"][:, None], 0.0, -1e9)
    output = model(batch["input_ids"], attention_mask=mask, position_ids=batch["position_ids"])
    return masked_loss(output.logits, batch["targets"], batch["loss_mask"])


train(model, batches, loss_of, flags.steps)
