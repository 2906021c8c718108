"""Transforms that read files as chunks."""

from collections.abc import Iterable, Sequence

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.core.errors import UsageError
from trainshards.inputs.documents import TextParser
from trainshards.inputs.lmdb.source import DEFAULT_RECORDS_PER_CHUNK, LMDBSource
from trainshards.inputs.plan import ReadTask, Source
from trainshards.inputs.records import RecordSource
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Paths
from trainshards.tasks.dialog.parser import dialog_source
from trainshards.tasks.squad.parser import squad_source


def _read(task: ReadTask) -> Iterable[Chunk]:
    return task.chunks()


def deal_out(tasks: list[ReadTask]) -> beam.PTransform:
    """Only these small descriptions pass through a shuffle."""
    return "Splits" >> beam.Create(tasks).with_output_types(ReadTask)


@beam.typehints.with_output_types(Chunk)
class _ReadFromSource(beam.PTransform):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return begin | deal_out(self._source.plan().tasks()) | "Read" >> beam.FlatMap(_read)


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


class ReadFromTFRecord(_ReadFromSource):
    """Reads tf.train.Example records, plain or compressed, and checks both of their CRCs.

    The schema is inferred from the start of each file. Numbers come as lists of int64 or float32.

    Args:
        paths: Files, folders or globs.
        columns: The features to read. By default, all.
        limit: Read only this many records.
    """

    def __init__(
        self, paths: Paths, *, columns: Sequence[str] | None = None, limit: int | None = None
    ) -> None:
        if isinstance(columns, str):
            raise UsageError(f"columns must be a list of names, got {columns!r}")
        super().__init__(TFRecordSource(paths, columns=columns, limit=limit))


class ReadSquad(_ReadFromSource):
    """Reads SQuAD 1.1 or 2.0 JSON, or its flat form, for ConvertSquadFeatures.

    Args:
        paths: Files, folders or globs.
        limit: Read only this many questions.
    """

    def __init__(self, paths: Paths, *, limit: int | None = None) -> None:
        super().__init__(squad_source(paths, limit))


class ReadDialogs(_ReadFromSource):
    """Reads `context`, `knowledge` and `target`, or chat logs, for TokenizeDialog.

    Args:
        paths: Files, folders or globs.
        limit: Read only this many records.
    """

    def __init__(self, paths: Paths, *, limit: int | None = None) -> None:
        super().__init__(dialog_source(paths, limit))
