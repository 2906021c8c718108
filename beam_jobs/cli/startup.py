"""Imports Beam, quietly and as fast as it will go."""

import importlib
import logging
import os
import sys
import warnings
from typing import Any

from trainshards.core.garbage import long_lived

# Beam imports these if they are installed, which takes half of its start-up.
_CLOUD_CLIENTS = (
    *("google.cloud", "google.api_core", "google.auth", "apitools", "googleapiclient"),
    *("boto3", "botocore", "azure", "pymongo", "bson", "hdfs", "pandas", "requests"),
)


class _HideCloudClients:
    """An import hook that makes those packages seem not to be installed."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name in _CLOUD_CLIENTS:
            raise ModuleNotFoundError(f"{name} is not needed on this machine", name=name)


def _quieten_libraries() -> None:
    """Hides what installed packages log, unless the program has set a level, format or file.

    What a user's own code logs is still shown.
    """
    root = logging.getLogger()
    if not root.handlers:
        root.addHandler(logging.StreamHandler())
        root.handlers[0].addFilter(_is_own)
    elif root.level == logging.WARNING:
        for handler in filter(_is_implicit, root.handlers):
            handler.addFilter(_is_own)


def _is_own(record: logging.LogRecord) -> bool:
    return "-packages" not in record.pathname


def _is_implicit(handler: logging.Handler) -> bool:
    """Whether `logging.warning` may have made it, as it does when a program imports Beam."""
    form = getattr(handler.formatter, "_fmt", None)
    return type(handler) is logging.StreamHandler and form == logging.BASIC_FORMAT


def import_beam(*, local_only: bool) -> None:
    """Imports Beam and the transforms. `local_only` leaves out what only a cloud runner needs."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has one core
    warnings.filterwarnings("ignore", module="apache_beam|google")
    if local_only:
        _quieten_libraries()
        sys.meta_path.insert(0, _HideCloudClients)
    try:
        with long_lived():
            importlib.import_module("transforms")
            # Arrow looks for pandas when it makes its first array, and then only if it needs it.
            importlib.import_module("pyarrow").array([0])
    finally:
        if local_only:
            sys.meta_path.remove(_HideCloudClients)
