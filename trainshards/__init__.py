"""Training shards: their formats, and everything about them that needs no Beam.

The public API is what this package exports, and the modules of `trainshards.loaders`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainshards.core.errors import JobError
from trainshards.version import __version__

if TYPE_CHECKING:
    from trainshards.catalog.dataset import Dataset, open
    from trainshards.catalog.mixture import Mixture, mix
    from trainshards.catalog.origins import Origin
    from trainshards.catalog.outputs import Output
    from trainshards.core.columns import Column
    from trainshards.formats import format_named
    from trainshards.formats.base import Format, Reader, Shard
    from trainshards.formats.shard_files import ShardFolder
    from trainshards.loaders.samplers import EvalSampler, TrainSampler
    from trainshards.tasks.chat.layout import TrainerLayout
    from trainshards.tasks.squad.scoring import SquadScore, score_squad
    from trainshards.trainers.base import Needs, Trainer
    from trainshards.trainers.checks.findings import TrainerCheck

__all__ = [
    "Column",
    "Dataset",
    "EvalSampler",
    "Format",
    "JobError",
    "Mixture",
    "Needs",
    "Origin",
    "Output",
    "Reader",
    "Shard",
    "ShardFolder",
    "SquadScore",
    "TrainSampler",
    "Trainer",
    "TrainerCheck",
    "TrainerLayout",
    "__version__",
    "format_named",
    "mix",
    "open",
    "score_squad",
]

# Each name is imported on first use, so that importing the package needs no NumPy.
_MODULES = {
    **dict.fromkeys(("Dataset", "open"), "catalog.dataset"),
    **dict.fromkeys(("Mixture", "mix"), "catalog.mixture"),
    **dict.fromkeys(("EvalSampler", "TrainSampler"), "loaders.samplers"),
    **dict.fromkeys(("SquadScore", "score_squad"), "tasks.squad.scoring"),
    **dict.fromkeys(("Column", "Format", "Reader", "Shard", "ShardFolder"), "formats.base"),
    **dict.fromkeys(("Needs", "Output", "Trainer", "TrainerCheck"), "trainers.base"),
    "Origin": "catalog.origins",
    "TrainerLayout": "trainers.base",
    "format_named": "formats",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
