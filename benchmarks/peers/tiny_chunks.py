"""The codegeex job with few rows to a chunk, which logs each step's time: ROWS LOG [its flags]."""

import json
import sys
import time

from beam_jobs import codegeex, run
from transforms import base, reading, two_pass

STEPS = {
    "counting the portions, in the launcher": (base, "sample_portions"),
    "counting them again, on one worker": (reading, "sample_portions"),
    "adding up the groups, on all workers": (two_pass, "tally_group"),
    "laying out, on one worker": (two_pass, "lay_out"),
    "writing, on all workers": (two_pass, "write_shard"),
    "publishing, on one worker": (two_pass, "publish"),
    "removing what the sweep left, on one worker": (two_pass, "remove_staging"),
}


def logged(step, function, log):
    def call(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        with open(log, "a") as file:
            file.write(json.dumps([step, time.perf_counter() - started]) + "\n")
        return result

    return call


if __name__ == "__main__":
    rows, log, *flags = sys.argv[1:]
    codegeex._records_per_chunk = lambda _: int(rows)
    for step, (module, name) in STEPS.items():  # the workers are forked, and so have these too
        setattr(module, name, logged(step, getattr(module, name), log))
    flags = ["--seq_length=7", "--format=megatron", *flags]
    run(codegeex.pipeline, flags, options=codegeex.Options)
