"""The labels and values of a description, which both the terminal and the HTML page show."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from beam_jobs.cli.contamination import contamination_rows
from beam_jobs.cli.summary import part_summary, source_summaries, step_summaries, unused_fields
from trainshards.core.chunk import UNUSED_FIELD
from trainshards.core.display import plural

Description = dict[str, Any]
Bars = dict[str, tuple[int, float]]
"""For each bin's label, its number of rows and its length as a share of the longest bar."""

BOUNDARY = "next sequence"
CLEANED_IN = "Each source was cleaned before it was mixed. To see how, describe its output:"


def samples_of(description: Description) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each sample row of each split, with its heading."""
    for name, split in description["splits"].items():
        for sample in split["samples"]:
            yield f"Row {sample['row']:,} of {name}", sample


def legend_of(description: Description) -> dict[str, str]:
    """What the marks mean, for those that occur in the sample rows and do not name themselves."""
    has_answers = any(column["role"] == "excluded" for column in description["schema"])
    meanings = {
        "masked": "cannot be the answer" if has_answers else "not trained",
        "answer": "the answer",
    }
    texts = (spans for _, sample in samples_of(description) for spans in sample["texts"].values())
    shown = {span["role"] for spans in texts for span in spans}
    return {role: meaning for role, meaning in meanings.items() if role in shown}


def overview_of(description: Description) -> dict[str, str]:
    """What made an output, and how large its splits are."""
    overview = {"made by": "another tool"}
    if "job" in description:
        overview["made by"] = f"{description['job']}, beam-jobs {description['version']}"
        overview["formats"] = ", ".join(description["formats"])
    if tokenizer := description.get("tokenizer"):
        overview["tokenizer"] = f"{tokenizer['vocab_size']:,} ids, of the type {tokenizer['kind']}"
    for name, split in description["splits"].items():
        overview[name] = f"{plural(split['rows'], 'row')} in {plural(split['shards'], 'shard')}"
    return overview


def rejects_of(description: Description) -> tuple[str, list[str]]:
    """A sentence on how many records were rejected, and a line for each reason."""
    counts = description.get("counts", {})
    rejected, read = counts.get("records_rejected", 0), counts.get("records_read", 0)
    reasons = [
        f"{entry['records']:,} x {entry['reason']} (first: {entry['first']})"
        for entry in description.get("reject_reasons", [])
    ]
    share = rejected / max(1, read)
    return f"Rejects: {rejected:,} of {plural(read, 'record')} ({share:.1%})", reasons


def tables_of(description: Description) -> dict[str, dict[str, str]]:
    """Maps the title of each table of figures to its labels and values, unless it is empty."""
    lengths, counts = description.get("lengths", {}), description.get("counts", {})
    parts = description.get("parts", [])
    tables = {
        "Schema": {
            column["name"]: _column(column, lengths.get(column["name"]))
            for column in description["schema"]
        },
        "Counts": {
            _count_label(name): f"{count:,}"
            for name, count in counts.items()
            if not name.startswith(UNUSED_FIELD)
        },
        "Unused fields": {name: plural(n, "value") for name, n in unused_fields(counts).items()},
        "Sources": source_summaries(description.get("counts_by_source", {})),
        "Benchmarks": {f"{n}.": row[1] for n, row in enumerate(contamination_rows(description), 1)},
        "Parts": {f"{n}.": part_summary(part) for n, part in enumerate(parts, 1) if parts[1:]},
        "Steps": step_summaries(description),
    }
    return {title: table for title, table in tables.items() if table}


def _count_label(name: str) -> str:
    """Turns underscores into spaces, but not after a space, since that part is from the data."""
    kind, space, subject = name.partition(" ")
    return kind.replace("_", " ") + space + subject


def _column(column: dict[str, Any], lengths: list[int] | None) -> str:
    parts = [column["dtype"].partition(":")[0] + _shape(column["shape"], lengths)]
    if column["role"] != "plain":
        parts.append(column["role"])
    if column["aligned_with"]:
        parts.append(f"aligned with {column['aligned_with']}")
    if column["pad"] is not None:
        parts.append(f"pad {column['pad']}")
    return ", ".join(parts)


def _shape(shape: Sequence[int], lengths: list[int] | None) -> str:
    """Words a column's shape. A size that varies is shown as its range, if that is known."""
    if not shape:
        return ""
    varying = "any"
    if lengths:
        others = max(1, abs(math.prod(shape)))
        varying = " to ".join(dict.fromkeys(str(length // others) for length in lengths))
    return f"[{', '.join(varying if size == -1 else str(size) for size in shape)}]"


def settings_of(description: Description) -> dict[str, str]:
    """The settings as text. Those of a job whose output was converted are under that job's name."""
    shown = {}
    for name, value in description.get("settings", {}).items():
        if name == "converted_from" and value:
            shown[name] = value["job"]
            shown |= {f"{value['job']} {n}": v for n, v in settings_of(value).items()}
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            shown[name] = ",".join("-" if item is None else str(item) for item in items)
    return shown


def histograms_of(description: Description) -> Iterator[tuple[str, list[str], Bars]]:
    """Yields the heading, the lines of figures and the bars for each column of each split."""
    for name, split in description["splits"].items():
        for column, lengths in split["lengths"].items():
            lines = [_length_summary(lengths, "row")]
            if limit := lengths.get("max_length"):
                mean, most = (f"{lengths[figure] / limit:.1%}" for figure in ("mean", "max"))
                lines.append(f"of max_length {limit:,}, the mean is {mean} and the max {most}")
            if "share_trained" in lengths:
                lines.append(f"{lengths['share_trained']:.1%} of these tokens are trained")
            yield f"Lengths of {column} in {name}, without padding", lines, _bars(lengths)
            if inner := lengths.get("sequences"):
                title = f"Lengths of the sequences packed into {column} in {name}"
                yield title, [_length_summary(inner, "sequence")], _bars(inner)


def _bars(lengths: dict[str, Any]) -> Bars:
    most = max(entry["rows"] for entry in lengths["histogram"])
    return {_bin_label(one): (one["rows"], one["rows"] / most) for one in lengths["histogram"]}


def _length_summary(lengths: dict[str, Any], unit: str) -> str:
    figures = ", ".join(f"{name} {lengths[name]:,}" for name in ("min", "median", "mean", "max"))
    return f"{figures}; {plural(lengths['rows'], unit)} measured"


def _bin_label(entry: dict[str, int]) -> str:
    """Names a histogram's bin by its range, or by one number if it holds only one length."""
    return f"{entry['from']:,}" + (f" to {entry['to']:,}" if entry["to"] > entry["from"] else "")
