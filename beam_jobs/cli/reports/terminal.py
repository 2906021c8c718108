"""A description for a terminal."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from beam_jobs.cli.console import note_line, notes_in, printable, warning_block
from beam_jobs.cli.reports import tables
from beam_jobs.cli.reports.tables import Bars, Description
from beam_jobs.cli.summary import funnel_lines, warnings_of
from trainshards.core.display import one_line

_MARKS = {
    "plain": "{text}",
    "string": "{text}",
    "masked": "‹{text}›",
    "answer": "⟦{text}⟧",
    "padding": "[padding x {tokens:,}]",
    "boundary": f"\n    [{tables.BOUNDARY}] ",
}
_STYLES = {"masked": "dim", "answer": "black on yellow", "padding": "cyan", "boundary": "cyan"}
_BAR_WIDTH, _SPAN_CHARACTERS, _STRING_CHARACTERS = 40, 400, 4000


def as_text(description: Description) -> Text:
    """Lays out a description, with the rows and the problems last, where a terminal shows them.

    Masked text and answers have brackets and colour. A long span loses its middle.
    """
    lines: list[str | Text] = [description["path"]]
    opening = {
        "Output": tables.overview_of(description),
        "Settings": tables.settings_of(description),
    }
    for title, table in (opening | tables.tables_of(description)).items():
        if table:
            lines += ["", title, *_aligned(table)]
    if funnel := description.get("funnel"):
        lines += ["", "Cleaning", *(one_line(f"  {line}") for line in funnel_lines(funnel))]
    if folders := description.get("cleaned_in"):
        lines += ["", tables.CLEANED_IN, *(f"  {one_line(folder)}" for folder in folders)]
    for title, figures, bars in tables.histograms_of(description):
        lines += ["", title, *(f"  {line}" for line in figures), *_aligned(_drawn(bars))]
    if notes := notes_in(description.get("notices", [])):
        lines += ["", *map(note_line, notes)]
    for title, sample in tables.samples_of(description):
        texts = {name: marked_text(spans) for name, spans in sample["texts"].items()}
        lines += ["", title, *_aligned(texts | sample["values"])]
    if legend := tables.legend_of(description):
        marks = ({"role": role, "text": text, "tokens": 0} for role, text in legend.items())
        lines += ["", Text("  ").join(map(_marked, marks))]
    headline, reasons = tables.rejects_of(description)
    if reasons:
        lines += ["", headline, *(f"  {reason}" for reason in reasons)]
    if warnings := warnings_of(description):
        lines.append(warning_block(warnings))
    return as_lines(lines)


def as_lines(lines: list[str | Text]) -> Text:
    """Joins lines for `show_styled`. It escapes the strings, and takes a Text to be printable."""
    return Text("\n").join(map(_escaped, lines))


def marked_text(spans: list[dict[str, Any]]) -> Text:
    """Writes the spans of a decoded text on one printable line, with their marks."""
    return Text().join(map(_marked, spans))


def row_as_text(texts: Mapping[str, list[dict[str, Any]]]) -> Text:
    """Lays out the texts of one row, each with its marks."""
    return Text("\n").join(_aligned({n: marked_text(own) for n, own in texts.items()}))


def _escaped(text: str | Text) -> Text:
    return Text(printable(text)) if isinstance(text, str) else text


def _aligned(table: Mapping[str, str | Text]) -> Iterator[Text]:
    width = max(map(len, table), default=0)
    return (_escaped(f"  {label:{width}}  ") + _escaped(text) for label, text in table.items())


def _drawn(bars: Bars) -> dict[str, str]:
    return {
        label: f"{'#' * math.ceil(_BAR_WIDTH * share)} {rows:,}".lstrip()
        for label, (rows, share) in bars.items()
    }


def _marked(span: dict[str, Any]) -> Text:
    text = span["text"].replace("\n", "\\n").replace("\t", "\\t")
    most = _STRING_CHARACTERS if span["role"] == "string" else _SPAN_CHARACTERS
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    marked = _MARKS[span["role"]].format(text=printable(text), tokens=span["tokens"])
    return Text(marked, _STYLES.get(span["role"], ""))
