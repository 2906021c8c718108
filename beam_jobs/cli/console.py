"""Prints for people. Paths and reasons come from the input, so they are shown as plain text."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from trainshards.core.display import one_line

if TYPE_CHECKING:
    from rich.text import Text

WARNING = "Warning: "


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


def show_warnings(warnings: Sequence[str]) -> None:
    """Prints the block of warnings, if there are any."""
    if warnings:
        show_styled(warning_block(warnings))
