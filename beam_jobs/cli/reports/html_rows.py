"""A decoded row as HTML. What is long is folded, and opens on a click without any script."""

import html
import re
from typing import Any

from beam_jobs.cli.console import printable
from beam_jobs.cli.reports.tables import BOUNDARY
from trainshards.core.display import plural

Span = dict[str, Any]

# The characters and lines that stay open at each end of a long span.
_OPEN_ENDS = {"masked": (200, 3), "string": (2000, 20)}
_USUAL_OPEN_END = (400, 5)
_FOLDED_CHARACTERS = 20_000
_LONGEST_WORD = 20
_OPEN_SEQUENCES = 2
_OPEN_SPANS = 4  # at each end of a sequence, which is two questions and their answers


def escaped(text: str) -> str:
    """Makes text safe to put between tags. All that comes from the data passes through here."""
    return html.escape(printable(text.replace("\t", "    ")))


def folded(label: str, body: str) -> str:
    """Hides HTML behind a label until that is clicked."""
    return f"<details><summary>{escaped(label)}</summary>{body}</details>"


def section(title: str, body: str) -> str:
    """Puts HTML into a box, under a title."""
    return f"<section><h3>{escaped(title)}</h3>{body}</section>\n"


def texts_html(sample: dict[str, Any]) -> str:
    """A row's texts under their columns' names. Two columns of tokens stand side by side."""
    blocks, decoded = [], 0
    for column, spans in sample["texts"].items():
        label = escaped(column)
        if column in sample["with_loss_mask"]:
            spans = [s | {"role": "trained"} if s["role"] == "plain" else s for s in spans]
        if tokens := _tokens(spans):
            decoded += 1
            label += f": {plural(tokens, 'token')}"
        if column in sample["with_loss_mask"]:
            label += f", {sum(s['tokens'] for s in spans if s['role'] == 'trained'):,} trained"
        blocks.append(f'<div><h4>{label}</h4><div class="text">{_row(spans)}</div></div>')
    return f'<div class="{"pair" if decoded == 2 else "single"}">{"".join(blocks)}</div>'


def _tokens(spans: list[Span]) -> int:
    return sum(span["tokens"] for span in spans if span["role"] != "padding")


def _row(spans: list[Span]) -> str:
    """Shows the first sequences of a pack and its padding, and folds the other sequences."""
    sequences: list[list[Span]] = [[]]
    padding = spans[-1:] if spans and spans[-1]["role"] == "padding" else []
    for span in spans[: len(spans) - len(padding)]:
        if span["role"] == "boundary":
            sequences.append([])
        sequences[-1].append(span)
    shown = "".join(map(_sequence, sequences[:_OPEN_SEQUENCES]))
    if others := sequences[_OPEN_SEQUENCES:]:
        shown += folded(plural(len(others), "more sequence"), "".join(map(_sequence, others)))
    return shown + "".join(map(_span, padding))


def _sequence(spans: list[Span]) -> str:
    """Folds the middle turns of a long conversation."""
    parts = [_span(span) for span in spans]
    middle = slice(_OPEN_SPANS, -_OPEN_SPANS)
    if len(spans[middle]) >= _OPEN_SPANS:
        label = plural(_tokens(spans[middle]), "more token")
        parts[middle] = [folded(label, "".join(parts[middle]))]
    return "".join(parts)


def _span(span: Span) -> str:
    """Folds the middle of a long span. Its ends show where training starts and stops."""
    if span["role"] == "boundary":
        return f'<span class="boundary">{BOUNDARY}</span>'
    if span["role"] == "padding":
        return f'<span class="padding">padding x {span["tokens"]:,}</span>'
    size = len(span["text"])
    start, stop = _middle(span)
    if start == stop:
        return _piece(span, 0, size)
    end = min(stop, start + _FOLDED_CHARACTERS)
    hidden = _piece(span, start, end) + (" [...] " if end < stop else "")
    fold = folded(plural(stop - start, "more character"), hidden)
    return _piece(span, 0, start) + fold + _piece(span, stop, size)


def _middle(span: Span) -> tuple[int, int]:
    """The range of a span's text to fold, which is empty if folding would save little."""
    text = span["text"]
    characters, lines = _OPEN_ENDS.get(span["role"], _USUAL_OPEN_END)
    start = len("".join(text[:characters].splitlines(keepends=True)[:lines]))
    stop = len(text) - len("".join(text[-characters:].splitlines(keepends=True)[-lines:]))
    start, stop = _between_words(text, start), _between_words(text, stop)
    for first, end in span["special_tokens"]:  # none is cut in two
        if first < start < end:
            start = end
        if first < stop < end:
            stop = first
    is_long = stop - start > characters or text.count("\n", start, stop) > lines
    return (start, stop) if is_long else (0, 0)


def _between_words(text: str, place: int) -> int:
    """Moves a cut on to the start of a word, if one is near."""
    gap = re.search(r"\s", text[max(0, place - 1) : place + _LONGEST_WORD])
    return place + gap.start() if gap else place


def _piece(span: Span, start: int, stop: int) -> str:
    """A range of a span's text, with its special tokens boxed and its line ends marked."""
    text, parts = span["text"], []
    for first, end in span["special_tokens"]:
        if start <= first and end <= stop:
            parts += [escaped(text[start:first]), f"<kbd>{escaped(text[first:end])}</kbd>"]
            start = end
    parts.append(escaped(text[start:stop]))
    body = "".join(parts).replace("\n", '<span class="newline"></span>\n')
    return f'<span class="{span["role"]}">{body}</span>'
