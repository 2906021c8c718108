"""Puts a line that names the language before source code, as CodeGeeX was trained with."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.chunk import Chunk
from trainshards.core.columns import find_column, with_columns
from trainshards.inputs.languages import tag_for_suffix
from trainshards.ops.step import Step
from trainshards.storage.signatures import suffix_of


@dataclass(frozen=True)
class LanguageTag(Step):
    """Puts `tag` before each text, or without one the tag for its file's extension."""

    tag: str | None
    column: str

    def __call__(self, chunk: Chunk) -> Chunk:
        """Counts as `untagged` the documents whose extension gives no tag."""
        column, origins = find_column(chunk.table, self.column), chunk.places.origins
        tags = [
            tag_for_suffix(suffix_of(o.path)) if self.tag is None else self.tag for o in origins
        ]
        is_untagged = np.array([not tag and self.tag is None for tag in tags])
        kind = pa.large_string()
        tagged = pc.binary_join_element_wise(
            pa.array(tags, kind).take(chunk.places.origin_ids),
            chunk.table[column.name].cast(kind),
            pa.scalar("", kind),
        )
        chunk = chunk.with_table(with_columns(chunk.table, {column: tagged}))
        return chunk.counting(untagged=is_untagged[chunk.places.origin_ids].sum())
