"""What the examples share: flags, raw data, running a job, and reporting the loss."""

import argparse
import json
import random
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

GPT2 = "openai-community/gpt2"
_PEOPLE = ("the baker", "a sailor", "the mayor", "a child", "the doctor", "a painter")
_PLACES = ("the harbour", "the market", "a garden", "the station", "a library", "the bridge")


def parse_flags(description: str | None, name: str, **more: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--input", help="your own raw data")
    parser.add_argument("--folder", type=Path, default=Path("out/examples", name))
    parser.add_argument("--steps", type=int, default=100)
    for flag, default in more.items():
        parser.add_argument(f"--{flag}", default=default)
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    return flags


def run_job(job: str, output: Path, **flags: object) -> Path:
    """In a process of its own, as on a real cluster. MindSpore could not share one with Beam."""
    words = [f"--{name}={value}" for name, value in flags.items()]
    line = [sys.executable, "-m", f"beam_jobs.{job}", f"--output={output}", "--overwrite", *words]
    subprocess.run(line, check=True)
    return output


def some_source_code() -> Path:
    return Path(sysconfig.get_path("stdlib"), "email", "*.py")


def made_up_records(path: Path, record: Callable[[int, str, str], dict[str, Any]]) -> Path:
    """`record` takes a number, somebody and somewhere."""
    choose = random.Random(0).choice
    records = (record(number, choose(_PEOPLE), choose(_PLACES)) for number in range(500))
    path.write_text("".join(json.dumps(one) + "\n" for one in records))
    return path


def report(losses: Iterable[float]) -> None:
    for step, loss in enumerate(losses, 1):
        print(f"step {step}: loss {loss:.3f}", flush=True)
