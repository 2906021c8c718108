"""The former place of these names."""

from trainshards.sink.publishing.own_files import full_folders, remove_staging

__all__ = ["full_folders", "remove_staging"]
