"""What the weights of a mixture are shares of, and how its sources' rows make up records."""

from collections.abc import Sequence

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.manifest import are_conversations
from trainshards.catalog.measuring import is_packed
from trainshards.catalog.records import PLACE, RecordOrder, read_records
from trainshards.core.arrays import Array
from trainshards.core.columns import ATTENTION, METADATA, SEQ_LENGTHS, with_role
from trainshards.core.sequences import ids_among
from trainshards.core.token_interleaving import RowLengths


def usual_shares(datasets: Sequence[Dataset]) -> str:
    """Tells what the weights of these sources are shares of, unless the user says."""
    if all(are_conversations(dataset.settings) for dataset in datasets):
        return "records"
    return "tokens" if all(map(_holds_documents, datasets)) else "rows"


def record_order(dataset: Dataset, seed: int) -> RecordOrder | None:
    """Gives an order that keeps the rows of a record together, if any record has several."""
    entries = records_of(dataset)
    return RecordOrder(entries, seed) if entries is not None and entries[:, PLACE].any() else None


def rows_per_record(dataset: Dataset, order: RecordOrder | None) -> float:
    """Gives the mean number of rows for a record. Without a side file, all splits count."""
    if order:
        return len(dataset) / order.count
    if not dataset.manifest or dataset._shards[0].records:
        return 1
    counts = dataset.manifest["counts"]
    kept = counts["records_read"] - counts["records_rejected"] - counts["records_filtered"]
    return counts["rows_written"] / counts.get("records_packed", kept)


def records_of(dataset: Dataset) -> Array | None:
    """Reads the side file of records, with an entry for each row. None if there is none."""
    if not (dataset._output and dataset._output.has_records):
        return None
    dataset._output.check_files("records/")
    return np.concatenate([read_records(one, range(one.rows or 0)) for one in dataset._shards])


def _holds_documents(dataset: Dataset) -> bool:
    """Whether its rows are a language model's text, and not conversations or a task's examples."""
    if dataset.settings.get("objective") == "causal_lm":
        return True
    others = len(dataset.schema) - len(with_role(dataset.schema, SEQ_LENGTHS, ATTENTION, METADATA))
    return others == 1 and ids_among(dataset.schema) is not None


def are_equally_full(datasets: Sequence[Dataset], lengths: Sequence[RowLengths]) -> bool:
    """Whether all are packed so alike that shares of their rows are shares of their tokens."""
    means = [one.mean for one in lengths]
    return all(map(is_packed, datasets)) and max(means) <= 1.01 * min(means)
