"""Plans the reading of TFRecord files, and infers their schema from the start of each."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainshards import storage
from trainshards.catalog.selection import skip_copies
from trainshards.core.columns import Column
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.names import spelling_of
from trainshards.formats.tfrecord.columns import FeatureCounts
from trainshards.formats.tfrecord.detection import as_tfrecord
from trainshards.formats.tfrecord.features import find_features
from trainshards.formats.tfrecord.framing import Batch
from trainshards.inputs.kept_fields import beside, option_naming
from trainshards.inputs.limit import limited
from trainshards.inputs.plan import Plan, Source, even_ranges, grouped, portion_size
from trainshards.inputs.surveys import Findings
from trainshards.inputs.tfrecord.portion import ByteRange, TFRecordPortion
from trainshards.storage.files import for_each_file
from trainshards.storage.listing import Listing

_SAMPLE_BYTES = 2**16
_SAMPLES_AT_ONCE = 64


@dataclass(frozen=True)
class TFRecordSource(Source):
    """Files of tf.train.Example.

    Attributes:
        columns: The features to read. By default, those that half of the records have.
        per_file: Names a shard after each file.
    """

    formats = ("tfrecord",)

    columns: Sequence[str] | None = None
    per_file: bool = False

    def plan_for(self, listing: Listing) -> Plan:
        """Infers one schema for all files. A compressed file is never cut."""
        wholes = []
        for file, whole in zip(
            listing.files, for_each_file(as_tfrecord, listing.files), strict=True
        ):
            if whole:
                wholes.append(ByteRange(*whole))
            elif file.named and file.size:
                raise JobError(f"{one_line(file.path)} is not a TFRecord file.")
            else:
                listing.skipped["not TFRecord" if file.size else "empty"].append(file.path)
        if not wholes:
            raise listing.nothing_found("TFRecord file")
        copies = skip_copies(listing, [whole.file for whole in wholes])
        wholes = [whole for whole in wholes if whole.file.path not in copies]
        columns = self._infer(wholes)
        wholes = [whole for whole in wholes if listing.is_new(whole.file)]
        size = portion_size(sum(whole.size for whole in wholes))
        cut = functools.partial(self._cut, wholes, size, columns)
        plan = Plan(cut, [whole.file for whole in wholes])
        return limited(plan, self.limit)

    def _cut(
        self, wholes: list[ByteRange], size: int, columns: list[Column], _: Findings
    ) -> Iterator[TFRecordPortion]:
        names = _shard_names([whole.file.path for whole in wholes]) if self.per_file else {}
        ranges = (byte_range for whole in wholes for byte_range in _ranges(whole, size))
        for group in grouped(ranges, lambda r: 1 if r.span or self.per_file else r.size / size):
            yield TFRecordPortion(group, columns, bool(self.columns), names.get(group[0].file.path))

    def _infer(self, wholes: list[ByteRange]) -> list[Column]:
        counts = FeatureCounts()
        for batch in _samples(wholes):
            if batch and batch.data is not None:
                features = find_features(batch.data, batch.starts, batch.stops)
                counts.add(features)
        names = [spelling_of(name, counts.kinds) or name for name in self.columns or ()]
        names = names or counts.usual_names()
        if not names:
            raise JobError(
                f"The first records of {one_line(wholes[0].file.path)} share no "
                "tf.train.Example feature."
            )
        names = beside(names, [spelling_of(name, counts.kinds) or name for name in self.keep])
        if unknown := [name for name in names if name not in counts.kinds]:
            option = option_naming(unknown[0], self.keep)
            raise JobError(
                f"There is no feature {unknown[0]!r}. Set {option} to some of: "
                f"{', '.join(sorted(counts.kinds))}."
            )
        return [counts.column(name) for name in names]


def _samples(wholes: list[ByteRange]) -> Iterator[Batch | None]:
    def first_batch(whole: ByteRange) -> Batch | None:
        batches = whole.batches(_SAMPLE_BYTES * (16 if len(wholes) <= 16 else 1))
        return next((batch for batch in batches if batch.data is not None), None)

    for start in range(0, len(wholes), _SAMPLES_AT_ONCE):
        some = wholes[start : start + _SAMPLES_AT_ONCE]
        yield from storage.for_each(some[0].file.location, first_batch, some)


def _ranges(whole: ByteRange, size: int) -> list[ByteRange]:
    if whole.compression or whole.file.size <= size:
        return [whole]
    return [ByteRange(whole.file, None, span) for span in even_ranges(whole.file.size, size)]


def _shard_names(paths: list[str]) -> dict[str, str]:
    """The name up to its last dot; where that is shared, the whole name, and then with a number."""
    names = {path: os.path.basename(path).encode(errors="replace").decode() for path in paths}
    stems = {path: name.rpartition(".")[0] or name for path, name in names.items()}
    uses = Counter(stem.casefold() for stem in stems.values())
    chosen = {path: stem for path, stem in stems.items() if uses[stem.casefold()] == 1}
    taken = {stem.casefold() for stem in chosen.values()}
    for path, name in names.items():
        if path not in chosen:
            candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
            chosen[path] = next(one for one in candidates if one.casefold() not in taken)
            taken.add(chosen[path].casefold())
    return chosen
