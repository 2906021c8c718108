"""Beam transforms that read, shape and write training data. This file is the whole public API.

    p | ReadFromLMDB(path) | PadToSeqLen(2049, pad_id=50256) | WriteToMindRecord(out)

The elements are chunks, which are tables of many rows. DictsToChunks and ChunksToDicts connect
them to ordinary transforms.
"""

from transforms.adapters import ChunksToDicts, DictsToChunks
from transforms.recipes import ConvertSquadFeatures, TokenizeDialog
from transforms.sinks import (
    WriteToBin,
    WriteToMegatron,
    WriteToMindRecord,
    WriteToParquet,
    WriteToShards,
    WriteToTFRecord,
)
from transforms.sources import ReadDialogs, ReadDocuments, ReadFromLMDB, ReadFromTFRecord, ReadSquad
from transforms.steps import FitToSeqLen, PadToSeqLen, Tokenize

__all__ = [
    "ChunksToDicts",
    "ConvertSquadFeatures",
    "DictsToChunks",
    "FitToSeqLen",
    "PadToSeqLen",
    "ReadDialogs",
    "ReadDocuments",
    "ReadFromLMDB",
    "ReadFromTFRecord",
    "ReadSquad",
    "Tokenize",
    "TokenizeDialog",
    "WriteToBin",
    "WriteToMegatron",
    "WriteToMindRecord",
    "WriteToParquet",
    "WriteToShards",
    "WriteToTFRecord",
]
