"""A description as plain text."""

from collections.abc import Iterator
from typing import Any

from beam_jobs.cli.reports.tables import (
    LEGEND,
    Description,
    bin_label,
    histograms_of,
    tables_of,
)

_MARKS = {
    "plain": "{text}",
    "masked": "‹{text}›",
    "answer": "⟦{text}⟧",
    "padding": "[padding x {tokens:,}]",
    "boundary": "\n    [next sequence] ",
}
_BAR_WIDTH, _SPAN_CHARACTERS = 40, 400


def as_text(description: Description) -> str:
    """Marks masked text and answers with brackets, and drops the middle of a long span."""
    lines = [description["path"]]
    for title, table in tables_of(description).items():
        lines += ["", title, *_aligned(table)]
    for name, split in description["splits"].items():
        for title, figures, histogram in histograms_of(name, split):
            lines += ["", title, *(f"  {line}" for line in figures), *_aligned(_bars(histogram))]
        for sample in split["samples"]:
            texts = {
                column: "".join(map(_marked, spans)) for column, spans in sample["texts"].items()
            }
            lines += ["", f"Row {sample['row']:,} of {name}", *_aligned(texts | sample["values"])]
    samples = (sample for split in description["splits"].values() for sample in split["samples"])
    roles = {
        span["role"] for sample in samples for spans in sample["texts"].values() for span in spans
    }
    legend = [
        _MARKS[role].format(text=LEGEND[role]) for role in ("masked", "answer") if role in roles
    ]
    return "\n".join([*lines, "", "  ".join(legend)] if legend else lines)


def _aligned(table: dict[str, str]) -> Iterator[str]:
    width = max(map(len, table), default=0)
    return (f"  {label:{width}}  {text}" for label, text in table.items())


def _bars(histogram: list[dict[str, int]]) -> dict[str, str]:
    most = max(entry["rows"] for entry in histogram)
    return {
        bin_label(
            entry
        ): f"{'#' * -(-_BAR_WIDTH * entry['rows'] // most)} {entry['rows']:,}".lstrip()
        for entry in histogram
    }


def _marked(span: dict[str, Any]) -> str:
    text = span["text"].replace("\n", "\\n").replace("\t", "\\t")
    if len(text) > _SPAN_CHARACTERS:
        text = f"{text[: _SPAN_CHARACTERS // 2]} [...] {text[-_SPAN_CHARACTERS // 2 :]}"
    return _MARKS[span["role"]].format(text=text, tokens=span["tokens"])
