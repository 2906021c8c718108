"""Fails a run that has cleaned most of a source away."""

from collections.abc import Iterator, Sequence
from typing import Any

from trainshards.catalog.manifest import DROPPED, Entry
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.findings import explanation, place_in_words
from trainshards.sink.funnel import Funnel
from trainshards.sink.funnel_words import step_in_words
from trainshards.sink.sources import DOCUMENTS
from trainshards.storage.locations import Location

_LOSSES_SHOWN = 3


def check_drops(
    funnel: Funnel, allowed: float, path: Location, examples: Sequence[tuple[str, Entry]] = ()
) -> None:
    """Raises JobError if a step dropped more than the share `allowed` of what it got of a source.

    `path` is the list of the drops, and `examples` has the borderline ones, with their sources.
    """
    losses = [
        (source, step)
        for source, step, counts in _steps_in(funnel)
        # A lone document is no source of its own.
        if counts["reached"] > (source == DOCUMENTS)
        and counts[DROPPED] / counts["reached"] > allowed
    ]
    if losses:
        headline = f"Cleaning dropped more of a source than `max_drop_fraction` {allowed:g} allows:"
        remedy = (
            "Check those drops and the rule first. If the loss is meant, raise "
            "`max_drop_fraction`; 1 allows any loss."
        )
        raise JobError("\n".join([headline, *_details(funnel, losses, path, examples), remedy]))


def refuse_empty(
    funnel: Funnel, path: Location, examples: Sequence[tuple[str, Entry]], *, in_recipe: bool
) -> None:
    """For a run that has no row left, raises JobError if cleaning had a part in that."""
    if losses := [(source, step) for source, step, counts in _steps_in(funnel) if counts[DROPPED]]:
        headline = "No record is left after cleaning, so nothing was written:"
        instead = "take this source out of the recipe" if in_recipe else "give other input"
        remedy = f"No `max_drop_fraction` allows an empty output. Loosen the rules, or {instead}."
        raise JobError("\n".join([headline, *_details(funnel, losses, path, examples), remedy]))


def _steps_in(funnel: Funnel) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for source, own in funnel.items():
        yield from ((source, step, counts) for step, counts in own["steps"].items())


def _details(
    funnel: Funnel,
    losses: list[tuple[str, str]],
    path: Location,
    examples: Sequence[tuple[str, Entry]],
) -> Iterator[str]:
    for source, step in losses[:_LOSSES_SHOWN]:
        counts = funnel[source]["steps"][step]
        yield one_line(f"  {source}: {step} {step_in_words(counts)}")
        wanted = source, step, max(counts["rules"], key=counts["rules"].get), DROPPED
        found = (e for of, e in examples if (of, e["step"], e["rule"], e["verdict"]) == wanted)
        if entry := next(found, None):
            which = "nearest to the threshold is" if "threshold" in entry else "for example"
            yield one_line(f"    {which} {place_in_words(entry)}: {explanation(entry)}")
    if more := len(losses[_LOSSES_SHOWN:]):
        yield f"  and {more:,} more"
    yield f"All the drops are in {path}."
