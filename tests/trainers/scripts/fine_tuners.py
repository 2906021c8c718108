"""Trains with LLaMA-Factory or axolotl on each of some YAML files, and records what the model gets.

The learning rate is 0, so each loss is that of the model as it was saved.
"""

import importlib.machinery
import json
import sys
import types
from pathlib import Path

import torch


def stand_in(name, **content):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(content, __spec__=importlib.machinery.ModuleSpec(name, None))


def llamafactory_trainer():
    # It imports torchaudio for sound alone, and no wheel of that suits this PyTorch.
    stand_in("torchaudio")
    from llamafactory.train.tuner import run_exp

    def train(path):
        sys.argv = ["llamafactory-cli", path]
        run_exp()

    return train


def axolotl_trainer():
    from trl.trainer import utils

    # Its versions of two functions of TRL are Triton kernels.
    sys.modules["axolotl.monkeypatch.trainer.utils"] = utils
    # These serve only its reports and its quantized models.
    stand_in("wandb")
    stand_in("evaluate")
    stand_in("fastcore.parallel", parallel=None)
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets
    from axolotl.train import train as train_with

    def train(path):
        config = load_cfg(path)
        train_with(cfg=config, dataset_meta=load_datasets(cfg=config))

    return train


def described(given, result):
    """One batch. A mask of four dimensions becomes the first place that each token may see."""
    batch = {name: given.get(name) for name in ("input_ids", "labels", "position_ids")}
    mask = given.get("attention_mask")
    if mask is not None and mask.dim() == 4:
        batch["first_seen"] = (mask[:, 0] == 0).int().argmax(-1)
    batch["loss"] = result.loss
    if batch["labels"] is not None:
        scores = result.logits[:, :-1].transpose(1, 2)
        targets = batch["labels"][:, 1:]
        batch["total"] = torch.nn.functional.cross_entropy(scores, targets, reduction="sum")
    return {name: value.tolist() for name, value in batch.items() if value is not None}


def main():
    sys.modules["kernels"] = None  # the release beside the tests is too new for their transformers
    import transformers

    request = json.loads(Path("request.json").read_text())
    train = {"llamafactory": llamafactory_trainer, "axolotl": axolotl_trainer}[request["trainer"]]()
    results, seen = {}, {}

    def record(module, _, given, result):
        seen["train" if module.training else "validation"].append(described(given, result))

    def begin(trainer, *given, **named):
        model = next(m for m in trainer.model.modules() if type(m).__name__ == "LlamaForCausalLM")
        model.register_forward_hook(record, with_kwargs=True)
        ended = own_train(trainer, *given, **named)
        seen["log"] = trainer.state.log_history
        return ended

    own_train, transformers.Trainer.train = transformers.Trainer.train, begin
    for name, path in request["configs"].items():
        seen.update(train=[], validation=[])
        train(path)
        results[name] = dict(seen)
    Path("result.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
