"""Reading rows of 2,049 ids in one process. Imports are not timed; opening is."""

from benchmarks.codegeex import database_for
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once

RACES = {
    "MindRecord, shuffled batches of 32": ("mindrecord", "our_batches", "minddataset"),
    "Megatron, shuffled batches of 32": ("megatron", "our_batches", "megatron_core"),
    "bin, ordered batches of 8 by 512": ("bin", "our_iterator", "lora_bin_iterator"),
}


def run(bench: Bench) -> None:
    flags = ("--format", "mindrecord,megatron,bin", "--limit", round(50_000 * bench.scale))
    command = ours("codegeex", "--input", database_for(bench, "arrays"), *flags)
    rows = bench.data(f"padded-rows-{bench.scale}", lambda path: run_once(command, path))
    for title, (format, *methods) in RACES.items():
        folder = rows / format / "train"
        pair = [
            Contestant(name, peer("read_rows", name, folder, OUT), times_itself=True)
            for name in methods
        ]
        bench.race(title, *pair)
        agree(
            "both read the same ids", len({(one.output / "sum").read_text() for one in pair}) == 1
        )
