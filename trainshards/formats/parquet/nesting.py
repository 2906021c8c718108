"""Goes between the flat columns of rows and the nested Parquet that trainers for RL read."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from trainshards.core.arrays import contiguous
from trainshards.core.columns import MESSAGES, Column

_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))


def nested(table: pa.Table, columns: Sequence[Column], with_structs: bool) -> pa.Table:
    """Parses the columns of messages. `with_structs` makes `a.b` and `a.c` one struct `a`."""
    for column in (column for column in columns if column.role == MESSAGES):
        lists = pa.array(map(json.loads, table[column.name].to_pylist()), _MESSAGES)
        table = table.set_column(table.column_names.index(column.name), column.name, lists)
    if not with_structs:
        return table
    tree: dict[str, Any] = {}
    for name in table.column_names:
        outer, dot, inner = name.partition(".")
        if dot:
            tree.setdefault(outer, {})[inner] = contiguous(table[name])
        else:
            tree[name] = table[name]
    for name, inner_columns in tree.items():
        if isinstance(inner_columns, dict):
            tree[name] = pa.StructArray.from_arrays(
                list(inner_columns.values()), list(inner_columns)
            )
    return pa.table(tree)


def flattened(table: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Undoes `nested`, for a file whose manifest declares these columns."""
    if not any(column.role == MESSAGES for column in columns):
        return table
    table = table.flatten()
    for column in (column for column in columns if column.role == MESSAGES):
        lists = table[column.name].to_pylist()
        texts = pa.array([messages_as_text(one) for one in lists], pa.string())
        table = table.set_column(table.column_names.index(column.name), column.name, texts)
    return table


def messages_as_text(messages: Sequence[dict[str, str]]) -> str:
    """Writes messages as the JSON text that a column of messages holds."""
    plain = [{"role": one["role"], "content": one["content"]} for one in messages]
    return json.dumps(plain, ensure_ascii=False)
