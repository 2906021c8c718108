"""Workers tell the driver how far they are by appending to a file. Beam's metrics come late."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ProgressLog:
    path: Path | None = None

    def report(self, event: str, **numbers: Any) -> None:
        if self.path is not None:
            # A job must not fail for the sake of its progress bar.
            with suppress(OSError), open(self.path, "ab", buffering=0) as file:
                file.write(json.dumps({"event": event, **numbers}).encode() + b"\n")


class ProgressReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def new_events(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._position)
            for line in file:
                if line.endswith(b"\n"):
                    self._position += len(line)
                    with suppress(ValueError):  # a full disk can tear a line
                        yield json.loads(line)
