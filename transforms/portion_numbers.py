"""Numbers the portions of all of a sink's sources, and sizes the groups that they are staged in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.errors import JobError
from trainshards.inputs.copies import copies_among
from trainshards.sink.target import Target
from transforms.base import SourceNode
from transforms.graph import Branch

Route = tuple[int, ...]

_UNCOUNTED_PORTIONS = 2**32  # the numbers that are set aside for a source which the workers cut
_CHUNKS_PER_GROUP = 256
_MOST_CHUNKS_FOR_ONE_WORKER = 1024


def with_portion_numbers(target: Target, branches: Sequence[Branch]) -> Target:
    """Raises JobError if a file, or a copy of it, is bound for two splits of the output."""
    sources = {
        branch.route: branch.nodes[0]
        for branch in branches
        if branch.nodes and isinstance(branch.nodes[0], SourceNode)
    }
    _check_apart(sources)
    is_planned = len(sources) == len(branches) and not any(one.foreign for one in branches)
    filled = {route: source for route, source in sources.items() if source.plan.files}
    first_portions = _first_portions(filled, is_shuffled=target.shuffle_seed is not None)
    target = replace(target, first_portions=first_portions, is_planned=is_planned)

    samples = [sample for source in filled.values() if (sample := source.quick_sample)]
    if len(samples) < len(filled) or not is_planned:
        return replace(target, portions_per_group=_CHUNKS_PER_GROUP, is_large=True)
    portions = sum(sample.count for sample in samples)
    chunks = max(1, portions, sum(sample.size for sample in samples) // TARGET_BYTES)
    return replace(
        target,
        portions_per_group=max(1, _CHUNKS_PER_GROUP * portions // chunks),
        is_large=chunks > _MOST_CHUNKS_FOR_ONE_WORKER,
    )


def _first_portions(sources: Mapping[Route, SourceNode], *, is_shuffled: bool) -> dict[Route, int]:
    first_portions, first, before = {}, 0, None
    for route, source in sources.items():
        if before:
            # A chunk's number seeds the order of its rows, so a shuffle needs the true count.
            sample = before.sample if is_shuffled else before.quick_sample
            first += sample.count if sample else _UNCOUNTED_PORTIONS
        first_portions[route], before = first, source
    return first_portions


def _check_apart(sources: Mapping[Route, SourceNode]) -> None:
    splits = {route: source.transform.split or "train" for route, source in sources.items()}
    if len(set(splits.values())) < 2:
        return
    with_records = (source for source in sources.values() if not source.found.are_documents)
    files = dict.fromkeys(file for source in with_records for file in source.plan.files)
    originals = copies_among(list(files))
    bound_for: dict[tuple[str, Route], str] = {}
    for route, source in sources.items():
        copies = source.found.whole_shards(
            {f: originals[f] for f in source.plan.files if f in originals}
        )
        for file in filterfalse(source.transform.reads_a_part_of, source.plan.files):
            path = copies.get(file, file.path)
            other = bound_for.setdefault((path, route[1:]), splits[route])
            if other != splits[route]:
                what = path if path == file.path else f"{path}, of which {file.path} is a copy,"
                raise JobError(f"{what} is in the input of both {other} and {splits[route]}.")
