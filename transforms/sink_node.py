"""A sink in a pipeline: derives its target from the sources and the steps above it."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam

from trainshards.catalog.copies import copies_among
from trainshards.catalog.manifest import Manifest, files_of
from trainshards.cleaning.filter import Filter
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.errors import JobError, UsageError
from trainshards.core.rows import account_of
from trainshards.core.stretches import even_shard_count, keep_busy
from trainshards.formats import FORMATS
from trainshards.formats.base import Format
from trainshards.formats.plugins import is_plug_in
from trainshards.inputs.plan import SKIPPED, USUAL_COMPRESSION, skipped_entries
from trainshards.ops.user.digest import NoDigestError
from trainshards.ops.user.step import UserStep
from trainshards.sink.options import Permissions
from trainshards.sink.provenance.file_lists import clear_lists, stage_list
from trainshards.sink.provenance.identity import TOKENIZER_COMMIT, entry_of, make_identity
from trainshards.sink.provenance.plug_ins import code_of, formats_read_by
from trainshards.sink.provenance.recipe import check_digests, with_files, with_tokenizer
from trainshards.sink.publishing.lock import locked
from trainshards.sink.publishing.publish import finish_interrupted_publish
from trainshards.sink.resume import check_may_write
from trainshards.sink.sources import Sources
from trainshards.sink.target import OWN_PIPELINE, Command, Target
from trainshards.storage.listing import is_within
from trainshards.tasks.finetune.options import virtual_ids
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.trainers import TRAINERS
from transforms import two_pass
from transforms.base import PlannedConsumer, PlannedSource, PlannedStep
from transforms.graph import Branch, DescribedTransform, Graph, Node

_LOGGER = logging.getLogger(__name__)
_UNCOUNTED_PORTIONS = 2**32  # the numbers that are set aside for a source which the workers cut
_CHUNKS_PER_GROUP = 256
_MOST_CHUNKS_FOR_ONE_WORKER = 1024

_Route = tuple[int, ...]


class SinkNode(Node):
    """A sink in a pipeline.

    Its first input is the rows. For each ChunksToDicts above it, a further input brings the counts
    and rejects that the dicts could not carry.
    """

    def __init__(self, transform: DescribedTransform, chunks: beam.PCollection) -> None:
        graph = Graph.of(chunks.pipeline)
        for other in graph.all(SinkNode):
            outer, inner = sorted([str(other.transform.output), str(transform.output)], key=len)
            if is_within(inner, outer):
                raise UsageError(
                    f"two sinks write to {outer}; Flatten their input, or give each its own folder"
                )
        unpacked = dict.fromkeys(one for b in graph.branches_to(chunks) for one in b.before_dicts)
        accounts = [one | f"Account{n}" >> beam.Map(account_of) for n, one in enumerate(unpacked)]
        super().__init__(transform, [chunks, *accounts])

    def expand_now(self, inputs: Any) -> beam.PCollection:
        """Checks the folder at once, since no code of ours runs around a plain pipeline.

        For the same reason it cannot hold the lock, resume or append.
        """
        if self.transform.permissions.append:
            raise UsageError("append=True needs the pipeline to run under beam_jobs.run")
        sink = PlannedSink(self, self.graph.planned, Command(), self.transform.permissions)
        with locked(sink.target.output):
            finish_interrupted_publish(sink.target.output)
            check_may_write(sink.target, sink.input_files, _LOGGER.warning)
        sink.stage_side_files()
        return sink.expand(inputs, sink.target)

    def branches(self) -> list[Branch]:
        """Ends all paths, since a sink gives a manifest and no chunks."""
        return [Branch(foreign=type(self.transform).__name__)]


class PlannedSink(PlannedConsumer):
    """A sink, with its target. Making one plans its sources and its steps.

    Attributes:
        user_steps: Those of its steps that run code of the user's.
        input_files: The files that its sources are to read.
        copies: The files that they leave out for their content, each with its original's path.
        tokenizer: The tokenizer that all its ids are from.
        no_fingerprint: Why the output has no fingerprint, if it has none.
    """

    def __init__(
        self,
        node: SinkNode,
        planned: Mapping[Node, PlannedSource | PlannedStep],
        command: Command,
        permissions: Permissions,
        earlier: Manifest | None = None,
    ) -> None:
        """`earlier` is the manifest of the output that the run appends to."""
        super().__init__(node, planned)
        self.user_steps = [one for one in self.steps if isinstance(one.transform.work, UserStep)]
        self.input_files = [file for source in self.sources for file in source.plan.files]
        self.copies = {file: path for one in self.sources for file, path in one.copies.items()}
        recorded = [step.transform.recorded_for(step.work) for step in self.steps]
        self._inherited = [source.transform.inherited(source.plan) for source in self.sources]
        self.tokenizer = self._shared_tokenizer()
        settings = self._settings(recorded, command)

        description, self.no_fingerprint = None, None
        try:
            description = self._description(command) if self.graph.is_deferred else None
        except NoDigestError as error:
            self.no_fingerprint = str(error)
        identity = make_identity(
            command.job,
            settings | dict(self.transform.recorded),
            self.tokenizer.facts if self.tokenizer else None,
            self.input_files,
            description,
            earlier["fingerprint"] if earlier else None,
        )
        shards = self.transform.shards
        settings_of_input = (settings.get("converted_from") or {}).get("settings", {})
        target = Target(
            self.transform.output,
            (*self._formats(), *self._side_formats()),
            identity,
            shards.num_shards,
            shards.seed if shards.shuffle else None,
            permissions,
            self._with_digests(command),
            earlier=earlier,
            has_virtual_ids=any(virtual_ids(settings)) or any(virtual_ids(settings_of_input)),
            has_user_code=bool(self.user_steps) and command.job == OWN_PIPELINE,
            sources=self._funnel_sources(command),
        )
        self.target = self._with_portion_numbers(target)

    @property
    def file_bytes(self) -> int:
        """The size of its input. A file counts once for each path by which it comes here."""
        return sum(file.size for one in self._by_route.values() for file in one.plan.files)

    def stage_side_files(self) -> None:
        """Stages what the launcher adds to the output: the skipped files and the tokenizer."""
        clear_lists(self.target)
        stage_list(self.target, SKIPPED, skipped_entries([one.plan for one in self.sources]))
        if self.tokenizer:
            self.tokenizer.save(self.target.tokenizer, self.target.scratch)

    def expand(
        self, inputs: Any, target: Target, stage: beam.PTransform | None = None
    ) -> beam.PCollection:
        """Stages each input, then writes and publishes. A fused sink gives its own `stage`."""
        names = [
            one | f"Stage{number or ''}" >> (stage or beam.Map(two_pass.stage, target))
            for number, one in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        return two_pass.lay_out_and_publish(names, target)

    def _funnel_sources(self, command: Command) -> Sources:
        """Each path of the input is a source, but a recipe's source is one, whatever its paths."""
        if command.from_recipe.owner:
            return Sources(rest=self.transform.output.name)
        patterns = (path for source in self.sources for path in source.transform.source.patterns)
        documents = {
            f.path for source in self.sources for f in source.found.plan.documents if f.named
        }
        return Sources.given(patterns, documents)

    def _with_digests(self, command: Command) -> Command:
        """Adds to the command's recipe the digests that the workers will not compute.

        Raises JobError if the tokenizer or the files' sizes are not those that a recipe asks for.
        """
        if command.recipe is None or "sources" in command.recipe:
            return command
        recipe = with_tokenizer(command.recipe, self.tokenizer)
        if "input" in recipe and len(self.sources) == 1:  # a path on the hub has its commit there
            recipe["input"] = self.sources[0].transform.source.patterns
        # A mixture reads only some of each shard, but its manifest has the checksum.
        listed = {
            str(output.folder / file["path"]): {"crc32c": file["crc32c"]}
            for source in self.sources
            if not source.transform.source.takes_files_apart
            for output in getattr(source.plan, "outputs", ())
            for file in files_of(output.manifest)
        }
        expected = command.from_recipe.digests
        if self.input_files and (listed or expected):
            entries = [entry_of(file) | listed.get(file.path, {}) for file in self.input_files]
            known = with_files(recipe, entries)
            check_digests(expected, known["digests"])
            recipe = known if listed else recipe
        return replace(command, recipe=recipe)

    def _shared_tokenizer(self) -> SavedTokenizer | None:
        """Returns the tokenizer of the steps, the sink or the input. They must all agree."""
        transforms = [one.transform for one in (*self.steps, self)]
        used = [(transform.tokenizer, type(transform).__name__) for transform in transforms]
        used += [(tokenizer, "ReadShards") for tokenizer, _ in self._inherited]
        found = [(tokenizer, user) for tokenizer, user in used if tokenizer]
        for tokenizer, user in found[1:]:
            if tokenizer.definition() != found[0][0].definition():
                one, other = (
                    f"{name} ({each.facts['kind']}, {each.facts['vocab_size']:,} ids)"
                    for each, name in (found[0], (tokenizer, user))
                )
                raise UsageError(
                    f"{one} and {other} have different tokenizers, so their ids do not mix in "
                    f"{self.transform.output}. Use one tokenizer, or a sink for each."
                )
        return found[0][0] if found else None

    def _settings(self, of_steps: list[Mapping[str, Any]], command: Command) -> dict[str, Any]:
        """Returns the manifest's settings, from the sink, the steps, the input and the flags."""
        shards = self.transform.shards
        settings = {n: getattr(shards, n) for n in ("format", "num_shards", "shuffle", "seed")}
        for recorded in (*of_steps, *(inherited for _, inherited in self._inherited)):
            settings |= recorded
        # A flag that was left out has the value that a step chose for it.
        settings |= {
            n: v for n, v in command.settings.items() if v is not None or n not in settings
        }
        if self.tokenizer and self.tokenizer.commit:
            settings[TOKENIZER_COMMIT] = self.tokenizer.commit
        return settings

    def _description(self, command: Command) -> list[list[dict[str, Any]]]:
        """Describes each path for the fingerprint, or raises NoDigestError with the obstacle."""
        feeders = self.node.feeders
        for branch in feeders:
            if branch.foreign:
                raise NoDigestError(f"{branch.foreign} is not one of our steps")
        if len({branch.route for branch in feeders}) < len(feeders):
            raise NoDigestError("one collection is flattened with itself")
        entries: dict[Node, dict[str, Any]] = {one.node: one.describe() for one in self.sources}
        for step in self.steps:
            try:
                entries[step.node] = step.describe()
            except NoDigestError as error:
                raise NoDigestError(
                    f"the step {step.name!r} holds something that cannot be compared ({error}), "
                    "and states no version"
                ) from error
        own = self.transform.describe()
        trainers = [command.settings, *(entry["settings"] for entry in entries.values())]
        own["settings"] |= code_of(TRAINERS, (one.get("trainer") for one in trainers))
        own["settings"] |= code_of(FORMATS, self.transform.shards.format)
        for source in self.sources:
            entries[source.node]["settings"] |= code_of(FORMATS, formats_read_by(source.plan))
        if any(entry["settings"].get("version") is not None for entry in entries.values()):
            # Without a digest, nothing shows which options such a step reads.
            own["options"] = {
                n: v for n, v in command.settings.items() if command.effects[n] == "rows"
            }
        return [[*(entries[node] for node in branch.nodes), own] for branch in feeders]

    def _formats(self) -> list[Format]:
        """Returns the formats of the shards. A step may replace one with its trainer's variant."""
        formats = {format.name: format for format in self.transform.formats}
        for needed in filter(None, (step.transform.needs_format for step in self.steps)):
            if needed.name not in formats:
                raise UsageError(f"the trainer reads {needed.name}, so `format` must include it")
            if needed.prefers_one_shard and (self.transform.shards.num_shards or 1) > 1:
                raise UsageError("the trainer reads only one shard, so leave `num_shards` out")
            formats[needed.name] = needed
        size = self.tokenizer.facts["vocab_size"] if self.tokenizer else 0
        return [format.for_vocabulary(size) for format in formats.values()]

    def _side_formats(self) -> list[Format]:
        """Returns the formats for the auxiliary columns that the rows of every path have."""
        by_path = []
        for path in self.paths:
            own: list[Format] = []
            for one in path:
                if isinstance(one, PlannedSource):
                    own += one.transform.side_files(one.plan)
                else:
                    own += one.transform.also_writes
            by_path.append({format.name: format for format in own})
        return [one for n, one in by_path[0].items() if all(n in other for other in by_path)]

    @functools.cached_property
    def _by_route(self) -> dict[_Route, PlannedSource]:
        """The source of each path that begins with one of ours."""
        return {
            branch.route: path[0]
            for branch, path in zip(self.node.feeders, self.paths, strict=True)
            if path and isinstance(path[0], PlannedSource)
        }

    @property
    def _train_sources(self) -> list[PlannedSource]:
        """The source of each path that may bring rows for train."""
        return [one for one in self._by_route.values() if one.transform.split in (None, "train")]

    def _may_go_by_stretches(self, target: Target) -> bool:
        """Whether nothing is asked of the shards that only a second pass could give them."""
        format, *others = target.main_formats
        is_laid_out = target.num_shards or target.shuffle_seed is not None or target.earlier
        # A plug-in is promised the stats of the whole split.
        can_write = format.writes_early and not is_plug_in(format) and not others
        return can_write and not is_laid_out and target.is_planned and len(self._train_sources) == 1

    def source_to_write_once(self, workers: int) -> PlannedSource | None:
        """Gives the source whose stretches so many workers should write straight into shards."""
        if not (self.target.by_stretches and self.graph.is_only_reader(self.node)):
            return None
        (source,) = self._train_sources
        # A stretch that a filter empties has its neighbour read again, so there must be many.
        may_filter = any(isinstance(step.work, Filter | UserStep) for step in self.steps)
        least = 2 * workers if may_filter else workers
        if source.quick_sample:
            stretches = source.quick_sample.stretches
            return source if len(stretches) >= least and keep_busy(stretches, workers) else None
        # The worker that cuts the input has the last word.
        size = USUAL_COMPRESSION * sum(file.size for file in source.plan.files)
        return source if even_shard_count(size) >= least else None

    def _with_portion_numbers(self, target: Target) -> Target:
        """Numbers the portions through all sources, and sizes their groups for staging."""
        _check_splits_apart(self._by_route)
        feeders = self.node.feeders
        is_planned = len(self._by_route) == len(feeders) and not any(b.foreign for b in feeders)
        sources = {route: source for route, source in self._by_route.items() if source.plan.files}
        first_portions, first, before = {}, 0, None
        for route, source in sources.items():
            if before:
                # A chunk's number seeds the order of its rows, so a shuffle needs the true count.
                sample = before.quick_sample if target.shuffle_seed is None else before.sample
                first += sample.count if sample else _UNCOUNTED_PORTIONS
            first_portions[route], before = first, source
        target = replace(target, first_portions=first_portions, is_planned=is_planned)
        target = replace(target, by_stretches=self._may_go_by_stretches(target))

        samples = [source.quick_sample for source in sources.values() if source.quick_sample]
        if len(samples) < len(sources) or not is_planned:  # a job of unknown size counts as large
            return replace(target, portions_per_group=_CHUNKS_PER_GROUP, is_large=True)
        portions = sum(sample.count for sample in samples)
        chunks = max(1, portions, sum(sample.size for sample in samples) // TARGET_BYTES)
        return replace(
            target,
            portions_per_group=max(1, _CHUNKS_PER_GROUP * portions // chunks),
            is_large=chunks > _MOST_CHUNKS_FOR_ONE_WORKER,
        )


def _check_splits_apart(sources: Mapping[_Route, PlannedSource]) -> None:
    """Raises JobError if a file, or a copy of it, takes the same steps into two splits."""
    splits = {route: source.transform.split or "train" for route, source in sources.items()}
    if len(set(splits.values())) < 2:
        return
    files = dict.fromkeys(
        file
        for one in sources.values()
        for file in one.plan.files
        if file.path not in one.found.document_paths
    )
    originals = copies_among(list(files))
    bound_for: dict[tuple[str, _Route], str] = {}
    for route, source in sources.items():
        copies = source.found.whole_shards(
            {file: originals[file] for file in source.plan.files if file in originals}
        )
        for file in source.plan.files:
            if source.transform.reads_a_part_of(file):
                continue
            path = copies.get(file, file.path)
            other = bound_for.setdefault((path, route[1:]), splits[route])
            if other != splits[route]:
                what = path if path == file.path else f"{path}, of which {file.path} is a copy,"
                raise JobError(f"{what} is in the input of both {other} and {splits[route]}.")
