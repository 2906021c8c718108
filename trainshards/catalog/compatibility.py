"""What data sets must share for their rows to go into one batch."""

import functools
from collections.abc import Sequence
from typing import Any

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.manifest import are_conversations
from trainshards.catalog.tokenizers import holder_of_tokenizer
from trainshards.core.columns import METADATA, SEQ_LENGTHS, Column
from trainshards.core.errors import JobError


def common_tokenizer(datasets: Sequence[Dataset]) -> dict[str, Any] | None:
    """Gives the facts of the tokenizer that all share, if any. Raises JobError if two differ."""
    holder = holder_of_tokenizer([dataset._output for dataset in datasets if dataset._output])
    return holder.manifest["tokenizer"] if holder else None


def check_settings(datasets: Sequence[Dataset]) -> None:
    """Raises JobError if the data sets end documents differently, or differ in row length."""
    for describe in (_ending, _length):
        phrases = {describe(dataset.settings): dataset.path for dataset in datasets}
        phrases.pop(None, None)
        if len(phrases) > 1:
            (one, first), (other, second), *_ = phrases.items()
            raise JobError(f"{first} has {one}, and {second} has {other}, so they do not mix.")


def _ending(settings: dict[str, Any]) -> str | None:
    if settings.get("append_eod") is False:
        return "documents without an EOD"
    return None if settings.get("eod_id") is None else f"the EOD {settings['eod_id']}"


def _length(settings: dict[str, Any]) -> str | None:
    length = settings.get("seq_length") or settings.get("max_length")
    return (
        f"rows for {length:,} tokens"
        if length and settings.get("fit") not in (None, "none")
        else None
    )


def common_columns(datasets: Sequence[Dataset], names: Sequence[str] | None) -> list[Column]:
    """Gives the named columns, or all. Raises JobError unless each data set has them."""
    first = datasets[0]
    for other in datasets:
        if not (
            set(names) <= set(other.columns) if names else set(first.columns) == set(other.columns)
        ):
            wanted = f"{list(names)} are wanted" if names else f"{first.path} has {first.columns}"
            remedy = "Set `columns` to those that all share, separated by commas."
            if set(first.columns).isdisjoint(other.columns):
                remedy = "They hold different kinds of rows, such as pairs and conversations."
            raise JobError(f"{other.path} has the columns {other.columns}, and {wanted}.\n{remedy}")
    schemas = [{column.name: column for column in dataset.schema} for dataset in datasets]
    return [
        functools.reduce(Column.merged, (schema[name] for schema in schemas))
        for name in names or first.columns
    ]


def common_lengths(datasets: Sequence[Dataset], columns: Sequence[Column]) -> dict[str, list[int]]:
    """Each column's shortest and longest row. Raises JobError if rows of one width meet others."""
    lengths = {}
    for name in (c.name for c in columns if c.shape and c.role not in (SEQ_LENGTHS, METADATA)):
        known = {
            dataset: dataset._lengths[name] for dataset in datasets if name in dataset._lengths
        }
        for fixed in (dataset for dataset in known if _has_one_width(dataset, name)):
            for other, (shortest, longest) in known.items():
                is_comparable = _is_padded(fixed, name) or _has_one_width(other, name)
                if is_comparable and known[other] != known[fixed]:
                    widths = (
                        f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
                    )
                    raise JobError(
                        f"The rows of {name!r} are {known[fixed][0]:,} long in {fixed.path}, and "
                        f"{widths} in {other.path}, so they do not fit one batch.\n"
                        "`beam-jobs convert --seq_length` fits an output anew."
                    )
        if len(known) == len(datasets):
            ends = [end for both in known.values() for end in both]
            lengths[name] = [min(ends), max(ends)]
    return lengths


def _is_padded(dataset: Dataset, name: str) -> bool:
    """Whether a column is padded. Labels always declare a pad, so their ids decide for them."""
    columns = {column.name: column for column in dataset.schema}
    return columns.get(columns[name].aligned_with or name, columns[name]).pad is not None


def _has_one_width(dataset: Dataset, name: str) -> bool:
    """Whether a column's rows have one length on purpose, and not as documents may by chance."""
    shortest, longest = dataset._lengths[name]
    settings = dataset.settings
    may_vary = are_conversations(settings) or settings.get("objective") == "causal_lm"
    is_meant = _is_padded(dataset, name) or (len(dataset) > 1 and not may_vary)
    return shortest == longest and is_meant
