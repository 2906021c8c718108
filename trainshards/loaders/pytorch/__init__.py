"""Data sets, collators and iterators for PyTorch."""

from trainshards.loaders.corpus import Corpus
from trainshards.loaders.pytorch.collators import (
    CausalLMCollator,
    DialogCollator,
    PackedCollator,
    PadCollator,
    collator_for,
)
from trainshards.loaders.pytorch.datasets import FineTuneDataset, ShardDataset, SquadDataset
from trainshards.loaders.pytorch.ordered import LMOrderedIterator

__all__ = [
    "CausalLMCollator",
    "Corpus",
    "DialogCollator",
    "FineTuneDataset",
    "LMOrderedIterator",
    "PackedCollator",
    "PadCollator",
    "ShardDataset",
    "SquadDataset",
    "collator_for",
]
