"""Reads pickles of arrays, lists and tensors as data. Nothing is imported, and nothing is run."""

from trainshards.formats.lmdb.pickles.loader import PickleLoader

__all__ = ["PickleLoader"]
