"""Transforms that read files as chunks."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from trainshards.catalog.records import RecordsFile
from trainshards.core.blend import Blend
from trainshards.core.errors import UsageError, require_at_least
from trainshards.core.options import options_from
from trainshards.formats.base import Format
from trainshards.inputs.kept_fields import KeptAmongColumns, beside
from trainshards.inputs.lmdb.source import DEFAULT_RECORDS_PER_CHUNK, LMDBSource, holds_lmdb
from trainshards.inputs.mixture import MixtureSource
from trainshards.inputs.options import LMDBOptions, TextOptions, globs_of
from trainshards.inputs.plan import Plan
from trainshards.inputs.records.parser import TextParser
from trainshards.inputs.records.source import USUAL_RECORDS_PER_CHUNK, RecordSource
from trainshards.inputs.stored.source import StoredPlan, StoredSource
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.convert import shared_origin
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, SourceArguments, TextSourceArguments


class ReadFromLMDB(Read):
    """Reads pickled token ids from LMDB databases, as the column `input_ids`.

    The keys must be row numbers, such as "0", "1" and "2", and are read in numeric order. A value
    holds the ids alone, as the first item of a tuple, or in a dict. No pickle can run code.

    Args:
        paths: One path or a list of them. Each is a database, a folder of databases or a glob.
        ids_field: The field that holds the ids, where a record is a dict.
        keep_loss_mask: Also read the second item of a tuple, or the field `loss_mask` of a dict, as
            the column `loss_mask`.
        records_per_chunk: The most records in a chunk. Lower it to bound memory if a later step
            makes the rows much longer.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    takes = SourceArguments

    def __init__(
        self,
        paths: Paths,
        *,
        ids_field: str = LMDBOptions.ids_field,
        keep_loss_mask: bool = False,
        records_per_chunk: int = DEFAULT_RECORDS_PER_CHUNK,
        **reading: Unpack[SourceArguments],
    ) -> None:
        require_at_least(1, records_per_chunk=records_per_chunk)
        super().__init__(LMDBSource(paths, ids_field, keep_loss_mask, records_per_chunk), reading)

    @staticmethod
    def finds_databases(
        paths: Paths, output: PathLike, include: Sequence[str] = (), exclude: Sequence[str] = ()
    ) -> bool:
        """Whether the paths hold LMDB databases, for a job that also reads other input.

        The folder `output` is not searched. Raises JobError if they hold much else as well.
        """
        return holds_lmdb(paths, output, globs_of(include, exclude))


class ReadDocuments(Read):
    """Reads documents, as a row each with the column `text`.

    The files may be JSON, JSON Lines, CSV, Parquet, Arrow or plain text, and may be compressed or
    lie in archives.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        text_field: The field that holds the text, in records that have fields.
        documents: What a document is. With "auto", JSON, CSV, Parquet and Arrow files hold one in
            each record, and any other file is one document. With "lines", each line of a text file
            is one. With "files", JSON and CSV files are taken whole too.
        full_chunks: Keep chunks large even if the input is then too small to occupy every worker.
            Set it before packing, which works within a chunk and so leaves fewer gaps.
        source_code: Treat the input as source code. Plain text of any extension is then one kind of
            file, and the fixtures that lie among such files are skipped.
        records_per_chunk: The most records in a chunk. Lower it to bound memory if a later step
            makes the rows much longer.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    parser = TextParser

    def __init__(
        self,
        paths: Paths,
        *,
        text_field: str = TextOptions.text_field,
        documents: str = TextOptions.documents,
        full_chunks: bool = False,
        source_code: bool = False,
        records_per_chunk: int = USUAL_RECORDS_PER_CHUNK,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        parser = self.parser(text_field)
        source = RecordSource(
            paths,
            parser,
            documents,
            records_per_chunk=records_per_chunk,
            full_chunks=full_chunks,
            source_code=source_code,
        )
        super().__init__(source, reading)


class ReadFromTFRecord(Read):
    """Reads `tf.train.Example` records from TFRecord files, with a column for each feature.

    The files may be compressed, and every record's checksums are verified. The columns and their
    types are inferred from the start of each file. Numbers come as lists of int64 or float32.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        columns: The features to read. By default, those that at least half of the first records
            have.
        per_file: Have the sink write one shard for each input file, named after that file.
        **reading: The arguments that the sources share. `keep` names columns to read even beside
            `columns`, and to carry through packing as metadata.
    """

    takes = SourceArguments

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        per_file: bool = False,
        **reading: Unpack[SourceArguments],
    ) -> None:
        super().__init__(TFRecordSource(paths, _column_names(columns), per_file), reading)
        self.kept = _kept_among(self.source.keep, columns)


class ReadShards(Read):
    """Reads data that is rows already: outputs of beam-jobs, or other tools' shards.

    The format of each file is detected. From an output of beam-jobs, the splits, the columns'
    roles, the tokenizer and the settings are passed on to the sink.

    Args:
        paths: One path or a list of them. Each is an output folder, a file, a folder of files, a
            glob, or the prefix that a `.bin` file shares with its `.idx` or `.info` file.
        columns: The columns to read. By default, all are read.
        keep_loss_mask: Where the input is another tool's LMDB of tuples, also read their second
            item as the column `loss_mask`.
        full_chunks: Keep chunks large even if the input is then too small to occupy every worker.
            Set it before packing, which works within a chunk and so leaves fewer gaps.
        whole_documents: Give a row for each document of Megatron files, and not for each of its
            sentences. Set it before packing or a validation split.
        **reading: The arguments that the sources share. `limit` counts rows. `keep` names columns
            to read even beside `columns`, and to carry through packing as metadata. Without
            `split`, each row stays in the split that it has.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        keep_loss_mask: bool = False,
        full_chunks: bool = False,
        whole_documents: bool = False,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        names = _column_names(columns)
        source = StoredSource(paths, names, keep_loss_mask, full_chunks, whole_documents)
        super().__init__(source, reading)
        self.kept = _kept_among(self.source.keep, columns)

    def inherited(self, plan: Plan) -> tuple[SavedTokenizer | None, Mapping[str, Any]]:
        """Gives the input's tokenizer and settings, but only if all of it is outputs of ours."""
        assert isinstance(plan, StoredPlan)
        origin, tokenizer = shared_origin(plan.outputs)
        if not plan.is_all_ours:
            origin, tokenizer = None, None
        return tokenizer, {"converted_from": origin}

    def side_files(self, plan: Plan) -> Sequence[Format]:
        """Copies the files that tell each conversation's record, after checking their checksums."""
        assert isinstance(plan, StoredPlan)
        if not plan.has_records:
            return ()
        for output in plan.outputs:
            output.check_files(f"{RecordsFile.name}/")
        return [RecordsFile()]


class ReadMixture(ReadShards):
    """Reads the training rows of several outputs, interleaved in set shares.

    The rows come in the order that `trainshards.mix` gives them, and an output that runs out starts
    again. Splits other than "train" are read whole and are not mixed. The outputs must have the
    same tokenizer and columns.

    Args:
        paths: The output folders to mix.
        weights: A weight for each folder, in proportion to its share. A folder whose weight is
            `None` is taken whole, and so are all if the list is empty.
        shares_of: What the weights are shares of: "tokens", without padding, "records" or "rows".
            The default is tokens for documents, packed or not, records for conversations, and
            rows for anything else.
        seed: The seed of the order in which each output gives its rows.
        rows: The number of rows to read. By default, the mixture ends once every output has been
            read whole.
        tokens: Read as many rows as hold about this many tokens. Give either this or `rows`.
        epochs: For each folder without a weight, how many times to read it. This list and the next
            three have a number or `None` for each folder.
        max_epochs: The most times to read each folder. The others make up for one that has a cap.
        max_tokens: The most tokens to take from each folder.
        max_records: The most documents or conversations to take from each folder.
        schedule: Other weights from a given token or row on, as in `["8000000tokens=1:3"]`.
        splits_stages: Give the later stages of the schedule the splits "train_2", "train_3" and so
            on, for a trainer that would shuffle them together.
        names: A word for each folder, by which the counts name it. Its validation rows then also
            form the split "validation_NAME".
        longest: The `room` of a later LayOutChat. Longer conversations are then counted apart.
        columns: The columns to read. By default, all are read.
        limit: Read at most this many rows of the mixture.
        keep: Columns to read even beside `columns`, and to carry through packing as metadata.
    """

    def __init__(
        self,
        paths: Paths,
        weights: Sequence[float | None] = (),
        *,
        shares_of: str | None = None,
        seed: int = 0,
        rows: int | None = None,
        tokens: int | None = None,
        epochs: Sequence[float | None] = (),
        max_epochs: Sequence[float | None] = (),
        max_tokens: Sequence[float | None] = (),
        max_records: Sequence[float | None] = (),
        schedule: Sequence[str] = (),
        splits_stages: bool = False,
        names: Sequence[str] = (),
        longest: int | None = None,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        blend = options_from(Blend, locals())
        chosen = _column_names(columns)
        read = tuple(beside(chosen, keep)) if chosen else None
        mixed = MixtureSource(paths, blend, seed, read, tuple(names), splits_stages, longest)
        Read.__init__(self, mixed, {"limit": limit, "keep": keep})
        self.kept = _kept_among(self.source.keep, columns)


def _kept_among(keep: Sequence[str], columns: Sequence[str] | None) -> KeptAmongColumns | None:
    return KeptAmongColumns(keep, columns) if keep else None


def _column_names(columns: Sequence[str] | None) -> list[str] | None:
    """Drops repeated names, and refuses a lone string, which would be read as its letters."""
    if isinstance(columns, str):
        raise UsageError(f"columns must be a list of names, got {columns!r}")
    return None if columns is None else list(dict.fromkeys(columns))
