"""Has decon find the contaminated records and write the others: TRAINING EVALS OUTPUT."""

import os
import sys

import decon

training, evals, output = sys.argv[1:]
config = decon.Config(
    training,
    evals,
    f"{output}/reports",
    cleaned_output_dir=f"{output}/cleaned",
    purify=True,
    worker_threads=len(os.sched_getaffinity(0)),
)
decon.detect(config)
