"""What the cleaning steps add to `lm_corpus`, each alone and all together."""

import itertools

from benchmarks.corpus import GPT2, real_data
from benchmarks.decontamination import FILES
from benchmarks.dedup import inputs
from benchmarks.harness import Bench, Contestant, ours


def run(bench: Bench) -> None:
    steps = {
        "quality": ["--quality", "gopher"],
        "decontamination": ["--decontaminate", *map(real_data, FILES)],
        "near duplicates": ["--dedup", "near"],
    }
    for title, data in inputs(bench):
        job = ours("lm_corpus", "--input", data / "all", "--tokenizer", GPT2, "--for", "megatron")
        bench.race(
            f"{title} to Megatron",
            Contestant("no cleaning", job),
            *(Contestant(name, [*job, *flags]) for name, flags in steps.items()),
            Contestant("all three", [*job, *itertools.chain(*steps.values())]),
        )
