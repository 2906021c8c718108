"""What packing, appending and mixing cost, beside doing without."""

import json
import shlex
from pathlib import Path

import trainshards
from benchmarks.corpus import GPT2, real_data
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once
from benchmarks.lm_corpus import as_lines, make_corpus

SIZE = 200e6
FLAGS = ("--tokenizer", GPT2, "--format", "megatron")


def counts_of(folder: Path) -> dict[str, int]:
    return json.loads((folder / "manifest.json").read_text())["counts"]


def pack(bench: Bench, title: str, source: Path) -> None:
    plain = Contestant("documents", ours("lm_corpus", "--input", source, *FLAGS))
    packed = Contestant("--fit pack", [*plain.command, "--fit", "pack", "--seq_length", 2048])
    bench.race(title, plain, packed)
    counts = counts_of(packed.output)
    share = counts["tokens_padded"] / (counts["tokens_kept"] + counts["tokens_padded"])
    is_whole = counts["tokens_kept"] == counts_of(plain.output)["tokens_read"]
    agree(f"no token is lost, and {share:.3%} is padding", is_whole)


def in_files(folder: Path, source: Path, copies: int) -> None:
    """A hundredth of all lines is new, and one line shows the start-up.

    Each file begins with a line of its own, or the job would skip it as a copy.
    """
    lines = [line for path in sorted(source.iterdir()) for line in path.open()]
    (folder / "old").mkdir(parents=True)
    for number in range(copies * 10):
        own = as_lines([f"File {number}"]) + lines[number % 10 :: 10]
        (folder / f"old/{number}.jsonl").write_text("".join(own))
    (folder / "new.jsonl").write_text("".join(lines[:: 100 // copies]))
    (folder / "least.jsonl").write_text(lines[0])


def append(bench: Bench, source: Path) -> None:
    data = bench.data(
        f"distinct-weeks-{bench.scale}", lambda path: in_files(path, source, copies=10)
    )
    command = ours("lm_corpus", *FLAGS, "--input", data / "old")
    old = bench.data(f"old-weeks-{bench.scale}", lambda path: run_once(command, path))
    whole = Contestant("the whole run", [*command, data / "new.jsonl"])
    # Links stand in for a copy of the earlier output, whose files are never written to.
    script = f'cp -al {shlex.quote(str(old))}/. "$0" && exec "$@"'
    more = Contestant("--append", ["sh", "-c", script, OUT, *whole.command, "--append"])
    least = Contestant("start-up", ours("lm_corpus", *FLAGS, "--input", data / "least.jsonl"))
    bench.race("1% more than 100 files", whole, more, least)
    share = (more.median - least.median) / (whole.median - least.median)
    rows = {len(trainshards.open(one.output)) for one in (whole, more)}
    files = [*(data / "old").iterdir(), data / "new.jsonl"]
    lines = sum(path.read_bytes().count(b"\n") for path in files)
    agree(f"both have all rows, and beyond start-up it takes {share:.1%}", rows == {lines})


def mix(bench: Bench, source: Path) -> None:
    flags = ("--tokenizer", GPT2, "--format", "megatron,mindrecord", "--seq_length", 2048)

    def outputs(folder: Path) -> None:
        for name, files in {"both": "", "a": "0.jsonl", "b": "1.jsonl"}.items():
            # A batch costs a call for each shard, so both sides get two.
            shards = ("--num_shards", 1 if files else 2)
            run_once(ours("lm_corpus", "--input", source / files, *flags, *shards), folder / name)

    folder = bench.data(f"sources-{bench.scale}", outputs)
    for format in ("megatron", "mindrecord"):
        contestants = [
            Contestant(kind, peer("read_mixture", kind, format, folder, OUT), times_itself=True)
            for kind in ("plain", "mixture", "endless")
        ]
        bench.race(f"{format}, TrainSampler's batches of 32", *contestants)
        agree(
            "all read as many ids", len({(c.output / "ids").read_text() for c in contestants}) == 1
        )


def run(bench: Bench) -> None:
    size, sample = SIZE * bench.scale, real_data("text/c4_demo.jsonl").read_bytes()
    copies = round(100e6 * bench.scale / len(sample))
    prose = bench.data(f"c4-{copies}.jsonl", lambda path: path.write_bytes(sample * copies))
    code = bench.data(f"code-{size:.0f}", lambda path: make_corpus(path, size))
    pack(bench, f"{copies} copies of a sample of C4", prose)
    pack(bench, f"{size / 1e6:.0f} MB of code", code)
    append(bench, code)
    mix(bench, code)
