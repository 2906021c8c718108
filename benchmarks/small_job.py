"""A small text job from start to end, beside the imports that it cannot do without."""

import sys

from benchmarks.corpus import GPT2
from benchmarks.harness import Bench, Contestant, ours, run_once
from benchmarks.lm_corpus import make_corpus


def run(bench: Bench) -> None:
    data = bench.data("small", lambda path: make_corpus(path, 1e6))
    job = ours("lm_corpus", "--input", data, "--tokenizer", GPT2, "--for", "megatron")
    run_once(job, bench.output_of(0))  # which fills the cache of tokenizers
    bench.race(
        "1 MB of code to Megatron",
        Contestant("beam-jobs", job),
        Contestant("importing Beam alone", [sys.executable, "-c", "import apache_beam"]),
    )
