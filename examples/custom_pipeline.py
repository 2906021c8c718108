"""Read, clean, filter, tokenize, pack and write, with all that a built-in job has."""

from dataclasses import dataclass

import apache_beam as beam

import beam_jobs
from transforms import FilterRows, FitToSeqLen, MapRows, ReadDocuments, Tokenize, WriteToShards


@dataclass(frozen=True)
class Options:
    """Packs the good pages of a crawl: JSON Lines with `text` and `score`."""

    input: str
    output: str = "out/custom"
    min_score: float = 0.5
    seq_length: int = 1024


def clean(row: dict) -> dict:
    return row | {"text": " ".join(row["text"].split())}


def pipeline(p: beam.Pipeline, options: Options) -> beam.PCollection:
    min_score = options.min_score
    return (
        p
        | ReadDocuments(options.input, keep=["score"], full_chunks=True)
        | MapRows(clean)
        | "good" >> FilterRows(lambda row: (row["score"] or 0) >= min_score)
        | Tokenize("openai-community/gpt2")
        | FitToSeqLen(options.seq_length + 1, eod_id=50256, method="pack")
        | WriteToShards(options.output, "mindrecord,megatron")
    )


if __name__ == "__main__":
    beam_jobs.run(pipeline, options=Options)
