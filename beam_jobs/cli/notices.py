"""Tells an output's warnings from its routine notes, and sets the warnings apart in a terminal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from beam_jobs.cli.console import printable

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
