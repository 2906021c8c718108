"""Chooses the runner that `--runner` names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beam_jobs.runners.base import Runner

# Beam's DirectRunner would download Prism, which runs all Python on one core.
_MODULES = {"direct": "local", "fnapi": "local", "dask": "dask", "dataflow": "dataflow"}

# The `slurm.leader.Leader`, while this process runs a command for all the tasks of srun.
slurm_leader: Any = None


def module_for(name: str) -> str:
    """Names the module of this package that serves a value of `--runner`."""
    return _MODULES.get(name.rpartition(".")[2].lower().removesuffix("runner"), "portable")


def needs_no_cloud_client(name: str) -> bool:
    """Whether Beam can be imported without its cloud clients: for the local runner and Dask."""
    return module_for(name) in ("local", "dask")


def runner_class(name: str) -> type[Runner]:
    """Imports only the runner of this name, which also makes its options known to Beam."""
    module = "slurm.runner" if slurm_leader else module_for(name)
    return importlib.import_module(f"{__name__}.{module}").RUNNER
