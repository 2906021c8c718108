"""The step that adds a fastText model's judgement to each record, as fields."""

import functools
import hashlib
import importlib.util
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainshards import storage
from trainshards.cleaning.fasttext_file import labels_in
from trainshards.cleaning.filter import Filter, Verdict, with_new_fields
from trainshards.cleaning.texts import record_texts
from trainshards.core.chunk import Chunk
from trainshards.core.columns import METADATA, columns_of
from trainshards.core.errors import JobError, UsageError
from trainshards.core.field_paths import field_names, spelling_of
from trainshards.ops.step import Preloading
from trainshards.storage.files import InputFile, local_paths
from trainshards.storage.locations import PathLike, locate

_FEW_LABELS = 10
_loading = threading.Lock()  # so that a worker's threads share one copy


@dataclass(frozen=True)
class Classifier(Filter, Preloading):
    """Adds fields, and drops nothing.

    The field `prefix` is the top label, PREFIX_score is its probability, and PREFIX.LABEL is the
    probability of that label.

    Attributes:
        digest: The SHA-256 of the model's file.
        added: The fields that it gives to later steps.
        written: Those of them that also become columns.
    """

    name = "fasttext"

    file: InputFile = field(compare=False)
    labels: Sequence[str] = field(compare=False, repr=False)
    digest: str
    prefix: str
    column: str = "text"
    added: Sequence[str] = ()
    written: Sequence[str] = ()

    @classmethod
    def of(cls, path: PathLike, prefix: str | None, column: str) -> "Classifier":
        """Checks and digests a model. Its fields are named after its file by default."""
        _require_library()
        try:
            file = InputFile.at(locate(path))
            content = storage.mapped(local_paths([file])[0]).data
        except (FileNotFoundError, IsADirectoryError):
            raise JobError(f"There is no file {path} to load as a fastText model.") from None
        labels = labels_in(content, file.path)
        prefix = prefix or file.name.partition(".")[0].replace("-", "_")
        if not prefix.isidentifier() or prefix.lower() == "text":
            raise UsageError(
                f"a model's fields cannot be named {prefix!r}. Give it a name of letters, digits "
                "and _ with `fasttext_names`"
            )
        return cls(file, labels, hashlib.sha256(content).hexdigest(), prefix, column)

    @property
    def _own(self) -> list[str]:
        return [self.prefix, f"{self.prefix}_score"]

    @functools.cached_property
    def _labels_by_field(self) -> dict[str, str]:
        return {f"{self.prefix}.{_bare(label)}": label for label in self.labels}

    def adds(self, name: str) -> bool:
        """Whether the field is this model's. One with a label that the model lacks is, too."""
        return bool(spelling_of(name, self._own) or spelling_of(name.split(".")[0], [self.prefix]))

    def giving(self, read: Sequence[str], kept: Sequence[str], writes_all: bool) -> "Classifier":
        """A copy that adds those of its fields that later steps read or that the source keeps.

        A model may have thousands of labels, so `writes_all` takes them all only if they are few.
        """
        usual = [*self._own, *(self._labels_by_field if len(self.labels) <= _FEW_LABELS else ())]
        names = {self._spelled(name): name for name in filter(self.adds, kept)}
        others = [*(usual if writes_all else ()), *map(self._spelled, filter(self.adds, read))]
        added = list(({name: name for name in others} | names).values())
        if not added:
            raise UsageError(
                f"nothing uses the model {self.file.name}. Name its field {self.prefix} or "
                f"{self.prefix}.{_bare(self.labels[0])} in `where` or in `keep`"
            )
        return replace(self, added=added, written=added if writes_all else list(names.values()))

    def _spelled(self, name: str) -> str:
        if spelled := spelling_of(name, [*self._own, *self._labels_by_field]):
            return spelled
        raise UsageError(
            f"the model {self.file.name} gives no field {name!r}. It gives {self.prefix}, "
            f"{self.prefix}_score and these: {field_names(self._labels_by_field)}"
        )

    def preload(self) -> None:
        """Loads the model, unless that would take a store's client."""
        if self.file.is_local:
            self._model()

    def setup(self) -> None:
        """Loads the model."""
        self._model()

    def _model(self) -> Any:
        with _loading:
            return _loaded(self.file)

    def judge(self, chunk: Chunk) -> Verdict:
        """Gives the model each record's text as one line."""
        wanted = {name: self._labels_by_field.get(self._spelled(name)) for name in self.added}
        predict, count = self._model().predict, -1 if any(wanted.values()) else 1
        fields: dict[str, list[Any]] = {name: [] for name in self.added}
        is_top_label = {name: self._spelled(name) == self.prefix for name in self.added}
        # The library takes one text at a time, and takes far longer over it than this loop does.
        for text in record_texts(chunk, self.column).to_pylist():
            line = text.replace("\n", " ")
            labels, scores = predict(line, count, 0.0, "replace")
            if not labels:  # the model knows none of its words
                labels, scores = ("",), (0.0,)
            for name, label in wanted.items():
                if is_top_label[name]:
                    # Which of two equal labels comes first depends on how many were asked for.
                    is_tie = scores[0] in scores[1:2]
                    top = predict(line, 1, 0.0, "replace")[0] if is_tie else labels
                    fields[name].append(_bare(top[0]))
                elif label is None:
                    fields[name].append(float(scores[0]))
                else:  # a hierarchical model leaves out the labels that are next to impossible
                    is_given = label in labels
                    fields[name].append(float(scores[labels.index(label)]) if is_given else 0.0)
        return Verdict(fields=fields)

    def apply(self, chunk: Chunk, verdict: Verdict) -> Chunk:
        """Gives all the fields to later steps, and makes columns of the written ones.

        It can lose no record, so it has no place in the funnel.
        """
        for column in columns_of(chunk.table):
            if column.name in self.written and column.role != METADATA:
                raise JobError(
                    f"The rows have a column {column.name!r} already.\n"
                    "Give the model another name with `fasttext_names`."
                )
        records = chunk.places.record_ordinals()
        fields = {
            name: np.array(values, object)[records] for name, values in verdict.fields.items()
        }
        written = {name: verdict.fields[name] for name in self.written}
        return with_new_fields(chunk.with_fields(fields), written)


def _bare(label: str) -> str:
    return label.removeprefix("__label__")


def _require_library() -> None:
    if not importlib.util.find_spec("fasttext"):
        raise JobError(
            "A fastText model needs the package fasttext-predict, which is not installed.\n"
            "Run pip install fasttext-predict, on the workers too if they are other machines."
        )


@functools.lru_cache(16)
def _loaded(file: InputFile) -> Any:
    _require_library()
    import fasttext

    model = fasttext.load_model(str(local_paths([file])[0]))
    file.check_unchanged()
    return model
