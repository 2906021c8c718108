"""JSON Lines to token ids with other tools: METHOD FOLDER TOKENIZER END_TOKEN OUTPUT."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each of the two processes has one core


def with_datatrove(folder: str, name: str, end: str, output: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    writer = MegatronDocumentTokenizer(output, None, name, end, batch_size=16)
    steps = [JsonlReader(folder, add_file_path=False), writer]
    LocalPipelineExecutor(steps, 2, 2, logging_dir=f"{output}/logs", start_method="fork").run()


def with_datasets(folder: str, name: str, end: str, output: str) -> None:
    """Calls the tokenizers library directly, without offsets, and stops at its Arrow cache."""
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    end_id = tokenizer.token_to_id(end)

    def encode(texts: list[str]) -> dict[str, list[np.ndarray]]:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {"input_ids": [np.array([*one.ids, end_id], np.uint16) for one in encodings]}

    files = sorted(map(str, Path(folder).iterdir()))
    texts = datasets.Dataset.from_json(files, cache_dir=f"{output}/cache", num_proc=2)
    options = {"input_columns": "text", "remove_columns": "text", "batch_size": 16}
    texts.map(encode, batched=True, num_proc=2, cache_file_name=f"{output}/ids.arrow", **options)


def with_tokenizers(folder: str, name: str, end: str, output: str) -> None:
    """The library alone, on a tokenizer.json, with a process for each file."""
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_encode_file, [(path, name, end, output) for path in Path(folder).iterdir()])


def _encode_file(path: Path, name: str, end: str, output: str) -> None:
    import orjson
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(name)
    end_id = tokenizer.token_to_id(end)
    dtype = np.uint16 if tokenizer.get_vocab_size() < 65_500 else np.int32  # as Megatron chooses
    with path.open("rb") as lines, open(f"{output}/{path.stem}.bin", "wb") as file:
        while texts := [orjson.loads(line)["text"] for line in itertools.islice(lines, 16)]:
            for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False):
                file.write(np.array([*one.ids, end_id], dtype))


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"](*sys.argv[2:])
