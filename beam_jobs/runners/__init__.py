"""Chooses the runner that `--runner` names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from beam_jobs.runners.base import Runner

# Beam's DirectRunner would download Prism, which runs all Python on one core.
_MODULES = {"direct": "local", "fnapi": "local", "dask": "dask", "dataflow": "dataflow"}


def _module_for(name: str) -> str:
    return _MODULES.get(name.rpartition(".")[2].lower().removesuffix("runner"), "portable")


def needs_no_cloud_client(name: str) -> bool:
    """Whether Beam can be imported without its cloud clients: for the local runner and Dask."""
    return _module_for(name) in ("local", "dask")


def runner_class(name: str) -> type[Runner]:
    """Imports only the runner of this name, which also makes its options known to Beam."""
    return importlib.import_module(f"{__name__}.{_module_for(name)}").RUNNER
