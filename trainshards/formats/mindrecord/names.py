"""Renames columns to what MindRecord allows."""

import re

import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.columns import auxiliary_names
from trainshards.core.errors import JobError


def with_plain_names(chunk: Chunk) -> Chunk:
    """MindRecord allows only ASCII letters, digits and _."""

    def plain(match: re.Match[str]) -> str:
        return "_" if match[0].isascii() else f"u{ord(match[0]):04x}"

    old, hidden = chunk.table.column_names, auxiliary_names(chunk.table)
    new = [name if name in hidden else re.sub(r"\W", plain, name, flags=re.ASCII) for name in old]
    if new == old:
        return chunk
    if len(set(new)) < len(new):
        raise JobError(
            f"MindRecord allows ASCII letters, digits and _ in a name, which makes some of {old} "
            "alike.\n`columns` selects."
        )
    fields = [field.with_name(name) for field, name in zip(chunk.table.schema, new, strict=True)]
    renamed = chunk.with_table(pa.Table.from_arrays(chunk.table.columns, schema=pa.schema(fields)))
    pairs = zip(old, new, strict=True)
    return renamed.noting(*(f"For MindRecord, {a!r} is named {b!r}." for a, b in pairs if a != b))
