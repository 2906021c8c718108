"""The references that LoRA's scoring compares generated texts with."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from trainshards.core.columns import Column, auxiliary
from trainshards.formats.jsonl import JsonLines

REFERENCE_COLUMNS = (
    auxiliary("context", "string"),
    auxiliary("completion", "string"),
    auxiliary("cate", "int8"),  # -1 outside WebNLG
)


class References(JsonLines):
    """The texts behind fine-tuning rows, line for line, as LoRA's scoring reads them."""

    name = "references"
    is_beside_shards = True

    def takes(self, column: Column) -> bool:
        """Takes only the auxiliary columns of references, and no ordinary column."""
        return column in REFERENCE_COLUMNS

    def _objects(self, table: pa.Table, columns: list[Column]) -> Iterator[dict[str, Any]]:
        cells = (table[column.name].to_pylist() for column in REFERENCE_COLUMNS)
        for context, completion, seen in zip(*cells, strict=True):
            category = {} if seen < 0 else {"cate": bool(seen)}
            yield {"context": context, "completion": completion, **category}
