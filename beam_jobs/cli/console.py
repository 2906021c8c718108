"""Prints for people. Paths and reasons come from the input, so they are shown as plain text."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

from trainshards.core.display import as_size as as_size
from trainshards.core.display import one_line
from trainshards.core.display import plural as plural

if TYPE_CHECKING:
    from rich.text import Text

_MOST_COUNTERS = 10


def printable(text: str) -> str:
    """Escapes the characters that could control a terminal or reorder text. Newlines stay."""
    return "\n".join(map(one_line, text.split("\n")))


def show(text: str) -> None:
    """Prints a result, to standard output."""
    _write(printable(text), sys.stdout)


def show_styled(text: "Text") -> None:
    """Like `show`, with colours in a terminal. The text must be printable already."""
    from rich.console import Console

    console = Console(soft_wrap=True)
    with console.capture() as rendered:
        console.print(text, end="")
    _write(rendered.get(), sys.stdout)


def notify(text: str) -> None:
    """Prints progress, a notice or an error, to standard error."""
    _write(printable(text), sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    # A closed pipe or a full log must not fail a job.
    with suppress(OSError):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


def as_duration(seconds: float) -> str:
    """Gives at most two units, as in `4.2 s`, `3 min 5 s` and `2 h 10 min`."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def source_summaries(sources: dict[str, dict[str, int]]) -> dict[str, str]:
    """Words what a mixture took from each source, and how often it went through it."""
    # Only a mixture of conversations counts records and trained tokens.
    nouns = {
        "records": "record",
        "rows": "row",
        "tokens": "token",
        "tokens_trained": "trained token",
    }
    totals = {name: sum(own.get(name, 0) for own in sources.values()) for name in nouns}
    summaries = {}
    for path, own in sources.items():
        shares = [
            f"{plural(own[name], noun)} ({own[name] / max(1, totals[name]):.1%})"
            for name, noun in nouns.items()
            if name in own
        ]
        passes = own["rows"] / own["rows_in_source"]
        summaries[path] = f"{', '.join(shares)}, read {passes:.2f} times"
    return summaries


def part_summary(part: Any) -> str:
    """Words what one run added to an output."""
    counts, files = part["counts"], (part["input"] or {}).get("file_count", 0)
    read = f"{plural(counts['records_read'], 'record')} in {plural(files, 'file')}"
    return f"{plural(counts['rows_written'], 'row')} from {read}"


def step_summary(counts: dict[str, int]) -> str:
    """Says what a user's step filtered and rejected, and gives the largest of its own counters."""
    from trainshards.ops.step import JOBS_COUNTS

    records, rows = counts["records_filtered"], counts.get("rows_filtered")
    filtered = f"{records:,}" if rows in (None, records) else f"{plural(rows, 'row')}"
    summary = f"{filtered} filtered, {counts.get('records_rejected', 0):,} rejected"
    own = sorted(counts.keys() - set(JOBS_COUNTS), key=lambda name: (-counts[name], name))
    shown = [f"{name} {counts[name]:,}" for name in own[:_MOST_COUNTERS]]
    if len(own) > _MOST_COUNTERS:
        shown.append(f"and {len(own) - _MOST_COUNTERS:,} more in the manifest")
    return f"{summary}; {', '.join(shown)}" if own else summary


if TYPE_CHECKING:
    from rich.text import Text

WARNING = "Warning: "


def warnings_in(notices: Iterable[str]) -> list[str]:
    """The notices that are labelled as warnings, without that label."""
    return [notice.removeprefix(WARNING) for notice in notices if notice.startswith(WARNING)]


def notes_in(notices: Iterable[str]) -> list[str]:
    """The notices that are routine."""
    return [notice for notice in notices if not notice.startswith(WARNING)]


def note_line(note: str) -> str:
    """Labels a note, unless it begins with a blank line and so is a paragraph of its own."""
    return note if note.startswith("\n") else f"Note: {note}"


def warning_block(warnings: Iterable[str]) -> "Text":
    """A blank line and then the warnings, whose labels are coloured in a terminal."""
    from rich.text import Text

    block = Text()
    for warning in warnings:
        block.append("\n").append(WARNING, "bold red").append(printable(warning), "bold")
    return block
