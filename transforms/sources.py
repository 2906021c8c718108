"""Transforms that read files as chunks."""

from collections.abc import Iterable

import apache_beam as beam

from trainshards.chunk import Chunk
from trainshards.inputs.documents import TextParser
from trainshards.inputs.listing import Paths
from trainshards.inputs.lmdb.source import DEFAULT_RECORDS_PER_CHUNK, LMDBSource
from trainshards.inputs.plan import ReadTask, Source
from trainshards.inputs.records import RecordSource


def _read(task: ReadTask) -> Iterable[Chunk]:
    return task.chunks()


@beam.typehints.with_output_types(Chunk)
class ReadSplits(beam.PTransform):
    """Deals splits out to the workers. Only these small descriptions pass through a shuffle."""

    def __init__(self, tasks: list[ReadTask]) -> None:
        super().__init__()
        self._tasks = tasks

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        tasks = beam.Create(self._tasks).with_output_types(ReadTask)
        return begin | "Splits" >> tasks | "Read" >> beam.FlatMap(_read)


@beam.typehints.with_output_types(Chunk)
class _ReadFromSource(beam.PTransform):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return begin | ReadSplits(self._source.plan().tasks())


class ReadFromLMDB(_ReadFromSource):
    """Reads pickled token ids in the numeric order of their keys, as column `input_ids`.

    Args:
        paths: Databases, folders of databases, or globs.
        ids_field: The field that holds the ids, where a record is a dict.
        keep_loss_mask: Also read a tuple's second item, or a dict's "loss_mask", as `loss_mask`.
        limit: Read only this many records.
        records_per_chunk: Lower it if a later step makes rows much longer, to bound memory.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        ids_field: str = "input_ids",
        keep_loss_mask: bool = False,
        limit: int | None = None,
        records_per_chunk: int = DEFAULT_RECORDS_PER_CHUNK,
    ) -> None:
        super().__init__(
            LMDBSource(
                paths,
                ids_field=ids_field,
                keep_loss_mask=keep_loss_mask,
                limit=limit,
                records_per_chunk=records_per_chunk,
            )
        )


class ReadDocuments(_ReadFromSource):
    """Reads JSON, Parquet, text or source files, plain or compressed, as column `text`.

    Args:
        paths: Files, folders or globs.
        text_field: The field that holds the text, in JSON and Parquet.
        documents: "auto" takes any other file as one document, and "lines" each of its lines.
            "files" takes JSON files whole too.
        limit: Read only this many records.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        text_field: str = "text",
        documents: str = "auto",
        limit: int | None = None,
    ) -> None:
        parser = TextParser(text_field)
        super().__init__(RecordSource(paths, parser, documents=documents, limit=limit))
