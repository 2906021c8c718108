"""Puts the code of other packages' formats and trainers into an output's fingerprint.

Our own have a revision, which a release raises when it corrects them. A plug-in has none, so it
counts by its package's version and source. An editable install changes only the source.
"""

from collections.abc import Iterable
from typing import Any

from trainshards.formats.registry import Registry
from trainshards.inputs.plan import Plan
from trainshards.inputs.stored.source import StoredPlan
from trainshards.ops.user.modules import package_digest


def code_of(registry: Registry[Any], names: Iterable[object]) -> dict[str, str]:
    """Gives a setting for each of these formats or trainers that is a plug-in's."""
    settings = {}
    for name in sorted(map(str, names)):
        for point in registry.entry_points_of(name):
            version = point.dist.version if point.dist else ""
            source = package_digest(point.module)[:16]
            settings[f"the plug-in {point.value}"] = f"{version}+{source}"
    return settings


def formats_read_by(plan: Plan) -> set[str]:
    """Names the formats of the outputs and the shards that a source reads."""
    if not isinstance(plan, StoredPlan):
        return set()
    of_outputs = {name for output in plan.outputs for name in output.manifest["formats"]}
    return of_outputs | {shard.format for shard in plan.shards}
