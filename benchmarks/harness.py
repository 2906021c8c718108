"""Runs whole processes in turn, and reports their times as ratios."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

OUT = object()  # stands for the contestant's output folder in a command


@dataclass
class Contestant:
    """`share` is the part of the data that it takes; its time is scaled up, but for `startup`.

    One that `times_itself` writes the seconds to the file `seconds` in its output folder.
    """

    name: str
    command: Sequence[object]
    share: float = 1
    startup: "Contestant | None" = None
    times_itself: bool = False
    output: Path = Path()
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        fixed = self.startup.median if self.startup else 0
        return fixed + (statistics.median(self.seconds) - fixed) / self.share


def ours(job: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"beam_jobs.{job}", "--output", OUT, *arguments]


def peer(name: str, *arguments: object, python: object = sys.executable) -> list[object]:
    return [python, Path(__file__).parent / "peers" / f"{name}.py", *arguments]


@dataclass(frozen=True)
class Bench:
    folder: Path
    runs: int
    scale: float

    def data(self, name: str, make: Callable[[Path], object]) -> Path:
        """Makes an input once, and keeps it for later runs."""
        path = self.folder / "data" / name
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            shutil.rmtree(partial, ignore_errors=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            make(partial)
            partial.rename(path)
        return path

    def peers_python(self) -> Path:
        """The peers want newer libraries than MindSpore allows, so they live apart."""

        def install(path: Path) -> None:
            subprocess.run([sys.executable, "-m", "venv", path], check=True)
            pip = [path / "bin/python", "-m", "pip", "install", "--quiet", "--requirement"]
            subprocess.run([*pip, Path(__file__).with_name("requirements.txt")], check=True)

        return self.data("peers", install) / "bin/python"

    def output_of(self, contestant_number: int) -> Path:
        return self.folder / "outputs" / str(contestant_number)

    def time_in_turn(self, *contestants: Contestant) -> None:
        """The last run's outputs stay, to be compared."""
        shutil.rmtree(self.folder / "outputs", ignore_errors=True)
        everyone = [*contestants, *(one.startup for one in contestants if one.startup)]
        for _ in range(self.runs):
            for number, contestant in enumerate(everyone):
                contestant.output = self.output_of(number)
                _time(contestant)

    def race(self, title: str, *contestants: Contestant) -> None:
        """Times the contestants, and prints their ratios to the first."""
        self.time_in_turn(*contestants)
        print(
            f"\n### {title}\n\n| | Median | Range | Ratio | Peak RssAnon |\n|---|---|---|---|---|"
        )
        for one in contestants:
            print(
                f"| {one.name} | {_shown(one.median)} s{' (scaled)' * (one.share != 1)} "
                f"| {_shown(min(one.seconds))} to {_shown(max(one.seconds))} "
                f"| {one.median / contestants[0].median:.2f} | {one.peak_bytes / 1e6:.0f} MB |",
                flush=True,
            )


def plain_copy(source: Path, bench: Bench) -> Contestant:
    """The limit, for the race's first contestant."""
    return Contestant("a plain copy", peer("plain_copy", source, bench.output_of(0), OUT))


def scaled(
    name: str, command: Callable[[Path], Sequence[object]], share: float, part: Path, least: Path
) -> Contestant:
    """A slow peer takes a `part` of the input, and the `least` input shows its start-up."""
    return Contestant(name, command(part), share, Contestant("start-up", command(least)))


def run_once(command: Sequence[object], output: Path) -> Path:
    _time(Contestant("a check", command, output=output))
    return output


def mindspore_digest(folder: Path) -> bytes:
    """Of the rows, as MindSpore reads them."""
    command = [str(word) for word in peer("mindrecord_digest", folder)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def agree(what: str, is_true: object) -> None:
    if not is_true:
        sys.exit(f"NOT TRUE: {what}")
    print(f"Checked: {what}.", flush=True)


def _shown(seconds: float) -> str:
    return f"{seconds:#.3g}".removesuffix(".") if seconds < 999 else f"{seconds:.0f}"


def _time(contestant: Contestant) -> None:
    shutil.rmtree(contestant.output, ignore_errors=True)
    contestant.output.mkdir(parents=True)
    command = [str(contestant.output if word is OUT else word) for word in contestant.command]
    os.sync()  # so that nobody pays for the writes of the one before
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        threading.Thread(target=_watch_memory, args=(process, contestant), daemon=True).start()
        status = process.wait()
        contestant.seconds.append(time.perf_counter() - started)
        if status:
            log.seek(0)
            sys.exit(f"{contestant.name} failed:\n{log.read()[-3000:].decode(errors='replace')}")
    if contestant.times_itself:
        contestant.seconds[-1] = float((contestant.output / "seconds").read_text())


def _watch_memory(process: subprocess.Popen[bytes], contestant: Contestant) -> None:
    while process.returncode is None:
        with suppress(OSError):
            contestant.peak_bytes = max(contestant.peak_bytes, *_private_bytes(process.pid))
        time.sleep(0.05)


def _private_bytes(pid: int) -> Iterator[int]:
    """Of a process and of each descendant."""
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    yield int(found[1]) * 1024 if found else 0
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from _private_bytes(int(child))
