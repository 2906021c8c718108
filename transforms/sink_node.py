"""A sink in a pipeline: from the graph above it to what its output is made of."""

import functools
import logging
from collections import Counter
from typing import Any

import apache_beam as beam

from trainshards.catalog.manifest import Manifest
from trainshards.core.errors import UsageError
from trainshards.core.rows import account_of
from trainshards.formats.base import Format
from trainshards.inputs.skipped import SKIPPED, skipped_entries
from trainshards.ops.user.digest import NoDigestError
from trainshards.ops.user.step import UserStep
from trainshards.sink.command import OWN_PIPELINE, Command
from trainshards.sink.options import Permissions
from trainshards.sink.provenance.identity import TOKENIZER_COMMIT, make_identity
from trainshards.sink.provenance.side_files import clear_lists, stage_list
from trainshards.sink.publishing.lock import locked
from trainshards.sink.publishing.publish import finish_interrupted_publish
from trainshards.sink.resume import check_may_write
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import is_within
from trainshards.tasks.finetune.options import virtual_ids
from trainshards.tokenizer.saved import SavedTokenizer
from transforms import two_pass
from transforms.base import SourceNode, StepNode, sources_of
from transforms.graph import Branch, DescribedTransform, Graph, Node
from transforms.portion_numbers import with_portion_numbers

_LOGGER = logging.getLogger(__name__)


class SinkNode(Node):
    """A sink in a pipeline.

    Its first input is the rows. For each ChunksToDicts above it, a further input brings the counts
    and rejects that the dicts could not carry.

    Attributes:
        target: Set before it is expanded.
        finished: The manifest, if the output is up to date and nothing is to be written.
        earlier: The manifest of the output that it appends to.
        unknown: Why the output has no fingerprint, if it has none.
    """

    target: Target
    finished: Manifest | None = None
    earlier: Manifest | None = None
    unknown: str | None = None

    def __init__(self, transform: DescribedTransform, chunks: beam.PCollection) -> None:
        graph = Graph.of(chunks.pipeline)
        for other in graph.all(SinkNode):
            inner, outer = sorted(
                (str(one.output) for one in (transform, other.transform)), key=len, reverse=True
            )
            if is_within(inner, outer):
                raise UsageError(
                    f"two sinks write to {outer}; Flatten their input, or give each its own folder"
                )
        detours = dict.fromkeys(d for branch in graph.branches_to(chunks) for d in branch.detours)
        accounts = [one | f"Account{n}" >> beam.Map(account_of) for n, one in enumerate(detours)]
        super().__init__(transform, [chunks, *accounts])

    def add(self) -> beam.PCollection:
        """In a plain pipeline, it checks the folder and saves the tokenizer at once."""
        if not self.graph.is_deferred:
            if self.transform.permissions.append:
                raise UsageError("append=True needs the pipeline to run under beam_jobs.run")
            # Nothing in a plain pipeline runs before and after it, to hold a lock or to resume.
            self.set_target(Command(), self.transform.permissions)
            with locked(self.target.output):
                finish_interrupted_publish(self.target.output)
                check_may_write(self.target, self.input_files, _LOGGER.warning)
            clear_lists(self.target)
            self.stage_skipped()
            if self.tokenizer:
                self.tokenizer.save(self.target.tokenizer, self.target.scratch)
        return super().add()

    def branches(self) -> list[Branch]:
        """Its manifest is no chunk, so no way leads through."""
        return [Branch(foreign=type(self.transform).__name__)]

    @functools.cached_property
    def steps(self) -> list[StepNode]:
        """Those above it, each once."""
        return [node for node in self.above if isinstance(node, StepNode)]

    @property
    def user_steps(self) -> list[StepNode]:
        """Those of its steps that run a function of the user's."""
        return [step for step in self.steps if isinstance(step.transform.work, UserStep)]

    @functools.cached_property
    def _inherited(self) -> list[tuple[SavedTokenizer | None, Any]]:
        return [source.transform.inherited(source.plan) for source in sources_of(self)]

    @functools.cached_property
    def tokenizer(self) -> SavedTokenizer | None:
        """The one that all the ids are from."""
        used = [
            (node.transform.tokenizer, type(node.transform).__name__)
            for node in (*self.steps, self)
        ]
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

    @property
    def input_files(self) -> list[InputFile]:
        """Those that its sources are to read."""
        return [file for source in sources_of(self) for file in source.plan.files]

    @property
    def copies(self) -> dict[InputFile, str]:
        """The files that its sources leave out for their content, each with its original's path."""
        return {file: path for one in sources_of(self) for file, path in one.copies.items()}

    def stage_skipped(self) -> None:
        """Stages the list of the files that its sources found and do not read."""
        plans = [source.plan for source in sources_of(self)]
        stage_list(self.target, SKIPPED, skipped_entries(plans))

    def set_target(self, command: Command, permissions: Permissions) -> None:
        """Plans the sources, and sets `target`."""
        sink = self.transform
        settings = {
            name: getattr(sink.shards, name) for name in ("format", "num_shards", "shuffle", "seed")
        }
        for recorded in (
            *(step.transform.recorded_for(step.work) for step in self.steps),
            *(inherited for _, inherited in self._inherited),
        ):
            settings |= recorded
        # A flag that was left out has the value that a step chose for it.
        settings |= {
            n: v for n, v in command.settings.items() if v is not None or n not in settings
        }
        if self.tokenizer and self.tokenizer.commit:
            settings[TOKENIZER_COMMIT] = self.tokenizer.commit
        identity = make_identity(
            command.job,
            settings | dict(sink.recorded),
            self.tokenizer.facts if self.tokenizer else None,
            self.input_files,
            self._described(command) if self.graph.is_deferred else None,
            self.earlier["fingerprint"] if self.earlier else None,
        )
        origin = settings.get("converted_from") or {}
        target = Target(
            sink.output,
            (*self._formats(), *self._side_files()),
            identity,
            sink.shards.num_shards,
            sink.shards.seed if sink.shards.shuffle else None,
            permissions,
            command,
            earlier=self.earlier,
            has_virtual_ids=any(
                any(virtual_ids(one)) for one in (settings, origin.get("settings", {}))
            ),
            has_user_code=bool(self.user_steps) and command.job == OWN_PIPELINE,
        )
        self.target = with_portion_numbers(target, self.feeders)

    def _side_files(self) -> list[Format]:
        """The formats for the auxiliary columns that all of its rows have."""
        by_branch = []
        for branch in self.feeders:
            own: list[Format] = []
            for node in branch.nodes:
                if isinstance(node, SourceNode):
                    own += node.transform.side_files(node.plan)
                else:
                    own += node.transform.also_writes
            by_branch.append({format.name: format for format in own})
        return [one for n, one in by_branch[0].items() if all(n in other for other in by_branch)]

    def _formats(self) -> list[Format]:
        formats = {format.name: format for format in self.transform.formats}
        for needed in filter(None, (step.transform.needs_format for step in self.steps)):
            if needed.name not in formats:
                raise UsageError(f"the trainer reads {needed.name}, so `format` must include it")
            if needed.prefers_one_shard and (self.transform.shards.num_shards or 1) > 1:
                raise UsageError("the trainer reads only one shard, so leave `num_shards` out")
            formats[needed.name] = needed
        size = self.tokenizer.facts["vocab_size"] if self.tokenizer else 0
        return [format.for_vocabulary(size) for format in formats.values()]

    @property
    def file_bytes(self) -> int:
        """The size of its input. A file counts once for each way by which it comes here."""
        sources: list[Any] = [self.graph.nodes[route[0]] for route in self.target.first_portions]
        return sum(file.size for source in sources for file in source.plan.files)

    def _described(self, command: Command) -> list[list[dict[str, Any]]] | None:
        if foreign := next((branch.foreign for branch in self.feeders if branch.foreign), None):
            self.unknown = f"{foreign} is not one of our steps"
            return None
        if max(Counter(branch.route for branch in self.feeders).values()) > 1:
            self.unknown = "one collection is flattened with itself"
            return None
        entries: dict[Node, dict[str, Any]] = {node: node.describe() for node in sources_of(self)}
        for step in self.steps:
            try:
                entries[step] = step.describe()
            except NoDigestError as error:
                self.unknown = (
                    f"the step {step.name!r} holds something that cannot be compared ({error}), "
                    "and states no version"
                )
                return None
        own = self.transform.describe()
        if any(entry["settings"].get("version") is not None for entry in entries.values()):
            # Without a digest, nothing shows which options such a step reads.
            own["options"] = {
                n: v for n, v in command.settings.items() if command.effects[n] == "rows"
            }
        return [[*(entries[node] for node in branch.nodes), own] for branch in self.feeders]

    def expand(self, inputs: Any) -> beam.PCollection:
        """Stages each input and publishes. An up-to-date output only gives its manifest."""
        if self.finished:
            return self.inputs[0].pipeline | beam.Create([two_pass.Pickled(self.finished)])
        names = [
            chunks | f"Stage{number or ''}" >> beam.Map(two_pass.stage, self.target)
            for number, chunks in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        return two_pass.lay_out_and_publish(names, self.target)
