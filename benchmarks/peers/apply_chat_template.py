"""`apply_chat_template` on batches, in 2 processes: FILE TOKENIZER TEMPLATE OUTPUT."""

import os
import sys

os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
from transformers import AutoTokenizer

if __name__ == "__main__":
    path, name, template, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    with open(template) as file:
        tokenizer.chat_template = file.read()

    def encode(conversations):
        found = tokenizer.apply_chat_template(
            conversations, return_dict=True, return_assistant_tokens_mask=True
        )
        labels = [
            [id if is_trained else -100 for id, is_trained in zip(ids, mask, strict=True)]
            for ids, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)
        ]
        return {"input_ids": found["input_ids"], "labels": labels}

    data = datasets.Dataset.from_json(path, cache_dir=f"{output}/cache")
    data = data.map(
        encode, input_columns="messages", remove_columns="messages", batched=True, num_proc=2
    )
    with open(f"{output}/files", "w") as file:
        file.write("\n".join(one["filename"] for one in data.cache_files))
