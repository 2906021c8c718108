"""Prepares a pipeline for adding a part to its output."""

from contextlib import ExitStack

from beam_jobs.cli.console import notify
from trainshards.catalog.manifest import read_manifest
from trainshards.core.errors import UsageError
from trainshards.sink.layout.appending import check_may_append
from trainshards.sink.provenance.held import HeldFiles
from trainshards.sink.publishing.own_files import read_plan
from trainshards.sink.resume import check_is_whole, lock_and_recover
from transforms.base import sources_of
from transforms.sink_node import SinkNode


def take_earlier_output(sink: SinkNode, locks: ExitStack) -> None:
    """Locks the sink's output, if it has one, and tells the sources which files are in it."""
    folder, sources = sink.transform.output, sources_of(sink)
    if any(source.transform.source.limit for source in sources):
        raise UsageError("`append` takes whole files, so it excludes `limit`")
    if not all(source.transform.source.takes_files_apart for source in sources):
        raise UsageError("a mixture is of all its input at once, so it excludes `append`")
    others = (other for other in sink.graph.all(SinkNode) if other is not sink)
    if any(set(sources) & set(sources_of(other)) for other in others):
        raise UsageError("`append` needs a source for each sink, since each may lack other files")
    if not (read_manifest(folder) or read_plan(folder)):
        return
    with ExitStack() as lock:
        lock_and_recover(folder, lock, notify)
        if (manifest := read_manifest(folder)) is None:
            return
        locks.enter_context(lock.pop_all())

    sink.earlier, held = manifest, HeldFiles(folder, manifest)
    for source in sources:
        source.held = held


def check_can_grow(sink: SinkNode) -> None:
    """Refuses, from the first run on, an output that cannot grow, and later any other settings."""
    needed = (step.transform.needs_format for step in sink.steps)
    if any(format.has_one_file_per_split for format in sink.target.formats) or any(
        format and format.prefers_one_shard for format in needed
    ):
        raise UsageError("the trainer reads one file for each split, so `append` cannot add any")
    if sink.unknown:
        raise UsageError(f"`append` needs to know how the rows are made, and {sink.unknown}")
    if sink.earlier:
        check_may_append(sink.target, has_new_files=bool(sink.input_files))
        check_is_whole(sink.target)
