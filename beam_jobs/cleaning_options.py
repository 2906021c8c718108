"""The cleaning flags that several jobs share, and the steps that they ask for."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from beam_jobs.options import JobOptions
from trainshards.cleaning.options import (
    DecontaminationOptions,
    DedupOptions,
    QualityOptions,
    WhereOptions,
)

if TYPE_CHECKING:
    import apache_beam as beam

__all__ = ["CleaningOptions"]


@dataclass(frozen=True, kw_only=True)
class CleaningOptions(
    DedupOptions, DecontaminationOptions, QualityOptions, WhereOptions, JobOptions
):
    """The flags that filter, decontaminate and deduplicate the records of a job."""

    writes_added_fields: ClassVar[bool] = False  # true for a job that writes whole records

    def cleaned(self, records: "beam.PCollection") -> "beam.PCollection":
        """Applies the cleaning steps that the flags ask for, to records that are still text."""
        for step in self.cleaning_steps():
            records |= step
        return records

    def cleaning_steps(self) -> Iterator["beam.PTransform"]:
        """Yields those steps. Duplicates go last, so that none goes for a twin that is dropped."""
        import transforms

        for model, name in itertools.zip_longest(self.fasttext, self.fasttext_names):
            yield transforms.ClassifyWithFastText(model, name, write=self.writes_added_fields)
        if self.where is not None:
            yield transforms.FilterWhere(self.where)
        if self.quality:
            yield transforms.FilterByQuality(self.quality)
        if self.decontaminate:
            yield transforms.Decontaminate(**self.keywords_of(DecontaminationOptions))
        if self.dedup != "none":
            yield transforms.Deduplicate(**self.keywords_of(DedupOptions))
