"""The transforms that filter records by their fields, and that add fields to filter by."""

from dataclasses import replace

from trainshards.cleaning.classifier import Classifier
from trainshards.cleaning.where.step import Where
from trainshards.core.errors import UsageError
from trainshards.ops.user.step import UserStep
from trainshards.storage.locations import PathLike
from transforms.base import PlannedStep, StepNode, StepTransform


class FilterWhere(StepTransform):
    """Keeps the records that meet a condition, and lists the others in `dropped.jsonl`.

    Under `beam_jobs.run`, a source of records reads the fields that the condition names, and they
    are not written. In a plain pipeline, name them in the source's `keep`. A record for which the
    condition is neither true nor false, because it lacks a field or has another type, is rejected.

    Args:
        condition: Such as `"score >= 3 and lang in ('en', 'de')"`, in the style of SQL or Python.
        column: The column that the condition calls `text`.
    """

    def __init__(self, condition: str, *, column: str = "text") -> None:
        super().__init__(Where(condition, column))
        self.read_fields, self.reads_paths = self.work.fields, self.work.reads_paths

    def work_at(self, node: PlannedStep) -> Where:
        """Notes whether a step of the user's comes before it."""
        works = (step.transform.work for step in node.steps)
        return replace(self.work, follows_own_code=any(isinstance(w, UserStep) for w in works))


class ClassifyWithFastText(StepTransform):
    """Runs a fastText classifier on each record's text, and adds its judgement as fields.

    The field NAME is the top label, NAME_score is its probability, and NAME.LABEL is the
    probability of that label. It needs the package `fasttext-predict`.

    Args:
        model: The model's `.bin` or `.ftz` file, on this machine or in a store.
        name: The NAME of its fields. By default, it is the file's name up to the first dot.
        write: Make the fields columns, which are written like kept fields. A model of more than
            ten labels gives only those of their probabilities that a later `FilterWhere` or the
            source's `keep` names. With False, only what `keep` names becomes a column.
        column: The column that holds the text.
    """

    def __init__(
        self, model: PathLike, name: str | None = None, *, write: bool = True, column: str = "text"
    ) -> None:
        super().__init__(Classifier.of(model, name, column))
        self._writes = write
        self.worker_files = [self.work.file.location]

    def default_label(self) -> str:
        """Names the fields, so that two models need no labels."""
        return f"{type(self).__name__}({self.work.prefix})"

    def adds_field(self, name: str) -> bool:
        """Whether the field is named after this model."""
        return bool(self.work.adds(name))

    def work_at(self, node: PlannedStep) -> Classifier:
        """Has the model give the fields that are kept, and those that the steps below read."""
        if any(step.transform.adds_field(self.work.prefix) for step in node.steps):
            raise UsageError(
                f"two models are named {self.work.prefix!r}. Tell them apart with `fasttext_names`"
            )
        below = (step for step in node.graph.all(StepNode) if node.node in step.above)
        read = [name for step in below for name in step.transform.read_fields]
        kept = [name for source in node.sources for name in source.transform.source.keep]
        classifier: Classifier = self.work
        return classifier.giving(read, kept, self._writes)
