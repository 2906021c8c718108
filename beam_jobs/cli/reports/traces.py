"""What `trace` found, for a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from beam_jobs.cli.reports.terminal import as_lines, marked_text
from trainshards.core.display import one_line, plural

Trace = dict[str, Any]

_ORDERS = {"sampler": "TrainSampler", "megatron": "Megatron's GPTDataset"}
_SOURCES_SHOWN = 5


def as_text(trace: Trace) -> Text:
    """Lays out the records of a row or a step, or the whereabouts of a record."""
    return as_lines(list(_whereabouts(trace) if "reasons" in trace else _rows(trace)))


def _rows(trace: Trace) -> Iterator[str | Text]:
    yield one_line(trace["path"])
    if "step" in trace:
        settings = (f"{n} {value}" for n, value in trace["settings"].items() if value is not None)
        yield f"Step {trace['step']:,}, counted from 1, in the order of {_ORDERS[trace['order']]}"
        yield one_line(f"  {', '.join(settings)}")
    for row in trace["rows"]:
        name = f"Row {row['row']}" if "row" in row else f"Sample {row['sample']}"
        yield from ("", name if row.get("rank") is None else f"{name}, on rank {row['rank']}")
        for sequence in row["sequences"]:
            stored = f", row {sequence['row']}" if "row" in sequence else ""
            yield one_line(f"  {_record(sequence)}{stored}{_tokens(sequence)}")
            for column, spans in sequence["texts"].items():
                label = f"{column}: " if len(sequence["texts"]) > 1 else ""
                yield Text(one_line(f"    {label}")) + marked_text(spans)
    if "step" in trace:
        yield from _shares([sequence for row in trace["rows"] for sequence in row["sequences"]])


def _shares(sequences: list[Trace]) -> Iterator[str]:
    """Lists the files that gave most of a step's tokens, if there were several."""
    tokens = Counter[str]()
    for sequence in sequences:
        if span := sequence["span"]:
            tokens[sequence["source"]] += span[1] - span[0]
    if len(tokens) > 1:
        yield from ("", f"The step's {tokens.total():,} tokens came from {len(tokens):,} files")
        for source, count in tokens.most_common(_SOURCES_SHOWN):
            yield one_line(f"  {count / tokens.total():6.1%}  {source}")


def _whereabouts(trace: Trace) -> Iterator[str]:
    count = len({(row["split"], row["row"]) for row in trace["rows"]})
    record = trace["source"] + ("" if trace["position"] is None else f":{trace['position']}")
    rows = plural(count, "row") if count else "no row"
    yield one_line(f"{record} is in {rows} of {trace['path']}")
    for row in trace["rows"]:
        yield one_line(f"  {row['split']}, row {row['row']}{_tokens(row)}")
    for reason in trace["reasons"]:
        yield one_line(f"  {reason['message']}")


def _record(origin: Trace) -> str:
    """Names a record as `--source` takes it."""
    position = "" if origin["unit"] == "file" else f":{origin['position']}"
    return origin["source"] + position + ("" if origin["id"] is None else f" (id {origin['id']!r})")


def _tokens(origin: Trace) -> str:
    if origin["span"] is None:
        return ""
    start, stop = origin["span"]
    offset = f", from the record's token {origin['offset']}" if origin["offset"] else ""
    return f", tokens {start} to {stop - 1}{offset}"
