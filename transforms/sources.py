"""Transforms that read files as chunks.

Each takes `paths`, which are files, folders or globs, and `limit`, to read only that many records.
Most take `split`, the split of the output that the rows go to instead of "train".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.documents import TextParser
from trainshards.inputs.lmdb.source import DEFAULT_RECORDS_PER_CHUNK, LMDBSource
from trainshards.inputs.mixture import MixtureSource
from trainshards.inputs.options import LMDBOptions, TextOptions
from trainshards.inputs.plan import Plan
from trainshards.inputs.records import RecordSource
from trainshards.inputs.stored.source import StoredPlan, StoredSource
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Paths
from trainshards.tasks.convert import shared_origin
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read


class ReadFromLMDB(Read):
    """Reads pickled token ids in the numeric order of their keys, as column `input_ids`.

    Args:
        paths: Databases, folders of databases, or globs.
        ids_field: The field that holds the ids, where a record is a dict.
        keep_loss_mask: Also read a tuple's second item, or a dict's "loss_mask", as `loss_mask`.
        limit: Read only this many records.
        records_per_chunk: Lower it if a later step makes rows much longer, to bound memory.
        split: The split of the output that the rows go to.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        ids_field: str = LMDBOptions.ids_field,
        keep_loss_mask: bool = False,
        limit: int | None = None,
        records_per_chunk: int = DEFAULT_RECORDS_PER_CHUNK,
        split: str | None = None,
    ) -> None:
        require_at_least(1, records_per_chunk=records_per_chunk)
        super().__init__(
            LMDBSource(paths, ids_field, keep_loss_mask, records_per_chunk, limit=limit), split
        )


class ReadDocuments(Read):
    """Reads JSON, CSV, Parquet, Arrow or text, plain, compressed or in archives, as `text`.

    Args:
        paths: Files, folders or globs.
        text_field: The field that holds the text, in records that have fields.
        documents: "auto" takes any other file as one document, and "lines" each of its lines.
            "files" takes JSON and CSV files whole too.
        limit: Read only this many records.
        keep: Other fields to give as columns, such as ["url", "meta.score"]. A record that lacks
            one has None there.
        full_chunks: Keeps chunks large, so that packing wastes less, even if the input is then
            too small to occupy all workers.
        source_code: Takes CSV files, and scripts that lie beside data, for documents.
        split: The split of the output that the rows go to.
    """

    parser = TextParser

    def __init__(
        self,
        paths: Paths,
        *,
        text_field: str = TextOptions.text_field,
        documents: str = TextOptions.documents,
        limit: int | None = None,
        keep: Sequence[str] = (),
        full_chunks: bool = False,
        source_code: bool = False,
        split: str | None = None,
    ) -> None:
        parser = self.parser(text_field, tuple(_names(keep=keep) or ()))
        source = RecordSource(
            paths, parser, documents, full_chunks=full_chunks, source_code=source_code, limit=limit
        )
        super().__init__(source, split)


class ReadFromTFRecord(Read):
    """Reads tf.train.Example records, plain or compressed, and checks both of their CRCs.

    The schema is inferred from the start of each file. Numbers come as lists of int64 or float32.

    Args:
        paths: Files, folders or globs.
        columns: The features to read. By default, those that half of the first records have.
        limit: Read only this many records.
        per_file: Has the sink write a shard for each file, named after it.
        split: The split of the output that the rows go to.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
        per_file: bool = False,
        split: str | None = None,
    ) -> None:
        super().__init__(
            TFRecordSource(paths, _names(columns=columns), per_file, limit=limit), split
        )


class ReadShards(Read):
    """Reads rows from output folders, or from files in any of the formats, told by content.

    An output's splits, roles, tokenizer and settings go on to the sink.

    Args:
        paths: Output folders, files, folders, globs, or the prefixes of Megatron and bin pairs.
        columns: The columns to read. By default, all.
        keep_loss_mask: Also read the second item of LMDB's tuples, as `loss_mask`.
        limit: Read only this many rows.
        full_chunks: Keeps chunks large even for a small input, so that packing wastes less.
        split: The split of the output that all rows go to. By default each keeps its own.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        keep_loss_mask: bool = False,
        limit: int | None = None,
        full_chunks: bool = False,
        split: str | None = None,
    ) -> None:
        super().__init__(
            StoredSource(paths, _names(columns=columns), keep_loss_mask, full_chunks, limit=limit),
            split,
        )

    def inherited(self, plan: Plan) -> tuple[SavedTokenizer | None, Mapping[str, Any]]:
        """Hands on the tokenizer and the origin only if all the input is from our outputs."""
        assert isinstance(plan, StoredPlan)
        origin, tokenizer = shared_origin(plan.outputs)
        if not plan.is_all_ours:
            origin, tokenizer = None, None
        return tokenizer, {"converted_from": origin}


class ReadMixture(ReadShards):
    """Reads the rows of `trainshards.mix` in its order, and the outputs' other splits whole.

    Args:
        paths: Output folders.
        weights: Each one's share of the rows.
        seed: Of the order in which each gives its rows.
        rows: How many to read. By default, as many as read every source whole.
        tokens: Or as many as hold that many tokens.
        columns: The columns to read. By default, all.
        limit: Read at most this many of them.
    """

    def __init__(
        self,
        paths: Paths,
        weights: Sequence[float],
        *,
        seed: int = 0,
        rows: int | None = None,
        tokens: int | None = None,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> None:
        require_at_least(1, rows=rows, tokens=tokens)
        names = tuple(_names(columns=columns) or ()) or None
        Read.__init__(
            self, MixtureSource(paths, tuple(weights), seed, rows, tokens, names, limit=limit)
        )


def _names(**argument: Sequence[str] | None) -> list[str] | None:
    ((name, names),) = argument.items()
    if isinstance(names, str):
        raise UsageError(f"{name} must be a list of names, got {names!r}")
    return None if names is None else list(dict.fromkeys(names))
