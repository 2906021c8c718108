"""Finds the tokens in the samples of Megatron's GPTDataset, from the indexes that it has cached.

GPTDataset has three indexes for each shard. The document index lists the shard's rows, shuffled
anew for each epoch. The sample index cuts that text into samples, and gives for each its first
entry of the document index and its offset in that row. The shuffle index permutes the samples. A
blend of several shards adds two more, which give each position a shard and a sample of it. Beside
each set of indexes lies a description in JSON.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainshards import storage
from trainshards.catalog.dataset import Dataset
from trainshards.catalog.dataset import open as open_shards
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output, output_around
from trainshards.core.arrays import Array, offsets_of
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.locations import locate

Description = dict[str, Any]

_DESCRIPTION = "description.txt"
_DOCUMENTS_CHECKED = 2**16


class Piece(NamedTuple):
    """Some neighbouring tokens of one row, as part of a sample."""

    dataset: Dataset
    row: int
    span: range


class MegatronOrder:
    """The samples of one training, each as the pieces of rows that it is made of.

    Args:
        output: The output that the training read. A blend may have read others too.
        indexes: The folder of the cached indexes, or one description in it.
    """

    def __init__(self, output: Output, indexes: str) -> None:
        path = Path(indexes).expanduser()
        descriptions = _descriptions_in(path.parent if path.is_file() else path)
        self._datasets: dict[tuple[str, str], Dataset] = {}
        self.file = _chosen(descriptions, path)
        members = _members(descriptions[self.file])
        files = {json.dumps(description): file for file, description in descriptions.items()}
        if not all(json.dumps(member) in files for member in members):
            raise JobError(f"{self.file} blends shards whose own indexes are not beside it.")
        self._members = [(files[json.dumps(member)], member) for member in members]
        self._shards: dict[int, _ShardOrder] = {}
        self.seed, self.seq_length = members[0]["random_seed"], members[0]["sequence_length"]
        self._prefixes = _where_now([member["dataset_path"] for member in members], output)
        self._blend = None
        if "datasets" in descriptions[self.file]:
            self._blend = [_load(self.file, n) for n in ("dataset_index", "dataset_sample_index")]

    def samples(self, positions: range) -> Iterator[list[Piece]]:
        """Yields the samples at these positions. Each has one token beyond its inputs, a target."""
        count = len(self._blend[0] if self._blend else self._shard(0).shuffled)
        if positions.stop > count:
            raise JobError(
                f"That step would end with sample {positions.stop:,}, and {self.file} has only "
                f"{count:,}.\nCheck --step and --global_batch_size."
            )
        for position in positions:
            shard, sample = (one[position] for one in self._blend) if self._blend else (0, position)
            yield self._shard(int(shard)).sample(int(sample))

    def _shard(self, number: int) -> "_ShardOrder":
        if number not in self._shards:
            self._shards[number] = _ShardOrder(*self._members[number], *self._open(number))
        return self._shards[number]

    def _open(self, number: int) -> tuple[Dataset, int]:
        """Opens the split that holds one of the blend's shards, and gives the shard's number."""
        data = locate(f"{self._prefixes[number]}.bin")
        folder = output_around(data.parent, read_manifest)
        manifest = folder and read_manifest(folder)
        for shard in manifest["shards"] if folder and manifest else ():
            if folder and folder / shard["files"][0]["path"] == data:
                key = str(folder), shard["split"]
                if key not in self._datasets:
                    self._datasets[key] = open_shards(*key, format="megatron")
                dataset = self._datasets[key]
                return dataset, [one.path for one in dataset._shards].index(str(data))
        raise JobError(f"{self.file} reads {data}, which is no shard of an output of beam-jobs.")


class _ShardOrder:
    """The three indexes of one shard. Raises JobError if they were built for other rows."""

    def __init__(self, file: Path, description: Description, dataset: Dataset, shard: int) -> None:
        self._dataset, self._first_row = dataset, dataset._starts[shard]
        self._lengths = dataset._reader(shard).lengths_of(dataset.columns[0])
        self._documents, self._starts = _load(file, "document_index"), _load(file, "sample_index")
        self.shuffled = _load(file, "shuffle_index")
        if not self._fits(description):
            raise JobError(
                f"{file} was built for other rows than those of {dataset._shards[shard].path}.\n"
                "Give the output that the training read, as it was then."
            )

    def _fits(self, description: Description) -> bool:
        """Whether the shard has the indexes' number of rows, and the lengths of their first rows.

        Megatron knows a shard only by its path, which a later output may have taken over.
        """
        shares = (description["split_matrix"] or [(0, 1)])[0]
        first, stop = (round(share * len(self._lengths)) for share in shares)
        documents = self._documents[:_DOCUMENTS_CHECKED]
        if first == stop or len(self._documents) % (stop - first) or documents.max() >= stop:
            return False
        starts = self._starts[:_DOCUMENTS_CHECKED]
        starts = starts[starts[:, 0] < len(documents)]
        tokens_before = offsets_of(self._lengths[documents])[starts[:, 0]] + starts[:, 1]
        expected = np.arange(len(starts)) * description["sequence_length"]
        return np.array_equal(tokens_before, expected)

    def sample(self, number: int) -> list[Piece]:
        place = int(self.shuffled[number])
        (first, start), (last, end) = self._starts[place : place + 2].tolist()
        rows = self._documents[first : last + 1].tolist()
        spans = [range(length) for length in self._lengths[rows].tolist()]
        # The next sample's first token is this one's last target.
        spans[-1] = spans[-1][: end + 1]
        spans[0] = spans[0][start:]
        return [
            Piece(self._dataset, self._first_row + row, span)
            for row, span in zip(rows, spans, strict=True)
            if span
        ]


def _descriptions_in(folder: Path) -> dict[Path, Description]:
    """Reads the descriptions of the GPTDatasets for training, and of their blends."""
    found = {file: storage.read_json(file) for file in sorted(folder.glob(f"*-{_DESCRIPTION}"))}
    return {
        file: description
        for file, description in found.items()
        if isinstance(description, dict)
        and all(
            (member.get("class"), member.get("index_split")) == ("GPTDataset", "train")
            for member in _members(description)
        )
    }


def _members(description: Description) -> list[Description]:
    return description.get("datasets", [description])


def _chosen(descriptions: dict[Path, Description], path: Path) -> Path:
    """Picks the description that `path` names, or else the only one that is no part of a blend."""
    if path in descriptions:
        return path
    blended = {json.dumps(m) for one in descriptions.values() for m in one.get("datasets", ())}
    files = [file for file, one in descriptions.items() if json.dumps(one) not in blended]
    if path.is_file() or not files:
        raise JobError(
            f"{path} has no indexes that Megatron's GPTDataset has built for training.\n"
            "Give the training's --data-cache-path as --indexes."
        )
    if len(files) > 1:
        lines = [f"  {file}: {_summary(descriptions[file])}" for file in files]
        headline = f"{path} has the indexes of {len(files)} trainings. Give one as --indexes:"
        raise JobError("\n".join([headline, *lines]))
    return files[0]


def _summary(description: Description) -> str:
    first = _members(description)[0]
    samples = description.get("size") or description.get("num_samples") or "one epoch of"
    return f"seed {first['random_seed']}, {samples} samples of {first['sequence_length']} tokens"


def _where_now(prefixes: list[str], output: Output) -> list[str]:
    """Finds the shards that a training read, which may have moved with their output since."""
    files = (shard["files"][0]["path"] for shard in output.manifest["shards"])
    own = [path.removesuffix(".bin") for path in files]
    by_place = {_real(f"{output.folder}/{path}"): f"{output.folder}/{path}" for path in own}
    if any(_real(prefix) in by_place for prefix in prefixes):
        return [by_place.get(_real(prefix), prefix) for prefix in prefixes]
    was_at = next((prefixes[0].removesuffix(p) for p in own if prefixes[0].endswith(p)), None)
    is_gone = storage.size_of(locate(f"{prefixes[0]}.bin")) is None
    if was_at is None or not is_gone or not all(one.startswith(was_at) for one in prefixes):
        raise JobError(f"The indexes are for {prefixes[0]}, which is no shard of {output.folder}.")
    return [f"{output.folder}/{prefix.removeprefix(was_at)}" for prefix in prefixes]


def _real(path: str) -> str:
    location = locate(path)
    return str(location.resolve() if isinstance(location, Path) else location)


def _load(description: Path, name: str) -> Array:
    """Maps one of the indexes beside a description. Unlike Megatron, it loads no pickle."""
    file = description.with_name(description.name.replace(_DESCRIPTION, f"{name}.npy"))
    try:
        return np.load(file, mmap_mode="r")
    except (ValueError, EOFError):
        raise DamagedFileError.at(str(file), "it is not a whole NumPy array") from None
