"""A sink in a pipeline: from the graph above it to what its output is made of."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import apache_beam as beam

from trainshards.catalog.manifest import Manifest
from trainshards.core.errors import JobError, UsageError
from trainshards.core.rows import account_of
from trainshards.formats.base import Format
from trainshards.ops.user.digest import NoDigestError
from trainshards.sink.command import Command
from trainshards.sink.identity import make_identity
from trainshards.sink.lock import locked
from trainshards.sink.options import Permissions
from trainshards.sink.publish import finish_interrupted_publish
from trainshards.sink.resume import Remainder, check_may_write
from trainshards.sink.staging import Receipt
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held, is_within
from trainshards.tokenizer.saved import SavedTokenizer
from transforms import two_pass
from transforms.base import SourceNode, StepNode, sources_of
from transforms.graph import Branch, DescribedTransform, Graph, Node

_LOGGER = logging.getLogger(__name__)


class SinkNode(Node):
    """Its first input is the rows. Any others bring the account of rows that were dicts meanwhile.

    Attributes:
        target: Set before it is expanded.
        kept: The chunks that an earlier run staged.
        finished: The manifest, if the output is up to date and nothing is to be written.
        earlier: The manifest of the output that it appends to.
        held: The input files that are in that output.
        unknown: Why the output has no fingerprint, if it has none.
    """

    target: Target
    kept: Sequence[Receipt] = ()
    finished: Manifest | None = None
    earlier: Manifest | None = None
    held: Held = MappingProxyType({})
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
                check_may_write(self.target, _LOGGER.warning)
            if self.tokenizer:
                self.tokenizer.save(self.target.tokenizer, self.target.scratch)
        return super().add()

    def branches(self) -> list[Branch]:
        """Its manifest is no chunk, so no way leads through."""
        return [Branch(foreign=type(self.transform).__name__)]

    @functools.cached_property
    def steps(self) -> list[StepNode]:
        """Those above it, each once."""
        nodes = dict.fromkeys(node for branch in self.feeders for node in branch.nodes)
        return [node for node in nodes if isinstance(node, StepNode)]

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

    def set_target(self, command: Command, permissions: Permissions) -> None:
        """Plans the sources, and sets `target`."""
        sink = self.transform
        first_splits, splits = self._number_splits()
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
        identity = make_identity(
            command.job,
            settings | dict(sink.recorded),
            self.tokenizer.facts if self.tokenizer else None,
            self.input_files,
            self._described(command) if self.graph.is_deferred else None,
            self.earlier["fingerprint"] if self.earlier else None,
        )
        extra = {one.name: one for step in self.steps for one in step.transform.also_writes}
        is_planned = not any(b.foreign for b in self.feeders) and len(first_splits) == len(
            self.feeders
        )
        self.target = Target(
            sink.output,
            (*self._formats(), *extra.values()),
            identity,
            sink.shards.num_shards,
            sink.shards.seed if sink.shards.shuffle else None,
            permissions,
            command,
            first_splits,
            splits if is_planned else None,
            self.earlier,
        )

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

    def resume(self, remainder: Remainder) -> None:
        """Has the sources, which feed nothing else, read only what is left."""
        self.kept = remainder.kept
        for source, first in self._numbered_sources():
            own = range(first, first + len(source.plan.splits))
            source.parts_done = {
                n - first: parts for n, parts in remainder.splits.items() if n in own
            }

    def split_sizes(self) -> dict[int, int]:
        """Of the splits that are left to read, by their number here."""
        return {
            first + task.index: task.split.size
            for source, first in self._numbered_sources()
            for task in source.tasks()
        }

    def _numbered_sources(self) -> list[tuple[Any, int]]:
        return [
            (self.graph.nodes[route[0]], first) for route, first in self.target.first_splits.items()
        ]

    def _number_splits(self) -> tuple[dict[tuple[int, ...], int], int]:
        """Gives each branch's first number, and how many there are."""
        first_splits, total = dict[tuple[int, ...], int](), 0
        bound_for: dict[tuple[Any, ...], str] = {}
        for branch in self.feeders:
            source = branch.nodes[0] if branch.nodes else None
            if not isinstance(source, SourceNode) or branch.route in first_splits:
                continue
            first_splits[branch.route], total = total, total + len(source.plan.splits)
            split = source.transform.split or "train"
            for file in source.plan.files:
                if (other := bound_for.setdefault((file.path, branch.route[1:]), split)) != split:
                    raise JobError(f"{file.path} is in the input of both {other} and {split}.")
        return first_splits, total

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
            return self.inputs[0].pipeline | beam.Create([self.finished])
        receipts = [
            chunks | f"Stage{number or ''}" >> beam.Map(two_pass.stage, self.target)
            for number, chunks in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        return two_pass.lay_out_and_publish(receipts, self.target, self.kept)
