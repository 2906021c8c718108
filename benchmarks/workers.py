"""How the time beyond start-up falls with the number of workers, up to this machine's cores."""

import os
from collections.abc import Sequence

from benchmarks.codegeex import database_for
from benchmarks.corpus import GPT2
from benchmarks.harness import Bench, Contestant, ours
from benchmarks.lm_corpus import large_corpus


def race(bench: Bench, title: str, command: Sequence[object]) -> None:
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    jobs = [Contestant(f"{n} workers", [*command, "--direct_num_workers", n]) for n in counts]
    least = Contestant("start-up", [*command, "--limit", 1])
    bench.race(title, *jobs, least)
    for count, job in zip(counts[1:], jobs[1:], strict=True):
        gain = (jobs[0].median - least.median) / (job.median - least.median)
        serial = (count / gain - 1) / (count - 1)  # by Amdahl's law
        print(f"{count} workers are {gain:.2f} times one, as if {serial:.0%} were serial.")


def run(bench: Bench) -> None:
    race(bench, "codegeex", ours("codegeex", "--code_data", database_for(bench, "arrays")))
    corpus = ours("lm_corpus", "--input", large_corpus(bench), "--tokenizer", GPT2)
    race(bench, "lm_corpus to Megatron", [*corpus, "--format", "megatron"])
    race(bench, "lm_corpus to nanoGPT's one file", [*corpus, "--for", "nanogpt"])
