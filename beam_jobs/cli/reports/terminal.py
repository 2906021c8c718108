"""A description for a terminal."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from beam_jobs.cli.console import printable
from beam_jobs.cli.notices import note_line, notes_in, warning_block
from beam_jobs.cli.reports.tables import (
    BOUNDARY,
    Description,
    bin_label,
    histograms_of,
    legend_of,
    overview_of,
    rejects_of,
    settings_of,
    tables_of,
)
from beam_jobs.cli.summary import warnings_of

_MARKS = {
    "plain": "{text}",
    "string": "{text}",
    "masked": "‹{text}›",
    "answer": "⟦{text}⟧",
    "padding": "[padding x {tokens:,}]",
    "boundary": f"\n    [{BOUNDARY}] ",
}
_STYLES = {"masked": "dim", "answer": "black on yellow", "padding": "cyan", "boundary": "cyan"}
_BAR_WIDTH, _SPAN_CHARACTERS, _STRING_CHARACTERS = 40, 400, 4000


def as_text(description: Description) -> Text:
    """Goes from the routine to the rows and the problems, since a terminal shows the end.

    Masked text and answers have brackets and colour. A long span loses its middle.
    """
    lines: list[str | Text] = [description["path"]]
    tables = {"Output": overview_of(description), "Settings": settings_of(description)}
    for title, table in (tables | tables_of(description)).items():
        if table:
            lines += ["", title, *_aligned(table)]
    for name, split in description["splits"].items():
        for title, figures, histogram in histograms_of(name, split):
            lines += ["", title, *(f"  {line}" for line in figures), *_aligned(_bars(histogram))]
    if notes := notes_in(description.get("notices", [])):
        lines += ["", *map(note_line, notes)]
    for name, split in description["splits"].items():
        for sample in split["samples"]:
            texts = {
                column: Text().join(map(_marked, spans))
                for column, spans in sample["texts"].items()
            }
            lines += ["", f"Row {sample['row']:,} of {name}", *_aligned(texts | sample["values"])]
    if legend := legend_of(description):
        marks = (
            _marked({"role": role, "text": text, "tokens": 0}) for role, text in legend.items()
        )
        lines += ["", Text("  ").join(marks)]
    headline, reasons = rejects_of(description)
    if reasons:
        lines += ["", headline, *(f"  {reason}" for reason in reasons)]
    if warnings := warnings_of(description):
        lines.append(warning_block(warnings))
    return Text("\n").join(map(_escaped, lines))


def _escaped(text: str | Text) -> Text:
    return Text(printable(text)) if isinstance(text, str) else text


def _aligned(table: Mapping[str, str | Text]) -> Iterator[Text]:
    width = max(map(len, table), default=0)
    return (_escaped(f"  {label:{width}}  ") + _escaped(text) for label, text in table.items())


def _bars(histogram: list[dict[str, int]]) -> dict[str, str]:
    most = max(entry["rows"] for entry in histogram)
    return {bin_label(entry): _bar(entry["rows"], most) for entry in histogram}


def _bar(rows: int, most: int) -> str:
    return f"{'#' * math.ceil(_BAR_WIDTH * rows / most)} {rows:,}".lstrip()


def _marked(span: dict[str, Any]) -> Text:
    text = span["text"].replace("\n", "\\n").replace("\t", "\\t")
    most = _STRING_CHARACTERS if span["role"] == "string" else _SPAN_CHARACTERS
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    marked = _MARKS[span["role"]].format(text=printable(text), tokens=span["tokens"])
    return Text(marked, _STYLES.get(span["role"], ""))
