"""The method of Fengshen's DialogDataset, on transformers 5: FILE TOKENIZER OUTPUT."""

import os
import sys
from typing import Any

import datasets
import numpy as np
from transformers import AutoTokenizer

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each of the two processes has one core
MARKERS = ["[CTSTART]", "[CTEND]", "[SEP]", "[KNSTART]", "[KNEND]"]


def main(path: str, name: str, output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    ct_start, ct_end, _, kn_start, kn_end = tokenizer.convert_tokens_to_ids(MARKERS)

    def tokenize(row: dict[str, Any]) -> dict[str, np.ndarray]:
        turns = tokenizer(row["context"], return_attention_mask=False)["input_ids"]
        knowledge = tokenizer.encode(row["knowledge"], add_special_tokens=False)[:126]
        target = tokenizer.encode(row["target"], add_special_tokens=False)[:127]
        room = 508 - len(knowledge)
        context = [id for turn in turns for id in turn][-room:]
        types = [number % 2 for number, turn in enumerate(turns) for _ in turn][-room:]
        ids = [ct_start, *context, ct_end, kn_start, *knowledge, kn_end]
        return {
            "input_ids": np.array(ids, np.int32),
            "token_types": np.array([types[0], *types, 0, *[2] * (len(knowledge) + 2)], np.int32),
            "attention_mask": np.ones(len(ids), np.int8),
            "labels": np.array([*target, 1], np.int32),
        }

    rows = datasets.Dataset.from_json(path, cache_dir=f"{output}/cache")
    rows.map(
        tokenize,
        num_proc=2,
        remove_columns=rows.column_names,
        cache_file_name=f"{output}/rows.arrow",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
