"""`lm_corpus` as a user's program, with a step of theirs: STEP INPUT TOKENIZER OUTPUT.

No step changes or drops a record, so that only the cost of calling it shows.
"""

import sys

import pyarrow.compute as pc

import beam_jobs
from transforms import FilterRows, MapRows, MapTables, ReadDocuments, Tokenize, WriteToMegatron

STEPS = {
    "none": ((), ()),
    "MapRows": ([MapRows(lambda row: {"text": row["text"]})], ()),
    "FilterRows": ([FilterRows(lambda row: len(row["text"]) > 0)], ()),
    "MapTables": ([MapTables(lambda t: t.filter(pc.greater(pc.binary_length(t["text"]), 0)))], ()),
    "MapRows on ids": ((), [MapRows(lambda row: {"input_ids": row["input_ids"]})]),
    "MapTables on ids": ((), [MapTables(lambda table: table)]),
}

if __name__ == "__main__":
    name, source, tokenizer, output = sys.argv[1:]

    def pipeline(p):
        rows, (before, after) = p | ReadDocuments(source), STEPS[name]
        for step in (*before, Tokenize(tokenizer, eod_id=50256), *after):
            rows |= step
        return rows | WriteToMegatron(output)

    beam_jobs.run(pipeline, argv=[])
