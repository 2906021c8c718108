"""Renames columns for MindRecord, which allows only ASCII letters, digits and _."""

import re

import pyarrow as pa

from trainshards.chunk import Chunk
from trainshards.errors import JobError
from trainshards.schema import is_aside


def with_plain_names(chunk: Chunk) -> Chunk:
    old = chunk.table.column_names
    new = [name if is_aside(name) else re.sub(r"\W", "_", name, flags=re.ASCII) for name in old]
    if len(set(new)) < len(new):
        raise JobError(
            f"MindRecord allows ASCII letters, digits and _ in a name, which makes some of {old} "
            "alike.\n--columns selects."
        )
    fields = [field.with_name(name) for field, name in zip(chunk.table.schema, new, strict=True)]
    renamed = chunk.with_table(pa.Table.from_arrays(chunk.table.columns, schema=pa.schema(fields)))
    pairs = zip(old, new, strict=True)
    return renamed.noting(*(f"For MindRecord, {a!r} is named {b!r}." for a, b in pairs if a != b))
