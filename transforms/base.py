"""The base classes of sources and steps, and how each is planned and expanded.

A source or a step has three forms. The transform is what the user applies. Its node says where it
stands in the graph. Its planned form adds what is decided about it there, such as the files to read
or the function to apply, and expands into Beam's transforms.

The nodes are numbered in the order in which they were applied. A chunk's route lists the numbers of
the nodes that it has passed, which tells the sink by which way it came.
"""

import functools
import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypedDict

import apache_beam as beam

from trainshards.catalog.copies import COPY, copies_among, copy_notices, refuse_copies
from trainshards.core.chunk import Chunk, ChunkFunction, apply_all
from trainshards.core.display import one_line
from trainshards.core.errors import UsageError
from trainshards.formats.base import Format
from trainshards.inputs.found import Found
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.options import globs_of
from trainshards.inputs.plan import Plan, Source
from trainshards.inputs.read_task import PortionSample, sample_portions
from trainshards.sink.appending.known_inputs import KnownInputs
from trainshards.sink.staging.chunks import Staged
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Skipped
from trainshards.storage.locations import Location
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer
from transforms.graph import DescribedTransform, Node, settings_of
from transforms.reading import Reading, TaskBatch, create_batches


class _ChunkCoder(beam.coders.Coder):
    """Pickles chunks, and estimates their size cheaply.

    Beam samples the sizes of elements, and by default encodes them to learn those.
    """

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        # A collection of chunks may also hold a Staged, or a TaskBatch where steps are fused.
        return value.table.nbytes if isinstance(value, Chunk) else len(self.encode(value))


class SourceArguments(TypedDict, total=False):
    """The keyword arguments that the sources share. The package's docstring describes them."""

    include: str | Sequence[str]
    exclude: str | Sequence[str]
    limit: int | None
    keep: Sequence[str]
    split: str | None


class TextSourceArguments(SourceArguments, total=False):
    """The keyword arguments of a source whose files may be text."""

    encoding: str | None


@beam.typehints.with_output_types(Chunk)
class Read(DescribedTransform):
    """A source. It completes `source` with `reading`, the arguments that the sources share.

    Attributes:
        takes: Declares which of those arguments it takes.
        split: The split of the output that its rows go to.
        groups_records: Whether it marks the records that a split by content must keep together.
        kept: Declares the kept columns, where the input has columns already.
    """

    takes: ClassVar[type] = TextSourceArguments
    groups_records = False
    kept: KeptAmongColumns | None = None

    def __init__(self, source: Source, reading: Mapping[str, Any]) -> None:
        super().__init__()
        for name in reading.keys() - self.takes.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
        settings = dict(reading)
        self.split = split = settings.pop("split", None)
        if split is not None and (not re.fullmatch(r"[\w-]+", split) or split == TOKENIZER_FOLDER):
            raise UsageError(f"split must be a plain name such as 'validation', got {split!r}")
        globs = globs_of(settings.pop("include", ()), settings.pop("exclude", ()))
        self.source = replace(source, globs=globs, **settings)

    def default_label(self) -> str:
        """Names the input, so that two sources of one kind need no labels."""
        return f"{type(self).__name__}({one_line(os.path.basename(self.source.patterns[0]))})"

    def reads_a_part_of(self, file: InputFile) -> bool:
        """Whether the file holds several splits, of which this source takes only its own."""
        return False

    def inherited(self, plan: Plan) -> tuple[SavedTokenizer | None, Mapping[str, Any]]:
        """Returns the tokenizer and the settings that come with the input itself."""
        return None, {}

    def side_files(self, plan: Plan) -> Sequence[Format]:
        """Returns the formats for the auxiliary columns that come with the input."""
        return ()

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Lists the input at once in a plain pipeline, and only later under `beam_jobs.run`."""
        return SourceNode(self, [begin]).add()


class SourceNode(Node):
    """A source in a pipeline."""

    transform: Read

    def expand_now(self, inputs: Any) -> beam.PCollection:
        """Plans to read all of the input."""
        source = self.graph.planned[self] = PlannedSource(self, Found(self.transform.source, ()))
        return source.expand(inputs, ReadChoices())


@dataclass(frozen=True)
class ReadChoices:
    """How a source is to be read, given the state of the outputs that it feeds.

    Attributes:
        is_wanted: False if all that it feeds is up to date.
        needs_trial: Whether the worker that cuts the input is to try a sample of it first.
        target: That of a sink which it feeds. A large plan is staged there.
        resumed: The target of its only sink, if it is to skip the chunks that are staged there.
        writers: If that sink is to write its shards once, the number of workers.
    """

    is_wanted: bool = True
    needs_trial: bool = False
    target: Target | None = None
    resumed: Target | None = None
    writers: int | None = None


class PlannedSource:
    """A source, with the files that it is to read. It lists and cuts them on first use.

    Attributes:
        found: All the files that the source would read, before copies are left out.
        requires_kept: Whether its kept fields are to be written, so that each record needs them.
    """

    def __init__(self, node: SourceNode, found: Found, held: KnownInputs | None = None) -> None:
        """`held` has the files that are in the output already, if the run appends."""
        self.node, self.transform, self.found, self._held = node, node.transform, found, held
        self.requires_kept = found.source.requires_kept

    @functools.cached_property
    def _left_out(self) -> dict[InputFile, str]:
        """The files whose content the output has or gets anyway, each with its original's path."""
        found = self.found
        known = self._held.among(found) if self._held else {}
        if not found.source.takes_files_apart:
            return found.whole_shards(known)
        files = [
            f for f in found.plan.files if f.path not in found.document_paths and f not in known
        ]
        left_out = found.whole_shards(known | copies_among(files))
        if found.source.reads_paths:
            refuse_copies({file.path: left_out[file] for file in files if file in left_out})
        return left_out

    @property
    def copies(self) -> dict[InputFile, str]:
        """The files that are left out for their content, and that the output does not list yet."""
        left_out = self._left_out.items()
        return {f: path for f, path in left_out if not (self._held and self._held.is_listed(f))}

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that reads each file's content once, and none that the output holds."""
        if not self._left_out:
            return self.found.plan
        held = {file.path: (file.size, file.version) for file in self._left_out}
        plan = self.found.source.plan(self.found.exclude, held)
        copies = (
            Skipped(f.path, f.size, COPY) for f, path in self.copies.items() if f.path != path
        )
        notices = (*plan.notices, *copy_notices(self.copies))
        return replace(plan, notices=notices, skipped=[*plan.skipped, *copies])

    @functools.cached_property
    def sample(self) -> PortionSample:
        """A sample of the portions. It cuts the whole input here, however long that takes."""
        return sample_portions(self.plan)

    @property
    def quick_sample(self) -> PortionSample | None:
        """The sample, or None if cutting the input is slow and therefore left to the workers."""
        return self.sample if self.plan.is_quick_to_cut else None

    def describe(self) -> dict[str, Any]:
        """Returns its entry for the fingerprint, which only counts the files."""
        own = {"split": self.transform.split, "files": len(self.plan.files)}
        if self.found.source.reads_paths:  # moving a file may then change the rows
            paths = json.dumps([file.path for file in self.plan.files]).encode()
            own["paths_digest"] = hashlib.sha256(paths).hexdigest()[:32]
        settings = settings_of(self.transform.source).items()
        return self.transform.description(
            {name: value for name, value in settings if name not in self.plan.unused} | own
        )

    def expand(
        self, begin: beam.pvalue.PBegin, choices: ReadChoices, is_fused: bool = False
    ) -> beam.PCollection:
        """Spreads batches of portions over the workers, and reads them unless a fused sink will."""
        read, source = self.transform, self.transform.source
        if choices.is_wanted:
            # A limit and a mixture read only a part of each file, which gives no digest of it.
            digests = self.node.graph.is_deferred and source.takes_files_apart and not source.limit
            route = (self.node.number,)
            reading = Reading(
                self.plan,
                route,
                read.split,
                choices.needs_trial,
                digests,
                read.kept,
                choices.writers,
            )
            batches = create_batches(begin, reading, self.quick_sample, choices.target)
        else:
            batches = begin | "Portions" >> beam.Create([]).with_output_types(TaskBatch)
        if is_fused:
            return batches
        read_batches = beam.FlatMap(TaskBatch.read, choices.resumed).with_output_types(Chunk)
        return batches | "Read" >> read_batches


@beam.typehints.with_input_types(Chunk)
@beam.typehints.with_output_types(Chunk)
class StepTransform(DescribedTransform):
    """The transform that puts a step into a pipeline.

    `work` is the step: a frozen dataclass that extends `Step`, and whose fields go into the
    fingerprint. It is called with each chunk that has rows, and gives one chunk or several. The
    local runner calls its `setup` ahead of time, and elsewhere it loads what it needs on first use.

    Attributes:
        also_writes: Formats for the auxiliary columns that it makes.
        needs_format: A format that the sink must write. It replaces the sink's own of that name.
        split_field: The field of the records by which it splits them.
        read_fields: The fields of the records that it reads, from `Places.fields`.
        reads_paths: Whether it judges records by their file's path, so that no copy of a file can
            stand for another.
        worker_files: The files that its workers open, and so must be able to reach.
    """

    also_writes: Sequence[Format] = ()
    needs_format: Format | None = None
    split_field: str | None = None
    read_fields: Sequence[str] = ()
    reads_paths = False
    worker_files: Sequence[Location] = ()

    def __init__(self, work: Any) -> None:
        super().__init__()
        self.work = work

    def adds_field(self, name: str) -> bool:
        """Whether it gives each record this field, so that the source need not."""
        return False

    def work_at(self, node: "PlannedStep") -> Any:
        """The work at one place in a pipeline. A step overrides it to look at what is above."""
        return self.work

    def staged_for(self, work: Any, targets: Sequence[Target]) -> Any:
        """The work as the workers get it. A step overrides it to stage what is large in it."""
        return work

    def recorded_for(self, work: Any) -> Mapping[str, Any]:
        """The settings for the manifest, given what `work_at` returned."""
        return self.recorded

    def describe(self, work: Any) -> dict[str, Any]:
        """Its entry for the fingerprint. Raises NoDigestError if a user's function has none."""
        return self.description(settings_of(work))

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Adds a node for each application, so that one step can be used in several places."""
        return StepNode(self, chunks).add()


class StepNode(Node):
    """A step in a pipeline.

    Attributes:
        name: What a user's step is called in messages and in the manifest.
    """

    transform: StepTransform

    def __init__(self, transform: StepTransform, chunks: beam.PCollection, name: str = "") -> None:
        super().__init__(transform, [chunks])
        self.name = name

    @property
    def reads_paths(self) -> bool:
        """Whether the step judges records by their file's path."""
        return self.transform.reads_paths

    def expand_now(self, inputs: Any) -> beam.PCollection:
        """Plans the step from what is above it."""
        step = self.graph.planned[self] = PlannedStep(self, self.graph.planned)
        for source in step.sources if self.reads_paths else ():
            # It was planned without knowing of this step. Planning it anew raises for any copy.
            found = Found(replace(source.found.source, reads_paths=True), ())
            _ = PlannedSource(source.node, found).plan
        return step.expand(inputs, step.work)


class PlannedConsumer:
    """A step or a sink, with the planned sources and steps that feed it.

    Attributes:
        above: Those sources and steps, each once, path by path from the source down.
        sources: The sources among them, in the order in which they were flattened.
        steps: The steps among them.
        paths: The source and the steps on each of the node's `feeders`.
    """

    def __init__(self, node: Node, planned: Mapping[Node, "PlannedSource | PlannedStep"]) -> None:
        self.node, self.transform, self.graph = node, node.transform, node.graph
        self.above = [planned[one] for one in node.above]
        self.sources = [one for one in self.above if isinstance(one, PlannedSource)]
        self.steps = [one for one in self.above if isinstance(one, PlannedStep)]
        self.paths = [[planned[one] for one in branch.nodes] for branch in node.feeders]


class PlannedStep(PlannedConsumer):
    """A step, with all that it may look at to settle its work. `work_at` gets this."""

    node: StepNode
    transform: StepTransform

    @property
    def name(self) -> str:
        """What a user's step is called in messages and in the manifest."""
        return self.node.name

    @functools.cached_property
    def work(self) -> ChunkFunction:
        """The function that it applies to each chunk."""
        return self.transform.work_at(self)

    def describe(self) -> dict[str, Any]:
        """Returns its entry for the fingerprint. Raises NoDigestError if its code has no digest."""
        return self.transform.describe(self.work)

    def expand(self, elements: beam.PCollection, work: ChunkFunction | None) -> beam.PCollection:
        """Applies `work`. Where steps are fused there is none, since the sink will apply it."""
        apply = beam.FlatMap(_pass_step, work, self.node.number).with_output_types(Chunk)
        return elements | "Apply" >> apply


def _pass_step(element: Any, work: ChunkFunction, number: int) -> Iterable[Any]:
    """Adds a step's number to an element's route, and applies the step if the element has rows."""
    if isinstance(element, Staged):
        return [element]
    if isinstance(element, TaskBatch):
        return [replace(element, route=(*element.route, number))]
    key = element.key._replace(route=(*element.key.route, number))
    return apply_all(replace(element, key=key), [work])


beam.coders.registry.register_coder(Chunk, _ChunkCoder)
