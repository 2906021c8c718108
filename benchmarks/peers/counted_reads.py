"""The codegeex job, which logs the size of each read of staged rows: LOG [the job's flags]."""

import sys

from beam_jobs import codegeex, run
from trainshards import storage

read_range = storage.read_range


def counted(path, span):
    with open(sys.argv[1], "a") as log:
        print(len(span), file=log)
    return read_range(path, span)


if __name__ == "__main__":
    storage.read_range = counted  # the workers are forked, and so inherit it
    run(codegeex.pipeline, sys.argv[2:], options=codegeex.Options)
