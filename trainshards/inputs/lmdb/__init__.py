"""LMDB databases whose keys are row numbers and whose values are pickled token ids."""
