"""The former place of these names."""

from trainshards.sink.provenance.file_lists import clear_lists, stage_list

__all__ = ["clear_lists", "stage_list"]
