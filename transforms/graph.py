"""Records where our transforms stand in a pipeline, so that a sink knows what feeds it.

A source must know what the sink has staged, but the sink is applied last. So under `beam_jobs.run`
each of our transforms first leaves a placeholder, and is expanded in that place once the whole
graph is known. In a plain pipeline it is expanded at once.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor, PTransformOverride

from trainshards.ops.step import Step, refuse_as_transform
from trainshards.tokenizer.saved import SavedTokenizer

N = TypeVar("N", bound="Node")


class DescribedTransform(beam.PTransform):
    """A transform that can list the settings which decide its rows.

    Attributes:
        revision: Raised when a release corrects the rows, so that older outputs are not up to date.
            An instance sets it if the correction concerns only some settings or tokenizers.
        tokenizer: The tokenizer that makes its ids. A sink saves it with the output.
        recorded: Settings that a sink puts into the manifest, for the loaders.
        notices: Messages to show the user before the run.
    """

    revision: int = 0
    tokenizer: SavedTokenizer | None = None
    recorded: Mapping[str, Any] = {}
    notices: Sequence[str] = ()

    def description(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns its entry in the manifest's `pipeline`, from which the fingerprint is made."""
        revision = {"revision": self.revision} if self.revision else {}
        return {"name": type(self).__name__, **revision, "settings": dict(settings)}


def settings_of(work: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass that decide rows, with nested dataclasses flattened.

    A field is left out if it has `compare=False`, or if the method `unused` names it.
    """
    unused = dict(work.unused()) if hasattr(work, "unused") else {}
    settings: dict[str, Any] = {}
    for one in dataclasses.fields(work):
        if not one.compare or one.name in unused:
            continue
        value = getattr(work, one.name)
        value = value.fingerprint if isinstance(value, SavedTokenizer) else value
        more = settings_of(value) if dataclasses.is_dataclass(value) else {one.name: value}
        assert settings.keys().isdisjoint(more), "one setting would hide another"
        settings |= more
    return settings


@dataclass(frozen=True)
class Branch:
    """One path by which chunks reach a place in the pipeline. A Flatten joins several.

    Attributes:
        nodes: Our source and our steps on the path, in order.
        collections: The collections that the chunks pass through.
        foreign: The label of the first transform on the path that is not ours, if there is one.
        before_dicts: The input of each ChunksToDicts on the path.
    """

    nodes: tuple["Node", ...] = ()
    collections: tuple[beam.PCollection, ...] = field(default=(), compare=False)
    foreign: str | None = None
    before_dicts: tuple[beam.PCollection, ...] = ()

    @property
    def route(self) -> tuple[int, ...]:
        """The numbers of its nodes. The key of each chunk that takes this path carries them."""
        return tuple(node.number for node in self.nodes)


class Node:
    """Says where one of our transforms is applied. It holds nothing that a run decides.

    A transform that is applied twice has two nodes.

    Attributes:
        number: Its place among the graph's nodes.
        feeders: Each path by which chunks reach it.
        above: Our sources and steps on those paths, each once, path by path from the source down.
    """

    def __init__(self, transform: Any, inputs: Sequence[Any]) -> None:
        self.transform, self.inputs = transform, inputs
        self.graph = Graph.of(inputs[0].pipeline)
        self.number = len(self.graph.nodes)
        self.feeders = [branch for value in inputs for branch in self.graph.branches_to(value)]
        self.above = list(dict.fromkeys(node for branch in self.feeders for node in branch.nodes))
        self._placeholder = _Placeholder()

    def add(self) -> beam.PCollection:
        """Adds the node to its graph, and returns its output."""
        inputs = self.inputs[0] if len(self.inputs) == 1 else tuple(self.inputs)
        if self.graph.is_deferred:
            self.output = inputs | "Run" >> self._placeholder
        else:
            self.output = self.expand_now(inputs)
        self.graph.nodes.append(self)
        return self.output

    def expand_now(self, inputs: Any) -> beam.PCollection:
        """Plans and expands the transform in a plain pipeline, where nothing below it is known."""
        raise NotImplementedError

    def fill(self, expand: Callable[..., beam.PCollection], *arguments: Any) -> None:
        """Replaces the placeholder with what `expand(inputs, *arguments)` applies."""
        expansion = _Expansion(self._placeholder, lambda inputs: expand(inputs, *arguments))
        self.graph.pipeline.replace_all([expansion])

    def all_above(self, kind: type[N]) -> list[N]:
        """Returns the nodes of one kind that feed it."""
        return [node for node in self.above if isinstance(node, kind)]

    def branches(self) -> list[Branch]:
        """Returns the paths that lead to its output."""
        return [replace(one, nodes=(*one.nodes, self)) for one in self.feeders or [Branch()]]


@dataclass
class Graph:
    """Our nodes in one pipeline, in the order in which they were applied.

    Attributes:
        is_deferred: Whether nodes leave placeholders, as they do under `beam_jobs.run`.
        before_dicts: The input of each ChunksToDicts, by its output.
        planned: In a plain pipeline, the planned form of each source and step.
    """

    pipeline: beam.Pipeline
    is_deferred: bool
    nodes: list[Node] = field(default_factory=list)
    before_dicts: dict[beam.PCollection, beam.PCollection] = field(default_factory=dict)
    planned: dict[Node, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, pipeline: beam.Pipeline, *, is_deferred: bool = False) -> "Graph":
        """Returns a pipeline's graph. The first call makes it, and keeps it on the pipeline."""
        if not hasattr(pipeline, "_beam_jobs_graph"):
            pipeline._beam_jobs_graph = cls(pipeline, is_deferred)
            pipeline.apply = functools.partial(_apply_unless_step, pipeline.apply)
        return pipeline._beam_jobs_graph

    def all(self, kind: type[N]) -> list[N]:
        """Returns the nodes of one kind."""
        return [node for node in self.nodes if isinstance(node, kind)]

    def branches_to(self, value: Any) -> list[Branch]:
        """Returns all the paths that lead to a collection, and none for the pipeline's start."""
        nodes_by_output = {node.output: node for node in self.nodes}

        @functools.cache
        def walk(collection: beam.PCollection) -> list[Branch]:
            node = nodes_by_output.get(collection)
            found = node.branches() if node else through_other_transform(collection)
            return [replace(one, collections=(*one.collections, collection)) for one in found]

        def through_other_transform(collection: beam.PCollection) -> list[Branch]:
            transform, inputs = collection.producer.transform, collection.producer.inputs
            found = [b for one in inputs if isinstance(one, beam.PCollection) for b in walk(one)]
            if isinstance(transform, beam.Flatten) and found:
                return found
            label, chunks = transform.label, []
            if collection in self.before_dicts:
                label, chunks = "ChunksToDicts", [self.before_dicts[collection]]
            marked = (
                replace(b, foreign=b.foreign or label, before_dicts=(*b.before_dicts, *chunks))
                for b in found or [Branch()]
            )
            return list(dict.fromkeys(marked))

        return walk(value) if isinstance(value, beam.PCollection) else []

    # The methods below tell our transforms by their placeholders, so they serve until those are
    # filled.

    def foreign_transforms(self) -> list[AppliedPTransform]:
        """Returns the applied transforms that are neither ours nor a Flatten."""
        ours = _Placeholder | beam.Flatten
        return [one for one in self._leaves() if not isinstance(one.transform, ours)]

    def shares_chunks_with_others(self) -> bool:
        """Whether a foreign transform feeds one of our nodes, or reads chunks from one."""
        if any(branch.foreign for node in self.nodes for branch in node.feeders):
            return True
        read = (value for one in self.foreign_transforms() for value in _read_by(one))
        return any(branch.nodes for value in read for branch in self.branches_to(value))

    def is_only_reader(self, node: Node) -> bool:
        """Whether all that is above a node feeds that node alone, and by a single path."""
        readers = Counter(value for one in self._leaves() for value in _read_by(one))
        return all(readers[one] == 1 for branch in node.feeders for one in branch.collections)

    def _leaves(self) -> list[AppliedPTransform]:
        """Returns the applied transforms that are not made of others."""
        found: list[AppliedPTransform] = []
        visitor = PipelineVisitor()
        visitor.visit_transform = found.append
        self.pipeline.visit(visitor)
        return [one for one in found if one.transform is not None]  # an empty pipeline's root


def _apply_unless_step(apply: Callable[..., Any], transform: Any, *rest: Any, **named: Any) -> Any:
    """Explains `chunks | step`. Beam hands that to the pipeline, and never asks the step itself."""
    if isinstance(transform, Step):
        refuse_as_transform(transform)
    return apply(transform, *rest, **named)


def _read_by(applied: AppliedPTransform) -> list[Any]:
    return [*applied.inputs, *(side.pvalue for side in applied.side_inputs)]


class _Placeholder(beam.PTransform):
    """Stands for one of our transforms until the run expands it."""

    def expand(self, inputs: Any) -> beam.PCollection:
        return beam.PCollection.from_(inputs[0] if isinstance(inputs, tuple) else inputs)

    def get_windowing(self, _: Any) -> beam.Windowing:
        return beam.Windowing(beam.window.GlobalWindows())


class _Expansion(beam.PTransform, PTransformOverride):
    """The transform that replaces a placeholder, and Beam's rule for making that swap."""

    def __init__(self, placeholder: _Placeholder, expand: Callable[[Any], Any]) -> None:
        super().__init__()
        self._placeholder, self._expand = placeholder, expand

    def __reduce__(self) -> tuple[Any, ...]:
        # Beam pickles even an expanded transform, and `expand` holds the whole graph.
        return beam.PTransform, ()

    def expand(self, inputs: Any) -> beam.PCollection:
        return self._expand(inputs)

    def matches(self, applied: AppliedPTransform) -> bool:
        return applied.transform is self._placeholder

    def get_replacement_transform_for_applied_ptransform(self, _: Any) -> beam.PTransform:
        return self
