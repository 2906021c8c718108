"""Filters JSON Lines with datatrove's rules of quality: RULES FOLDER OUTPUT."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

FILTERS = {
    "gopher": [filters.GopherQualityFilter, filters.GopherRepetitionFilter],
    "fineweb": [filters.FineWebQualityFilter],
}

if __name__ == "__main__":
    rules, folder, output = sys.argv[1:]
    steps = [
        JsonlReader(folder, add_file_path=False),
        *(kind() for kind in FILTERS[rules]),
        JsonlWriter(output, compression=None),
    ]
    LocalPipelineExecutor(steps, 2, 2, logging_dir=f"{output}/logs", start_method="fork").run()
