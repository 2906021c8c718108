"""Parses and validates each command line as Megatron-LM does, and gives what its model gets."""

import json
import sys
from pathlib import Path

import megatron_on_a_cpu  # noqa: F401

# isort: split
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training.argument_utils import gpt_data_config_from_args
from megatron.training.arguments import parse_args, validate_args
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler


def samples_of(words, count):
    sys.argv[1:] = words
    args = validate_args(parse_args())
    data = gpt_data_config_from_args(args)
    data.finalize()
    data.bind_tokenizer(build_tokenizer(args))
    kind, config, _ = data.builder_inputs()
    splits = BlendedMegatronDatasetBuilder(kind, [count, count, 0], lambda: True, config).build()
    names = "tokens", "labels", "loss_mask", "position_ids"
    return [
        [{name: split[n][name].tolist() for name in names} for n in range(count if split else 0)]
        for split in splits[:2]
    ]


def outcome_of(words, count):
    try:
        return samples_of(words, count)
    except (AssertionError, ValueError) as error:
        return str(error) or type(error).__name__


torch.distributed.get_rank = lambda *_: 0  # a blend asks, even where there is one process
request = json.loads(Path("request.json").read_text())
result = {name: outcome_of(words, request["samples"]) for name, words in request["lines"].items()}
result["batches"] = [
    list(MegatronPretrainingSampler(request["samples"], 0, 2, rank, 3)) for rank in range(3)
]
Path("result.json").write_text(json.dumps(result))
