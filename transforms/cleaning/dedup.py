"""Drops duplicates."""

import os
from collections.abc import Sequence
from dataclasses import replace

import apache_beam as beam

from trainshards.catalog.manifest import read_manifest
from trainshards.cleaning.dedup.step import Deduplication
from trainshards.cleaning.dedup.stored import StoredKeys, stored_keys
from trainshards.cleaning.options import DedupOptions
from trainshards.core.errors import JobError, UsageError
from trainshards.core.options import options_from
from trainshards.sink.provenance.identity import json_digest
from trainshards.storage.locations import PathLike, locate
from transforms.base import PlannedStep, StepTransform
from transforms.graph import Graph


class Deduplicate(StepTransform):
    """Drops each record that repeats an earlier record which is kept, anywhere in the input.

    It takes documents, or the conversations of `ReadChats`. Flatten several sources first to
    compare across them: their order is their rank. Put it after the other filters, and before
    `SplitValidation`. It needs `beam_jobs.run`, and must feed exactly one sink, which stores the
    keys of the kept records.

    No record goes for a twin that a later step rejects or drops, since those steps are first tried
    on the records. So the steps before it and after it may run twice, and must make the same of a
    record every time. The job stops if a later step does not, or if it filters packed rows.

    Args:
        method: With "exact", texts must be equal. With "near", they may also be much alike.
        threshold: For "near", the least Jaccard similarity of two records' word 5-grams.
        against: Finished outputs that were made with this step. Their records count as earlier
            ones, and their text is not needed.
        column: The column that holds a document's text. With another name than "text",
            conversations are compared by that column too.
    """

    revision = 1

    def __init__(
        self,
        method: str = "near",
        *,
        threshold: float = DedupOptions.dedup_threshold,
        against: PathLike | Sequence[PathLike] = (),
        column: str = "text",
    ) -> None:
        if method not in ("exact", "near"):
            raise UsageError(f"method must be 'exact' or 'near', got {method!r}")
        options_from(DedupOptions, locals())
        super().__init__(Deduplication(threshold if method == "near" else None, column))
        self.method = method
        folders = [against] if isinstance(against, str | os.PathLike) else against
        self.against = self.worker_files = list(dict.fromkeys(map(locate, folders)))
        self.stored_keys: list[StoredKeys] = []
        for folder in self.against:
            if (manifest := read_manifest(folder)) is None:
                raise JobError(
                    f"{folder} is no finished output, so it has no keys to compare with."
                )
            self.stored_keys += stored_keys(folder, manifest, method, str(folder))

    def work_at(self, node: PlannedStep) -> Deduplication:
        """Makes the other outputs count by their keys, wherever they lie."""
        against = json_digest([(keys.size, keys.crc32c) for keys in self.stored_keys])
        return replace(self.work, node=node.node.number, against=against if self.against else None)

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Adds the step. Raises UsageError in a plain pipeline, where it has no place to stage."""
        if not Graph.of(chunks.pipeline).is_deferred:
            raise UsageError("Deduplicate needs the pipeline to run under beam_jobs.run")
        return super().expand(chunks)
