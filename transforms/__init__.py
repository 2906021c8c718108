"""Beam transforms that read, shape and write training data.

A pipeline is a source, any number of steps, and a sink::

    p | ReadFromLMDB(path) | PadToSeqLen(2049, pad_id=50256) | WriteToMindRecord(out)

A source reads the records of the input, and makes rows of them. The elements that pass between the
transforms are chunks, which are tables of many rows. `MapRows`, `FilterRows` and `MapTables` run
your own functions on them, `ApplyStep` runs a `Step` of your own, and `DictsToChunks` and
`ChunksToDicts` connect them to ordinary Beam transforms.

A record that cannot be used is rejected: it gives no row, and the sink lists it in `rejects.jsonl`
with its place and the reason.

The public API is what this package exports. Its modules may change.

The sources share the keyword arguments below, which their signatures show as `**reading`.

Keyword Args:
    include: Read only the files that match this glob, or one of these, whatever their kind.
    exclude: Leave out the files that match this glob, or one of these.
    encoding: That of text without a byte order mark, such as "gbk". The default is UTF-8. The
        sources of LMDB and TFRecord read no text, and do not take it.
    limit: Read only this many records, from the start of the input.
    keep: Fields of each record to carry beside its rows, such as `["url", "meta.score"]`. If a
        record lacks one, your own steps see `None` there.
    split: The split that the rows go to, such as "validation". The default is "train".
"""

import importlib
from typing import TYPE_CHECKING, Any

import transforms.quiet_import  # noqa: F401
from trainshards.core.errors import RejectRecord
from trainshards.ops.step import Step
from transforms.adapters import ChunksToDicts, DictsToChunks
from transforms.cleaning.decontamination import Decontaminate
from transforms.cleaning.dedup import Deduplicate
from transforms.cleaning.quality import FilterByQuality
from transforms.cleaning.where import ClassifyWithFastText, FilterWhere
from transforms.recipes.text import AddLanguageTag, CountWords, ReadCorpus
from transforms.sinks import (
    WriteToBin,
    WriteToMegatron,
    WriteToMindRecord,
    WriteToParquet,
    WriteToShards,
    WriteToTFRecord,
)
from transforms.sources import (
    ReadDocuments,
    ReadFromLMDB,
    ReadFromTFRecord,
    ReadMixture,
    ReadShards,
)
from transforms.steps import (
    DeclareColumn,
    FitToSeqLen,
    LayOutText,
    PadToSeqLen,
    RoundFloats,
    SelectColumns,
    SplitValidation,
    Tokenize,
    Unpack,
    load_tokenizer,
)
from transforms.user_steps import ApplyStep, FilterRows, MapRows, MapTables

if TYPE_CHECKING:
    from transforms.recipes.bert import MakeBertFeatures, ReadBertCorpus
    from transforms.recipes.chat import LayOutChat, ReadChats, TokenizeChat
    from transforms.recipes.dialog import ReadDialogs, TokenizeDialog
    from transforms.recipes.finetune import LayOutPairs, ReadPairs, TokenizePairs
    from transforms.recipes.records import ReadRecords
    from transforms.recipes.squad import ConvertSquadFeatures, ReadSquad

_RECIPES = ("bert", "chat", "dialog", "finetune", "records", "squad")

__all__ = [
    "AddLanguageTag",
    "ApplyStep",
    "ChunksToDicts",
    "ClassifyWithFastText",
    "ConvertSquadFeatures",
    "CountWords",
    "DeclareColumn",
    "Decontaminate",
    "Deduplicate",
    "DictsToChunks",
    "FilterByQuality",
    "FilterRows",
    "FilterWhere",
    "FitToSeqLen",
    "LayOutChat",
    "LayOutPairs",
    "LayOutText",
    "MakeBertFeatures",
    "MapRows",
    "MapTables",
    "PadToSeqLen",
    "ReadBertCorpus",
    "ReadChats",
    "ReadCorpus",
    "ReadDialogs",
    "ReadDocuments",
    "ReadFromLMDB",
    "ReadFromTFRecord",
    "ReadMixture",
    "ReadPairs",
    "ReadRecords",
    "ReadShards",
    "ReadSquad",
    "RejectRecord",
    "RoundFloats",
    "SelectColumns",
    "SplitValidation",
    "Step",
    "Tokenize",
    "TokenizeChat",
    "TokenizeDialog",
    "TokenizePairs",
    "Unpack",
    "WriteToBin",
    "WriteToMegatron",
    "WriteToMindRecord",
    "WriteToParquet",
    "WriteToShards",
    "WriteToTFRecord",
    "load_tokenizer",
]


def __getattr__(name: str) -> Any:
    """Imports recipes in turn until one has the name. Jobs that need none start sooner."""
    if name in __all__:
        for recipe in _RECIPES:
            module = importlib.import_module(f"transforms.recipes.{recipe}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
