"""SQuAD training features with other tools: slow|fast FILE TOKENIZER OUTPUT."""

import bisect
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each of the two processes has one core


def slow(path: Path, name: str, output: Path) -> None:
    """Saves the tensors alone, and spares it the pickling of features and examples."""
    import torch
    from transformers.data.processors import squad

    tokenizer = AutoTokenizer.from_pretrained(name, use_fast=False)
    examples = squad.SquadV2Processor().get_train_examples(path.parent, path.name)
    options = {"return_dataset": "pt", "threads": 2, "tqdm_enabled": False}
    _, dataset = squad.squad_convert_examples_to_features(
        examples, tokenizer, 384, 128, 64, True, **options
    )
    torch.save(dataset.tensors[1:], output / "others.pt")
    np.save(output / "input_ids.npy", dataset.tensors[0].numpy())


def fast(path: Path, name: str, output: Path) -> None:
    """The recipe of transformers' run_qa, with binary searches in place of its loops."""
    import datasets

    tokenizer = AutoTokenizer.from_pretrained(name)
    options = {
        "truncation": "only_second",
        "max_length": 384,
        "stride": 128,
        "padding": "max_length",
    }

    def features(batch: dict[str, list[Any]], numbers: list[int]) -> dict[str, list[Any]]:
        rows = tokenizer(
            batch["question"], batch["context"], return_overflowing_tokens=True, **options
        )
        examples, spans = rows.pop("overflow_to_sample_mapping"), []
        for row, example in enumerate(examples):
            answers, span = batch["answers"][example], (0, 0)
            if answers["text"]:
                start = answers["answer_start"][0]
                end, offsets = start + len(answers["text"][0]), rows.encodings[row].offsets
                low, high = (
                    rows["token_type_ids"][row].index(1),
                    sum(rows["attention_mask"][row]) - 1,
                )
                if offsets[low][0] <= start and end <= offsets[high - 1][1]:
                    first = bisect.bisect(offsets, (start, sys.maxsize), low, high) - 1
                    span = first, bisect.bisect(offsets, (end,), low, high) - 1
            spans.append(span)
        starts, ends = map(list, zip(*spans, strict=True))
        return {
            **rows,
            "start_positions": starts,
            "end_positions": ends,
            "example": [numbers[e] for e in examples],
        }

    questions = datasets.Dataset.from_json(str(path), cache_dir=str(output / "cache"))
    questions.map(
        features,
        batched=True,
        with_indices=True,
        num_proc=2,
        remove_columns=questions.column_names,
        cache_file_name=str(output / "rows.arrow"),
    )


if __name__ == "__main__":
    {"slow": slow, "fast": fast}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
