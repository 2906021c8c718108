"""The former place of these names."""

from trainshards.sink.provenance.file_lists import stage_inputs

__all__ = ["stage_inputs"]
