"""What all sources share, and what all steps share."""

import functools
import os
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam

from trainshards.catalog.selection import COPY
from trainshards.core.chunk import Chunk, ChunkFunction, apply_all
from trainshards.core.display import one_line
from trainshards.core.errors import UsageError
from trainshards.formats.base import Format
from trainshards.inputs.copies import Found, copies_among, copy_notices
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.plan import Plan, Source
from trainshards.inputs.portion_sample import PortionSample, sample_portions
from trainshards.sink.provenance.held import HeldFiles
from trainshards.sink.staging.kept import Kept
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Skipped
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer
from transforms import planning
from transforms.graph import DescribedTransform, Node, settings_of
from transforms.reading import Reading, TaskBatch, try_sample


class _ChunkCoder(beam.coders.Coder):
    """Tells a chunk's size cheaply. Beam samples sizes, and by default pickles to learn them."""

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        # Where a runner fuses the steps, their elements are tasks.
        return value.table.nbytes if isinstance(value, Chunk) else len(self.encode(value))


@beam.typehints.with_output_types(Chunk)
class Read(DescribedTransform):
    """A source. `split` names the split of the output that its rows go to.

    Attributes:
        groups_records: Whether it tells a split by content which records belong together.
        kept: Declares the kept columns, where the input has columns already.
    """

    groups_records = False
    kept: KeptAmongColumns | None = None

    def __init__(self, source: Source, split: str | None = None) -> None:
        super().__init__()
        if split is not None and (not re.fullmatch(r"[\w-]+", split) or split == TOKENIZER_FOLDER):
            raise UsageError(f"split must be a plain name such as 'validation', got {split!r}")
        self.source, self.split = source, split

    def default_label(self) -> str:
        """Names the input, so that two sources of one kind need no labels."""
        return f"{type(self).__name__}({one_line(os.path.basename(self.source.patterns[0]))})"

    def reads_a_part_of(self, file: InputFile) -> bool:
        """Whether the file holds several splits, of which this source takes only its own."""
        return False

    def inherited(self, plan: Plan) -> tuple[SavedTokenizer | None, Mapping[str, Any]]:
        """The tokenizer and the settings that come with the input itself."""
        return None, {}

    def side_files(self, plan: Plan) -> Sequence[Format]:
        """The formats for the auxiliary columns that come with the input."""
        return ()

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Lists the input at once in a plain pipeline, and only later under `beam_jobs.run`."""
        return SourceNode(self, [begin]).add()


class SourceNode(Node):
    """A source in a pipeline.

    Attributes:
        exclude: The output folders, which are never read.
        held: The files that the output has already, if the run appends.
        split_field: The field by which a step below splits, if one does.
        requires_kept: Whether its kept fields are to be written, so that each record needs them.
        is_wanted: False if all that it feeds is up to date.
        needs_trial: Whether a sample has yet to be tried, by the worker that cuts the input.
        parcel_target: The target of a sink that it feeds. A large plan is staged there.
        resumed: The target of its only sink, if it is to skip the chunks that are staged there.
    """

    transform: Read
    exclude: Sequence[str] = ()
    held: HeldFiles | None = None
    split_field: str | None = None
    requires_kept = False
    is_wanted = True
    needs_trial = False
    parcel_target: Target | None = None
    resumed: Target | None = None

    @functools.cached_property
    def found(self) -> Found:
        """Lists the input, once."""
        source = replace(
            self.transform.source, split_field=self.split_field, requires_kept=self.requires_kept
        )
        return Found(source, self.exclude)

    @functools.cached_property
    def _left_out(self) -> dict[InputFile, str]:
        """The files whose content the output has or gets anyway, each with its original's path."""
        found = self.found
        known = self.held.among(found) if self.held else {}
        if found.source.takes_files_apart and not found.are_documents:
            known |= copies_among([file for file in found.plan.files if file not in known])
        return found.whole_shards(known)

    @property
    def copies(self) -> dict[InputFile, str]:
        """The files that are left out for their content, and that the output does not list yet."""
        left_out = self._left_out.items()
        return {f: path for f, path in left_out if not (self.held and self.held.is_listed(f))}

    @functools.cached_property
    def plan(self) -> Plan:
        """Reads each content once, and none that the output holds."""
        if not self._left_out:
            return self.found.plan
        held = {file.path: (file.size, file.version) for file in self._left_out}
        plan = self.found.source.plan(self.exclude, held)
        copies = (
            Skipped(f.path, f.size, COPY) for f, path in self.copies.items() if f.path != path
        )
        notices = (*plan.notices, *copy_notices(self.copies))
        return replace(plan, notices=notices, skipped=[*plan.skipped, *copies])

    @functools.cached_property
    def sample(self) -> PortionSample:
        """Cuts the input here, however long that takes."""
        return sample_portions(self.plan)

    @property
    def quick_sample(self) -> PortionSample | None:
        """None if cutting the input is left to the workers."""
        return self.sample if self.plan.is_quick_to_cut else None

    def describe(self) -> dict[str, Any]:
        """The files themselves are compared apart, so their number is enough here."""
        own = {"split": self.transform.split, "files": len(self.plan.files)}
        settings = settings_of(self.transform.source).items()
        return self.transform.description(
            {n: v for n, v in settings if n not in self.plan.unused} | own
        )

    def try_input(self) -> None:
        """Raises JobError if a sample is hopeless, or leaves that to the worker that cuts it."""
        if self.quick_sample:
            try_sample(self.plan, self.quick_sample)
        else:
            self.needs_trial = True

    def create_batches(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        """Makes an element for each batch of portions. These pass a shuffle, and rows never do."""
        if not self.is_wanted:
            return planning.listed_batches(begin, [])
        source = self.transform.source
        # A limit and a mixture read only some of each file.
        digests = self.graph.is_deferred and source.takes_files_apart and not source.limit
        route = (self.number,)
        reading = Reading(
            self.plan, route, self.transform.split, self.needs_trial, digests, self.transform.kept
        )
        return planning.create_batches(begin, reading, self.quick_sample, self.parcel_target)

    def expand(self, inputs: Any) -> beam.PCollection:
        """Creates an element for each batch of portions, and reads it on a worker."""
        read = beam.FlatMap(_read, self.resumed).with_output_types(Chunk)
        return self.create_batches(inputs) | "Read" >> read


@beam.typehints.with_input_types(Chunk)
@beam.typehints.with_output_types(Chunk)
class Step(DescribedTransform):
    """A step. `work` is a frozen dataclass that takes a chunk, and gives one chunk or several.

    If `work` has a method `prepare`, an idle worker may call that before the first chunk.

    Attributes:
        also_writes: Formats for the auxiliary columns that it makes.
        needs_format: A format that the sink must write. It replaces the sink's own of that name.
        split_field: The field of the records by which it splits them.
    """

    also_writes: Sequence[Format] = ()
    needs_format: Format | None = None
    split_field: str | None = None

    def __init__(self, work: Any) -> None:
        super().__init__()
        self.work = work

    def work_at(self, node: "StepNode") -> Any:
        """The work at one place in a pipeline. A step overrides it to look at what is above."""
        return self.work

    def recorded_for(self, work: Any) -> Mapping[str, Any]:
        """The settings for the manifest, given what `work_at` returned."""
        return self.recorded

    def describe(self, work: Any) -> dict[str, Any]:
        """Its entry for the fingerprint. Raises NoDigestError if a user's function has none."""
        return self.description(settings_of(work))

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Adds a node for each application, so that one step can be used in several places."""
        return StepNode(self, [chunks]).add()


class StepNode(Node):
    """A step in a pipeline.

    Attributes:
        name: What a user's step is called in messages and in the manifest.
    """

    transform: Step
    name = ""

    @functools.cached_property
    def work(self) -> ChunkFunction:
        """The function that it applies to each chunk."""
        return self.transform.work_at(self)

    def describe(self) -> dict[str, Any]:
        """Its entry for the fingerprint. Raises NoDigestError if a user's function has none."""
        return self.transform.describe(self.work)

    def ask_for_split_field(self) -> None:
        """Has the sources above, which are not planned yet, hash the field that it splits by."""
        for source in sources_of(self) if (field := self.transform.split_field) else ():
            if source.split_field not in (None, field):
                raise UsageError(f"one source is split by {source.split_field!r} and by {field!r}")
            source.split_field = field

    def expand(self, inputs: Any) -> beam.PCollection:
        """Applies the work, and adds this node to the route in each chunk's key."""
        apply = beam.FlatMap(_apply, self.work, self.number).with_output_types(Chunk)
        return inputs | "Apply" >> apply


def sources_of(node: Node) -> list[SourceNode]:
    """Those that feed a node, each once, in the order in which they were flattened."""
    return [above for above in node.above if isinstance(above, SourceNode)]


def _read(batch: TaskBatch, resumed: Target | None) -> Iterable[Chunk | Kept]:
    return batch.read(resumed)


def _apply(chunk: Chunk | Kept, work: ChunkFunction, number: int) -> Iterable[Chunk | Kept]:
    if isinstance(chunk, Kept):
        return [chunk]
    key = chunk.key._replace(route=(*chunk.key.route, number))
    return apply_all(replace(chunk, key=key), [work])


beam.coders.registry.register_coder(Chunk, _ChunkCoder)
