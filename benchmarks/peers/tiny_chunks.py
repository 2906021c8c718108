"""The codegeex job with few rows to a chunk: ROWS [the job's flags]."""

import sys

from beam_jobs import codegeex

if __name__ == "__main__":
    codegeex._records_per_chunk = lambda _: int(sys.argv[1])
    codegeex.main(["--seq_length=7", *sys.argv[2:]])
