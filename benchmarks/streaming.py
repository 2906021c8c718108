"""One shuffled epoch straight from an object store, through a cache of a tenth of the data."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.corpus import GPT2
from benchmarks.harness import OUT, Bench, agree, ours, peer, run_once
from benchmarks.lm_corpus import large_corpus
from tests.support.folder_store import folder_store
from tests.support.seaweedfs import seaweedfs
from tests.support.servers import upload
from trainshards.storage.locations import use_stores
from trainshards.storage.s3 import S3

TOOLS = ["trainshards", "litdata"]
SHARES = ["one_of_4_hosts", "mixture", "mixture_on_one_of_4_hosts"]
ENVIRONMENT = {
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "any"),
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


def install_litdata(path: Path) -> None:
    """Beside our own PyTorch. It asks for torchvision, which brings CUDA and is not needed."""
    wanted = ["litdata==0.2.78", "obstore==0.12.1", "tifffile==2026.3.3"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", path]
    subprocess.run([*pip, *wanted], check=True)


def epoch(reader: str, endpoint: str, limit: int, folder: Path) -> dict[str, float]:
    data = "litdata" if reader == "litdata" else "trainshards"
    line = peer("stream_rows", reader, f"s3://bucket/{data}", limit, OUT)
    run_once(["env", f"AWS_ENDPOINT_URL={endpoint}", *line], folder)
    return json.loads((folder / "result").read_text())


def report(title: str, runs: list[list[dict[str, float]]]) -> None:
    print(
        f"\n### {title}\n\n| | First batch | Rows a second | Range | Ratio |\n" + "|---" * 5 + "|"
    )
    of_litdata = statistics.median(both[1]["rate"] for both in runs)
    for tool, own in zip(TOOLS, zip(*runs, strict=True), strict=True):
        first, rates = statistics.median(r["first"] for r in own), [r["rate"] for r in own]
        rate = statistics.median(rates)
        print(
            f"| {tool} | {first:.2f} s | {rate:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} "
            f"| {rate / of_litdata:.2f} |"
        )
    agree("both give the same rows", len({one["digest"] for both in runs for one in both}) == 1)


def run(bench: Bench) -> None:
    library = bench.data("litdata", install_litdata)
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join([str(library), os.getcwd()]))
    flags = ("--tokenizer", GPT2, "--seq_length", 2047, "--fit", "concat", "--format", "megatron")
    job = ours("lm_corpus", "--input", large_corpus(bench), *flags)
    shards = bench.data(f"rows-{bench.scale}", lambda path: run_once(job, path))
    rewrite = peer("stream_rows", "write_litdata", shards, 0, OUT)
    chunks = bench.data(f"rows-litdata-{bench.scale}", lambda path: run_once(rewrite, path))
    size = sum(path.stat().st_size for path in shards.rglob("*.bin"))
    store, output = bench.folder / "store", bench.output_of(0)
    shutil.rmtree(store, ignore_errors=True)
    (store / "plain").mkdir(parents=True)
    limit, folders = size // 10, dict(zip(TOOLS, (shards, chunks), strict=True))
    print(f"\n{size / 1e6:,.0f} MB in rows of 2,048 ids, and a cache of {limit / 1e6:,.0f} MB")
    for tool, folder in folders.items():
        (store / "plain" / tool).symlink_to(folder)
    with folder_store(store / "plain") as plain:

        def counted(reader: str) -> dict[str, float]:
            plain.sent.clear()
            return epoch(reader, plain.url, limit, output) | {"fetched": sum(plain.sent)}

        runs = [list(map(counted, TOOLS)) for _ in range(bench.runs)]
        report("From a server that only sends files", runs)
        print("\n| | Rows a second | Read | Fetched | Largest cache |\n" + "|---" * 5 + "|")
        for reader, one in zip(TOOLS + SHARES, [*runs[0], *map(counted, SHARES)], strict=True):
            sizes = " | ".join(
                f"{one[name] / 1e6:,.0f} MB" for name in ("read", "fetched", "cache")
            )
            print(f"| {reader} | {one['rate']:,.0f} | {sizes} |")
    with seaweedfs(store / "seaweedfs") as endpoint:
        use_stores(S3((("endpoint_url", endpoint),)))
        for tool, folder in folders.items():
            upload(folder, f"s3://bucket/{tool}")
        runs = [[epoch(tool, endpoint, limit, output) for tool in TOOLS] for _ in range(bench.runs)]
    shutil.rmtree(store)
    report("From SeaweedFS, which unzips its chunks on the same cores", runs)
