"""Shows how far a run is: a bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from beam_jobs.cli.console import as_duration, notify
from trainshards.sink.progress import ProgressReader

_FIRST_LOG_SECONDS = 10
_LOG_SECONDS = 60
_READING_AGAIN = "Reading again"


@dataclass
class Phase:
    """One phase of a run, such as reading or writing.

    `done` and `total` give its share, and may be bytes. `count` is shown, and is in `unit`.
    """

    name: str
    unit: str
    total: float
    done: float = 0
    count: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def share(self) -> float:
        """The share that is done, from 0 to 1. A phase with nothing to do is complete."""
        return min(1.0, self.done / self.total) if self.total >= 1 else 1.0

    def detail(self) -> str:
        """Gives the count and its rate, and the time left if the phase is under way."""
        elapsed = max(time.monotonic() - self.started, 1e-3)
        text = f"{self.count:,} {self.unit}, {self.count / elapsed:,.0f}/s"
        if 0 < self.share < 1:
            text += f", {as_duration(elapsed / self.share - elapsed)} left"
        return text


class Tracker:
    """Follows a run through its phases, by the workers' events. `file_bytes` is the input's size.

    Attributes:
        kept: The chunks, records and bytes that an earlier run staged, and the damaged chunks.
    """

    def __init__(self, reader: ProgressReader, file_bytes: int) -> None:
        self._reader = reader
        self._rows, self._file_bytes = 0, file_bytes
        self.kept: Counter[str] = Counter()
        self.phase = self._reading = Phase("Reading", "records", file_bytes)

    def update(self) -> Phase:
        """Takes in the new events. After reading come any merges, and then the writing.

        Deduplication first reads the input once more, and compares.
        """
        for event in self._reader.new_events():
            if event["event"] == "staged":
                self._reading.count += event["records"]
                self._reading.done += event["bytes"]
            elif event["event"] == "kept":
                self.kept.update({name: n for name, n in event.items() if name != "event"})
                self._reading.total -= event["bytes"]
            elif event["event"] == "compared":
                if self.phase is self._reading:
                    self.phase = Phase("Comparing", "tasks", event["tasks"])
                self.phase.done = self.phase.count = self.phase.count + 1
            elif event["event"] == "deduplicated":
                if self._reading.name != _READING_AGAIN:
                    self.phase = self._reading = Phase(_READING_AGAIN, "records", self._file_bytes)
                    self.kept.clear()
            elif event["event"] == "laid_out":
                self._rows = event["rows"]
                self.phase = Phase("Shuffling", "merges", event["merges"])
                if not event["merges"]:
                    self._start_writing()
            elif event["event"] == "merged":
                self.phase.done = self.phase.count = self.phase.count + 1
            else:
                if self.phase.unit != "rows":
                    self._start_writing()
                self.phase.done = self.phase.count = self.phase.count + event["rows"]
        return self.phase

    def _start_writing(self) -> None:
        self.phase = Phase("Writing", "rows", self._rows)


@contextmanager
def showing(tracker: Tracker | None) -> Iterator[Callable[[], None]]:
    """Yields the function that brings the display up to date."""
    if tracker is None:
        yield lambda: None
        return
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _log_lines(tracker)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = ("{task.description}", BarColumn(24), TaskProgressColumn(), "{task.fields[detail]}")
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task(tracker.phase.name, total=1, detail="")

        def tick() -> None:
            phase = tracker.update()
            bar.update(task, description=phase.name, completed=phase.share, detail=phase.detail())
            bar.refresh()

        yield tick


def _log_lines(tracker: Tracker) -> Callable[[], None]:
    due = time.monotonic() + _FIRST_LOG_SECONDS

    def tick() -> None:
        nonlocal due
        phase = tracker.update()
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_SECONDS
            notify(f"{phase.name}: {phase.share:.0%}, {phase.detail()}")

    return tick
