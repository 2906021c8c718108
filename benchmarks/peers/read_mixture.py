"""100,000 rows through TrainSampler, from one output or a mixture: KIND FORMAT FOLDER OUTPUT."""

import itertools
import sys
import time
from pathlib import Path

import pyarrow as pa

from trainshards import TrainSampler, mix
from trainshards import open as open_shards

ROWS, BATCH = 100_000, 32


def main(kind: str, format: str, folder: Path, output: Path) -> None:
    pa.array([0])  # Arrow imports pandas now, if that is installed, and imports are not timed
    started, options = time.perf_counter(), {"format": format, "columns": ["input_ids"]}
    if kind == "plain":
        rows = open_shards(folder / "both", **options)
    else:
        one, other = (open_shards(folder / name, **options) for name in "ab")
        rows = mix({one: 0.3, other: 0.7}, rows=10**12 if kind == "endless" else ROWS)
    epochs = itertools.chain.from_iterable(itertools.repeat(TrainSampler(rows, BATCH)))
    ids = sum(rows[batch]["input_ids"].size for batch in itertools.islice(epochs, ROWS // BATCH))
    (output / "seconds").write_text(str(time.perf_counter() - started))
    (output / "ids").write_text(str(ids))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(Path, sys.argv[3:]))
