"""JSON Lines to ids and their lengths, a file at a time: FOLDER TOKENIZER END_ID OUTPUT.

The library reads and parses each file itself, on every core.
"""

import sys
from pathlib import Path

import gigatoken
import numpy as np
from huggingface_hub import hf_hub_download

if __name__ == "__main__":
    folder, name, end, output = sys.argv[1:]
    tokenizer = gigatoken.Tokenizer(hf_hub_download(name, "tokenizer.json", local_files_only=True))
    with open(f"{output}/ids.bin", "wb") as ids, open(f"{output}/lengths", "wb") as lengths:
        for path in sorted(Path(folder).iterdir()):
            rows = tokenizer.encode_files(gigatoken.JsonlFileSource([str(path)], field="text"))
            offsets = rows.layout.offsets.data
            values = rows.layout.content.data.astype(np.uint16)
            np.insert(values, offsets[1:], int(end)).tofile(ids)
            (np.diff(offsets) + 1).astype(np.int32).tofile(lengths)
