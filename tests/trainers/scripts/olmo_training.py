"""Trains a tiny model with OLMo-core's Trainer on each of the printed settings, for one epoch.

The learning rate is 0, so every batch meets the same weights. Only the attention kernel is ours.
"""

import itertools
import json
import os
from pathlib import Path

import torch
from olmo_core import data
from olmo_core.nn.attention import backend
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import LMEvaluatorCallbackConfig
from olmo_core.train.train_module import TransformerTrainModuleConfig
from torch.nn import functional


def attention(self, qkv, cu_doc_lens=None, **_):
    """Causal within each of the documents that the kernel would be told of."""
    shape = qkv[0].shape
    if cu_doc_lens is None:
        bounds = list(range(0, shape[0] * shape[1] + 1, shape[1]))
    else:
        bounds = cu_doc_lens.tolist()
    flat = [one.flatten(0, 1).transpose(0, 1) for one in qkv]
    parts = [
        functional.scaled_dot_product_attention(*(one[:, a:b] for one in flat), is_causal=True)
        for a, b in itertools.pairwise(bounds)
    ]
    return torch.cat(parts, 1).transpose(0, 1).reshape(shape).contiguous()


# Without a GPU it falls back to this backend, which cannot keep documents apart.
backend.TorchAttentionBackend.forward = attention


def configured(name, settings):
    """The variables of the shipped example, once the settings are pasted and the edits made."""
    tokenizer = data.TokenizerConfig.gpt2()
    foreign = data.NumpyPaddedFSLDatasetConfig(paths=["c4"], sequence_length=8, tokenizer=tokenizer)
    evaluator = LMEvaluatorCallbackConfig(foreign, eval_on_finish=True)
    trainer = TrainerConfig(save_folder=name, no_checkpoints=True, max_duration=Duration.epochs(1))
    if 'Remove its callback "lm_evaluator"' not in settings:
        trainer = trainer.with_callback("lm_evaluator", evaluator)
    model = TransformerConfig.llama_like(
        d_model=16, vocab_size=tokenizer.padded_vocab_size(), n_layers=2, n_heads=2, init_std=0.5
    )
    example = {
        "tokenizer_config": tokenizer,
        "model_config": model,
        "data_loader_config": data.NumpyDataLoaderConfig(global_batch_size=256 * 1024, seed=0),
        "train_module_config": TransformerTrainModuleConfig(
            rank_microbatch_size=16 * 1024, max_sequence_length=2048, optim=AdamWConfig(lr=0.0)
        ),
        "trainer_config": trainer,
    }
    exec(settings, example)
    assert model.block.sequence_mixer.backend == "flash_2"
    return example


def trained(name, settings, alone):
    example = configured(name, settings)
    module_config, loader_config = example["train_module_config"], example["data_loader_config"]
    length = module_config.max_sequence_length
    assert not module_config.rank_microbatch_size % length
    assert not loader_config.global_batch_size % module_config.rank_microbatch_size
    # The loader drops an epoch's last batch unless it is full.
    module_config.rank_microbatch_size = loader_config.global_batch_size = length
    model = example["model_config"].build(init_device="meta")
    module = module_config.build(model)
    loader = loader_config.build(example["dataset_config"].build())
    seen = {"train": [], "validation": []}

    def record(model, args, given, output):
        lengths = given.get("doc_lens")
        seen["train" if model.training else "validation"].append(
            {
                "ids": args[0][0].tolist(),
                "targets": given["labels"][0].tolist(),
                "lengths": None if lengths is None else lengths[0].tolist(),
                "loss": output.ce_loss.sum().item() * float(given.get("loss_div_factor", 1)),
            }
        )

    hook = model.register_forward_hook(record, with_kwargs=True)
    example["trainer_config"].build(module, loader).fit()
    hook.remove()
    del seen["train"][0]  # the Trainer begins with a dry run on random ids
    with torch.no_grad():
        seen["loss_alone"] = sum(
            functional.cross_entropy(
                model(torch.tensor([ids]))[0, :-1], torch.tensor(labels[1:]), reduction="sum"
            ).item()
            for ids, labels in alone
        )
    return seen


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["OLMO_DATA_PREP_WORKERS"] = "1"
    request = json.loads(Path("request.json").read_text())
    results = {name: trained(name, **case) for name, case in request.items()}
    Path("result.json").write_text(json.dumps(results))
