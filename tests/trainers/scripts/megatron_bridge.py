"""Runs each text of settings on a recipe's data set, and gives the batches that the model gets."""

import ast
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import megatron_on_a_cpu  # noqa: F401

# These packages import every model and its GPU libraries, so they are left empty.
ROOT = Path(importlib.util.find_spec("megatron.bridge").origin).parent
for name in ("", ".data", ".data.builders", ".training", ".utils"):
    package = sys.modules[f"megatron.bridge{name}"] = ModuleType(f"megatron.bridge{name}")
    package.__path__ = [str(ROOT.joinpath(*name.split(".")))]

from megatron.bridge.data.builders import gpt_sft  # noqa: E402


def recipes_dataset():
    """Runs only the functions for it, since their module also imports the trainer."""
    module = ast.parse((ROOT / "recipes/utils/dataset_utils.py").read_text())
    wanted = "_text_hf_dataset_config", "default_squad_config"
    module.body = [node for node in module.body if getattr(node, "name", None) in wanted]
    names = dict(vars(gpt_sft))
    exec(compile(module, "dataset_utils.py", "exec"), names)
    return names["default_squad_config"](seq_length=2048, enable_offline_packing=True)


def batches_of(settings, eos_id):
    cfg = SimpleNamespace(
        model=SimpleNamespace(), train=SimpleNamespace(), dataset=recipes_dataset()
    )
    exec(settings, {"cfg": cfg})
    cfg.dataset.finalize()
    splits = gpt_sft.GPTSFTDatasetBuilder(
        cfg.dataset, SimpleNamespace(eos_id=eos_id, _tokenizer=None)
    ).build()
    batches = [
        [split.collate_fn([split[n]]) for n in range(len(split))] if split else []
        for split in splits[:2]
    ]
    return [
        [
            {
                name: value[0].tolist()
                for name, value in batch.items()
                if getattr(value, "ndim", 0) == 2
            }
            for batch in split
        ]
        for split in batches
    ]


request = json.loads(Path("request.json").read_text())
result = {name: batches_of(text, request["eos_id"]) for name, text in request["settings"].items()}
Path("result.json").write_text(json.dumps(result))
