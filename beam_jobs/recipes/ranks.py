"""Checks that no source of a recipe loses records to twins that its mixture may never draw."""

from collections import Counter
from collections.abc import Mapping, Sequence

from beam_jobs.recipes.jobs import Job, blend_of
from beam_jobs.recipes.recipe import AGAINST_SOURCES, SOURCES
from trainshards.audit.accounts import Account
from trainshards.catalog.blending import deal_for
from trainshards.catalog.manifest import Manifest
from trainshards.catalog.outputs import Output
from trainshards.core.display import plural
from trainshards.core.errors import JobError
from trainshards.inputs.mixture import MixtureSource
from trainshards.storage.locations import locate


def require_drawn_twins(
    output: Job, sources: Sequence[Job], manifests: Mapping[str, Manifest]
) -> None:
    """Raises JobError if the output reads a source whole, and its twins' source only in part.

    Two sources that are both read in part are samples anyway, so neither misses a record.
    `manifests` has those of the sources, by their folders.
    """
    if not any(source.against for source in sources):
        return
    blend, names = blend_of(output.invocation), [source.name for source in sources]
    mixing = MixtureSource([one.folder for one in sources], seed=output.invocation.options.seed)
    in_part = deal_for(mixing.open(blend.shares_of), blend, names).in_part
    for source in (one for one in sources if one.name not in in_part):
        risky = [one for one in sources if one.name in in_part and one.folder in source.against]
        account = Account(Output(locate(source.folder), manifests[source.folder]))
        lines = account.lost_records() if risky else ()
        holders = Counter(line.get("match", {}).get("output", "") for line in lines)
        for other in risky:
            # By the path's end, since the recipe's folder may have moved since.
            ending = f"/{SOURCES}/{locate(other.folder).name}"
            if count := sum(n for holder, n in holders.items() if holder.endswith(ending)):
                raise JobError(
                    f"{source.name} is read whole, but has lost {plural(count, 'record')} to twins "
                    f"in {other.name}, of which only a part is drawn.\n"
                    f"Put {source.name} before {other.name} in `{SOURCES}`, so that it keeps them. "
                    f"Or give it `{AGAINST_SOURCES}` without {other.name}."
                )
