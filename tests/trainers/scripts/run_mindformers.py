"""Pastes printed settings into MindFormers' shipped examples, and records what reaches the model.

The current models need Ascend's kernels, so their inputs are recorded, and bound to the arguments
of Qwen3. The legacy models are tiny and random, and run as far as their loss.
"""

import importlib.abc
import importlib.machinery
import inspect
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import yaml


class AscendOnly(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """MindFormers imports hyper_parallel at once, and uses it only across devices."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "hyper_parallel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, AscendOnly())
# GPTDataset compiles its helpers with whichever python3 is on the path.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

import mindformers  # noqa: E402
import mindspore as ms  # noqa: E402
from mindformers.core.context.build_context import (  # noqa: E402
    Context,
    MFContextOperator,
    build_context,
)
from mindformers.dataset import check_dataset_config  # noqa: E402
from mindformers.models import build_network  # noqa: E402
from mindformers.models.glm2 import glm2_modules, glm2_transformer  # noqa: E402
from mindformers.models.llama import llama_layer  # noqa: E402
from mindformers.models.qwen3 import modeling_qwen3_train  # noqa: E402
from mindformers.modules.layers import RotaryEmbedding  # noqa: E402
from mindformers.pynative.config import TrainConfig  # noqa: E402
from mindformers.pynative.trainer.utils import _build_dataset  # noqa: E402
from mindformers.trainer.base_trainer import BaseTrainer  # noqa: E402

EXAMPLES = Path(mindformers.__file__).parents[1] / "configs"
ONE_CPU = {
    "use_parallel": False,
    "context": {"mode": 1, "device_target": "CPU"},
    "parallel_config": {"data_parallel": 1, "pipeline_stage": 1, "use_seq_parallel": False},
    "recompute_config": {"recompute": False},
    "train_dataset": {"num_parallel_workers": 1},
}


def merge(config, settings):
    for key, value in settings.items():
        if isinstance(value, dict):
            merge(config.setdefault(key, {}), value)
        else:
            config[key] = value


def pasted(case):
    """Does to the example what the settings' comments say. Gives the path of the result."""
    config, text = yaml.safe_load((EXAMPLES / case["example"]).read_text()), case["settings"]
    merge(config, case["before"])
    for section, key in re.findall(r"^# Remove all of the example's (\w+)\.(\w+)", text, re.M):
        del config[section][key]
    merge(config, yaml.safe_load(text))
    if "dataset_strategy" in config.get("parallel", {}):
        strategy = re.search(r"dataset_strategy.* to (\[\[.*\]\])", text)[1]
        config["parallel"]["dataset_strategy"] = yaml.safe_load(strategy.replace("*dp", "1"))
    merge(config, ONE_CPU if "context" in config else {"train_dataset": ONE_CPU["train_dataset"]})
    Path("pasted.yaml").write_text(yaml.safe_dump(config))
    return "pasted.yaml"


def lists_of(batch):
    return {name: values.asnumpy().tolist() for name, values in batch.items()}


def mode_1(case):
    config = TrainConfig.load_from_yaml(pasted(case))
    config.parallelism.data_parallel = 1
    size = config.training.local_batch_size
    dataset = _build_dataset(config.train_dataset, config.parallelism, size)
    return {
        "batches": list(map(lists_of, dataset.create_dict_iterator(num_epochs=1))),
        "seq_length": config.model.seq_length,
        "reads_ends": config.model.use_eod_attn_mask_compression,
    }


def prepared(case):
    """Takes the first steps of `training_process`. Gives the config, arguments and batches."""
    config = mindformers.MindFormerConfig(pasted(case))
    Context.reset_instance()
    MFContextOperator.reset_instance()  # it would keep an earlier case's use_legacy
    ms.reset_auto_parallel_context()
    # MindSpore sets the affinity once in a process, and the trainer only logs the address.
    with mock.patch("mindspore.runtime.set_cpu_affinity"), mock.patch("socket.gethostbyname"):
        build_context(config)
        trainer = BaseTrainer()
    config = trainer._train_dataset_preprocess(config)
    arguments = config.train_dataset.pop("construct_args_key")
    check_dataset_config(trainer.set_config(config, is_full_config=True))
    dataset = trainer._train_dataset_postprocess(trainer.create_train_dataset(), config)
    return config, arguments, list(dataset.create_tuple_iterator(num_epochs=1))


def current(case):
    config, arguments, batches = prepared(case)
    signature = inspect.signature(modeling_qwen3_train.TrainingQwen3ForCausalLM.construct)
    seen, size = [], config.runner_config.mini_batch_size

    def model(**given):
        signature.bind(None, **given)
        seen.append(lists_of(given))

    network = BaseTrainer.warp_data_order_with_tool_cells(model, arguments)
    for batch in batches:
        # One entry for each column, with a number for each of its axes.
        assert list(map(len, config.parallel.dataset_strategy)) == [one.ndim for one in batch]
        for first in range(0, len(batch[0]), size):  # as gradients are accumulated
            network(*(column[first : first + size] for column in batch))
    return {
        "batches": seen,
        "seq_length": config.model.model_config.seq_length,
        "reads_ends": config.model.model_config.use_eod_attn_mask_compression,
    }


def legacy(case):
    config, arguments, batches = prepared(case)
    config.model.model_config.parallel_config = config.parallel_config
    model = build_network(config.model)
    for _, cell in model.cells_and_names():
        if isinstance(cell, glm2_transformer.CoreAttention):
            # Without flash attention, GLM multiplies its own uint8 mask by -10000, which overflows.
            cell.mul_mask = lambda mask, factor: mask.astype(ms.float32) * factor
    chance = np.random.default_rng(0)
    for weight in model.trainable_params():
        weight.set_data(ms.Tensor(chance.normal(0, 0.5, weight.shape), weight.dtype))
    network = BaseTrainer.warp_data_order_with_tool_cells(model, arguments).set_train()
    backbone = model.transformer if hasattr(model, "transformer") else model.model
    seen, losses = [], []
    for batch in batches:
        with (
            mock.patch.object(backbone, "construct", wraps=backbone.construct) as read,
            mock.patch.object(model.loss, "construct", wraps=model.loss.construct) as judged,
        ):
            try:
                losses.append(network(*batch).asnumpy().item())
            except (ValueError, RuntimeError) as error:
                return {"error": str(error)}
        ids = read.call_args.kwargs.get("input_ids", *read.call_args.args[:1])
        labels, mask = (one.reshape(ids.shape) for one in judged.call_args.args[1:3])
        seen.append(lists_of({"input_ids": ids, "labels": labels, "loss_mask": mask}))
        if read.call_args.kwargs.get("attention_mask") is not None:
            seen[-1]["attention_mask"] = read.call_args.kwargs["attention_mask"].tolist()
    model.set_train(False)
    length = config.model.model_config.seq_length
    alone = [loss_alone(model, length, *lesson) for lesson in case["lessons"]]
    return {"batches": seen, "losses": losses, "alone": alone}


def loss_alone(model, length, inputs, targets):
    """The summed loss of one sequence, from the model's logits and nothing else of MindFormers."""
    ids = ms.Tensor([inputs + [1] * (length - len(inputs))], ms.int32)
    logits = model(ids)[0].asnumpy().reshape(length, -1).astype(np.float64)
    return sum(
        np.log(np.exp(logits[place]).sum()) - logits[place, target]
        for place, target in enumerate(targets)
        if target != -100
    )


if __name__ == "__main__":
    # MindFormers' own plain RMSNorm then takes the place of Ascend's kernel.
    llama_layer.check_rmsnorm_big_kernel_valid = lambda: False
    glm2_modules.check_rmsnorm_big_kernel_valid = lambda: False
    glm2_modules.ChatGLM2RMSNorm.cast = staticmethod(ms.ops.cast)
    # On a CPU, BatchMatMul does not broadcast the rotation's matrix.
    RotaryEmbedding.rotate_half = lambda _, values, swap: ms.ops.matmul(values, swap)
    ways = {"current": current, "mode_1": mode_1, "legacy": legacy}
    cases = json.loads(Path("request.json").read_text())
    results = {name: ways[case["way"]](case) for name, case in cases.items()}
    Path("result.json").write_text(json.dumps(results))
