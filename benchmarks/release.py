"""Five jobs and three readers beside the last release, on the other benchmarks' inputs."""

import compileall
import subprocess
import sys
from pathlib import Path

from benchmarks import codegeex, dialog, lm_corpus, squad, tfrecord
from benchmarks.corpus import BERT, GPT2
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once
from tests.released.release import RELEASE, unpack_release
from trainshards.catalog.manifest import read_manifest

ON_DASK = ("--runner", "DaskRunner")


def jobs_on(bench: Bench) -> dict[str, list[object]]:
    def data(name: str, make, *sizes: int) -> Path:
        return bench.data("-".join([name, *map(str, sizes)]), lambda path: make(path, *sizes))

    def scaled(amount: float) -> int:
        return round(amount * bench.scale)

    arrays, lists = (codegeex.database_for(bench, kind) for kind in ("arrays", "lists"))
    code, less_code = (
        data("code", lm_corpus.make_corpus, scaled(lm_corpus.SIZE / n)) for n in (1, 4)
    )
    records = data("bert", tfrecord.make_files, scaled(500_000), 128)
    questions = data("squad", squad.make_files, max(squad.FAST_COPIES, scaled(squad.COPIES)))
    turns = data("dialog", dialog.make_files, scaled(dialog.COPIES))
    return {
        "The built-in sample": ours("codegeex"),
        "codegeex on arrays": ours("codegeex", "--input", arrays),
        "codegeex on arrays, shuffled": ours("codegeex", "--input", arrays, "--shuffle"),
        "codegeex on arrays, on Dask": ours("codegeex", "--input", arrays, *ON_DASK),
        "codegeex on lists": ours("codegeex", "--input", lists),
        "lm_corpus, GPT-2": lm_corpus.job_on(code, GPT2),
        "lm_corpus, GPT-2, on Dask": [*lm_corpus.job_on(code, GPT2), *ON_DASK],
        "lm_corpus, BERT": lm_corpus.job_on(less_code, BERT),
        "tfrecord": ours("tfrecord", "--input", records / "all"),
        "squad": ours(
            "squad", "--input", questions / "all.json", "--tokenizer", BERT, "--max_seq_length", 384
        ),
        "dialog": ours(
            "dialog", "--input", turns / "conversation-all.jsonl", "--tokenizer", dialog.T5
        ),
    }


def run(bench: Bench) -> None:
    def unpack(path: Path) -> None:
        path.mkdir()
        unpack_release(path)
        compileall.compile_dir(path, quiet=1)
        # The release is as fast as it can be only with its own loops compiled.
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=path, check=True)

    release = bench.data(f"release-{RELEASE}", unpack)

    def race(title: str, command: list[object], **options: bool) -> list[Path]:
        old = Contestant(
            "the last release", ["env", "-C", release, f"PYTHONPATH={release}", *command], **options
        )
        bench.race(title, old, new := Contestant("today", command, **options))
        return [old.output, new.output]

    for title, command in jobs_on(bench).items():
        old, new = (read_manifest(output) for output in race(title, command))
        agree(
            "both read the same number of records",
            old["counts"]["records_read"] == new["counts"]["records_read"],
        )
    flags = ("--format", "mindrecord,megatron,bin", "--limit", round(50_000 * bench.scale))
    command = ours("codegeex", "--input", codegeex.database_for(bench, "arrays"), *flags)
    rows = bench.data(
        f"rows-{RELEASE}-{bench.scale}",
        lambda path: run_once(["env", "-C", release, *command], path),
    )
    for format, method in (
        ("mindrecord", "our_batches"),
        ("megatron", "our_batches"),
        ("bin", "our_iterator"),
    ):
        outputs = race(
            f"Reading {format}",
            peer("read_rows", method, rows / format / "train", OUT),
            times_itself=True,
        )
        agree("both read the same ids", len({(one / "sum").read_text() for one in outputs}) == 1)
