"""Text to LoRA's bin format, and a tiny GPT-2 on it through the ordered iterator."""

from collections.abc import Iterator

import torch
from common import GPT2, parse_flags, run_job, some_source_code
from torch_training import masked_loss, train
from transformers import GPT2Config, GPT2LMHeadModel

from trainshards.loaders.pytorch import Corpus, LMOrderedIterator

flags = parse_flags(__doc__, "gpt2_bin")
source = flags.input or some_source_code()
output = run_job("lm_corpus", flags.folder / "rows", input=source, tokenizer=GPT2)

iterator = LMOrderedIterator(Corpus(output), bsz=4, bptt=64)


class Batches:
    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return ({"ids": ids, "targets": targets, "mask": mask} for ids, targets, mask in iterator)


torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_positions=64, n_embd=64, n_layer=2, n_head=2))


def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return masked_loss(model(batch["ids"]).logits, batch["targets"], batch["mask"])


train(model, Batches(), loss_of, flags.steps)
