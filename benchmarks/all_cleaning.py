"""What the cleaning steps add to `lm_corpus`, each alone and all together."""

import itertools

from benchmarks.corpus import GPT2, real_data
from benchmarks.decontamination import FILES
from benchmarks.dedup import SIZE, make_input, prose
from benchmarks.harness import Bench, Contestant, ours


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    data = bench.data(f"dedup-prose-{size:.0f}", lambda path: make_input(path, prose, size))
    job = ours("lm_corpus", "--input", data / "all", "--tokenizer", GPT2, "--format", "megatron")
    steps = {
        "quality": ["--quality", "gopher"],
        "decontamination": ["--decontaminate", *map(real_data, FILES)],
        "near duplicates": ["--dedup", "near"],
    }
    bench.race(
        f"{size / 1e6:,.0f} MB of prose to Megatron",
        Contestant("no cleaning", job),
        *(Contestant(name, [*job, *flags]) for name, flags in steps.items()),
        Contestant("all three", [*job, *itertools.chain(*steps.values())]),
    )
