"""Has decon find the contaminated records: TRAINING EVALS OUTPUT [purify].

With `purify` it also writes the other records, which it always compresses.
"""

import os
import sys

import decon

training, evals, output, *purify = sys.argv[1:]
config = decon.Config(
    training,
    evals,
    f"{output}/reports",
    cleaned_output_dir=f"{output}/cleaned",
    purify=bool(purify),
    worker_threads=len(os.sched_getaffinity(0)),
)
decon.detect(config)
