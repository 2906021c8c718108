"""Decides, once a pipeline is built, which sources' kept fields must reach an output."""

from collections.abc import Sequence

from trainshards.core.errors import UsageError
from trainshards.formats.base import Format
from trainshards.ops.columns import Selection
from trainshards.ops.user.step import UserStep
from transforms.base import SourceNode, sources_of
from transforms.graph import Graph
from transforms.sink_node import SinkNode

# Trainers and collators go by a column's name, and would take a kept field for one of these.
_READ_BY_TRAINERS = ("labels", "loss_mask", "attention_mask", "position_ids", "seq_lengths")


def require_kept_fields(graph: Graph, flagged: Sequence[str]) -> None:
    """Has a source reject the records that lack a kept field, where the field is to be written.

    That is so if the flag names it, which `flagged` lists, or if nothing on the way to the sinks
    could fill it in or drop it. Raises UsageError if no sink can write what the flag names.
    """
    for name in set(flagged).intersection(_READ_BY_TRAINERS):
        raise UsageError(
            f"trainers would take a kept field {name!r} for their own column of that name. "
            f"Fields match in any letter case, so write `keep={name.upper()}`"
        )
    for source in graph.all(SourceNode):
        names = source.transform.source.keep
        sinks = [sink for sink in graph.all(SinkNode) if source in sources_of(sink)]
        if not (names and sinks):
            continue
        of_ids = [format for format in map(_format_of_ids, sinks) if format]
        if set(names).isdisjoint(flagged):
            source.requires_kept = not of_ids and all(map(_has_only_our_steps, sinks))
        elif len(of_ids) == len(sinks):
            raise UsageError(
                f"the format {of_ids[0].name} holds only ids, so it has no place for `keep`. "
                "Write only formats with columns, such as `format=parquet`, or leave `keep` out"
            )
        else:
            source.requires_kept = True


def _format_of_ids(sink: SinkNode) -> Format | None:
    """All formats of an output get the same columns, so one of these leaves kept fields out."""
    return next((format for format in sink.transform.formats if format.holds_only_ids), None)


def _has_only_our_steps(sink: SinkNode) -> bool:
    """Whether every kept field comes to the sink as it was read."""
    if any(branch.foreign for branch in sink.feeders):
        return False
    return not any(isinstance(step.transform.work, UserStep | Selection) for step in sink.steps)
