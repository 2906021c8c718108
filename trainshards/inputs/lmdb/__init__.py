"""LMDB databases whose keys are row numbers and whose values are pickled token ids."""

from trainshards.inputs.lmdb.source import LMDBSource

__all__ = ["LMDBSource"]
