"""SFTTrainer's own preparation of conversations: FILE TOKENIZER TEMPLATE MAX_LENGTH OUTPUT."""

import os
import sys

os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

if __name__ == "__main__":
    path, name, template, max_length, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    with open(template) as file:
        tokenizer.chat_template = file.read()
    data = datasets.Dataset.from_json(path, cache_dir=f"{output}/cache")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes))
    config = trl.SFTConfig(
        output,
        assistant_only_loss=True,
        packing=True,
        max_length=int(max_length),
        dataset_num_proc=2,
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    with open(f"{output}/files", "w") as file:
        file.write("\n".join(one["filename"] for one in trainer.train_dataset.cache_files))
