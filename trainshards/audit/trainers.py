"""Each trainer's own rule for finding its files, and the settings that it needs."""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.storage.locations import Location


@dataclass
class TrainerCheck:
    """Lines to print: settings, faults that fail the check, and notes that do not."""

    settings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Split:
    """The training split in the first of `formats` that the output has."""

    def __init__(self, output: Output, trainer: str, *formats: str) -> None:
        self.output, self.trainer, self.manifest = output, trainer, output.manifest
        self.settings = origin_of(self.manifest)[1]
        self.columns = [column["name"] for column in self.manifest["schema"]]
        if not (present := [format for format in formats if format in self.manifest["formats"]]):
            raise JobError(
                f"{trainer} reads {' or '.join(formats)}, which this output lacks. "
                f"`beam-jobs convert --format {formats[0]}` makes it."
            )
        self.format = present[0]
        if not (paths := self.paths("train")):
            raise JobError(f"{trainer} needs the split 'train', which this output lacks.")
        self.folder = paths[0].parent

    def paths(self, split: str) -> list[Location]:
        """Each shard's first file."""
        shards = (
            s for s in self.manifest["shards"] if (s["format"], s["split"]) == (self.format, split)
        )
        return [self.output.folder / shard["files"][0]["path"] for shard in shards]

    def prefixes(self, split: str) -> list[str]:
        ending = f"_{min(self.columns)}.bin" if len(self.columns) > 1 else ".bin"
        return [str(path).removesuffix(ending) for path in self.paths(split)]

    def file_faults(self, taken: list[str]) -> list[str]:
        shards = [path.name for path in self.paths("train")]
        return [
            *(
                f"{self.folder / name} is no shard, and {self.trainer} would take it"
                for name in taken
                if name not in shards
            ),
            *(
                f"{self.folder / name} would not be found by {self.trainer}"
                for name in shards
                if name not in taken
            ),
        ]

    def width(self, column: str) -> int:
        shortest, longest = self.manifest["lengths"].get(column, (0, 1))
        if shortest != longest:
            raise JobError(f"{self.trainer} needs rows of one length in column {column!r}.")
        return longest


def _pangu(output: Output) -> TrainerCheck:
    split = _Split(output, "PanGu-alpha", "mindrecord")
    taken = [
        entry.name for entry in storage.children(split.folder) if not entry.name.endswith(".db")
    ]
    flags: dict[str, Any] = {
        "data_url": split.folder,
        "data_column_name": "input_ids",
        "seq_length": split.width("input_ids") - 1,
        **{
            name: split.settings[name] for name in ("eod_id", "eod_reset") if name in split.settings
        },
    }
    is_shuffled = split.settings.get("shuffle") or split.manifest["settings"].get("shuffle")
    notes = (
        []
        if is_shuffled
        else ["PanGu-alpha does not shuffle, and neither did the job: see --shuffle."]
    )
    return TrainerCheck(_as_flags(flags), split.file_faults(taken), notes)


def _mindformers(output: Output) -> TrainerCheck:
    split = _Split(output, "MindFormers", "mindrecord", "megatron")
    start = ["train_dataset:", "  data_loader:"]
    if split.format == "mindrecord":
        taken = [
            name for name in storage.files_under(split.folder) if re.search(r"mindrecord\d*$", name)
        ]
        width = split.width("input_ids")
        loader = ["    type: MindDataset", f"    dataset_dir: {json.dumps(str(split.folder))}"]
        settings = [*start, *loader, f"  input_columns: {json.dumps(split.columns)}"]
        return TrainerCheck(
            settings,
            split.file_faults(taken),
            [f"Rows hold {width:,} ids, for a seq_length of {width - 1:,}."],
        )
    if len(split.columns) > 1:
        raise JobError("MindFormers reads Megatron files of one column.")
    # A pair's weight is its share of the tokens, so that each token is as likely as any other.
    sizes = [storage.size_of(path) or 0 for path in split.paths("train")]
    blend = [
        item
        for size, prefix in zip(sizes, split.prefixes("train"), strict=True)
        for item in (f"{size / max(1, sum(sizes)):.6g}", prefix)
    ]
    loader = ["    type: BlendedMegatronDatasetDataLoader", "    config:", "      data_path:"]
    return TrainerCheck([*start, *loader, *(f"        - {json.dumps(item)}" for item in blend)])


def _megatron(output: Output) -> TrainerCheck:
    split = _Split(output, "Megatron", "megatron")
    if len(split.columns) > 1 and sorted(split.columns) != [
        "attention_mask",
        "input_ids",
        "labels",
    ]:
        raise JobError("Megatron reads one column, and CodeGeeX's fork the three of --with_labels.")
    flags: dict[str, Any] = {"data-path": split.prefixes("train")}
    if validation := split.prefixes("validation"):
        flags = {"train-data-path": flags["data-path"], "valid-data-path": validation}
    if "seq_length" in split.settings:
        flags["seq-length"] = split.settings["seq_length"]
    lacks_eod = split.settings.get("append_eod") is False
    return TrainerCheck(
        _as_flags(flags),
        notes=["Megatron joins documents, and these have no end: see --append_eod."]
        if lacks_eod
        else [],
    )


def _lora(output: Output) -> TrainerCheck:
    is_pairs = [column["name"] for column in output.manifest["schema"]] == ["context", "completion"]
    split = _Split(output, "LoRA", "jsonl" if is_pairs else "bin")
    fit = TrainerCheck()
    for name, flag in (("train", "train_data"), ("validation", "valid_data")):
        if len(paths := split.paths(name)) > 1:
            fit.faults.append(
                f"{paths[0].parent} has {len(paths)} shards, and LoRA reads one: see --num_shards"
            )
        elif paths and is_pairs:
            fit.settings += _as_flags({flag: paths[0]})
        elif paths:
            fit.settings.append(f"{name} = BinCorpus({split.prefixes(name)[0]!r})")
    return fit


def _as_flags(flags: dict[str, Any]) -> list[str]:
    return [
        shlex.join([f"--{name}", *map(str, value if isinstance(value, list) else [value])])
        for name, value in flags.items()
    ]


_TRAINERS: dict[str, Callable[[Output], TrainerCheck]] = {
    "pangu": _pangu,
    "mindformers": _mindformers,
    "megatron": _megatron,
    "lora": _lora,
}


def check_for_trainer(trainer: str, output: Output) -> TrainerCheck:
    """An output that the trainer cannot read gives a fault, and does not raise JobError."""
    try:
        return _TRAINERS[trainer](output)
    except JobError as error:
        return TrainerCheck(faults=[str(error)])
