"""Megatron-Bridge's packed fine-tuning, which shifts the ids and expects the mask shifted."""

import glob
from dataclasses import replace

import numpy as np

from trainshards import storage
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Ragged, offsets_of
from trainshards.core.columns import IGNORED_LABEL, RAGGED, SEQ_STARTS, SHIFTED_MASK, Column
from trainshards.formats.parquet import Parquet
from trainshards.storage.locations import Location
from trainshards.tasks.chat.layout import IDS, Arrays, Packs, TrainerLayout
from trainshards.trainers.base import Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import TrainerCheck, glob_of
from trainshards.trainers.checks.output import CheckedOutput, Lists, Problems

_IDS = replace(IDS, dtype="int64")
_MASK = Column("loss_mask", "int8", RAGGED, SHIFTED_MASK, IDS.name, 0)
_STARTS = Column("seq_start_id", "int32", RAGGED, SEQ_STARTS)
_NAMES = [column.name for column in (_IDS, _MASK, _STARTS)]
_ROWS_PER_GROUP = 500  # it samples at random, and keeps one row group in memory


def _columns(packs: Packs) -> Arrays:
    mask = (packs.shifted_labels() != IGNORED_LABEL).view(np.int8)
    lengths = packs.seq_lengths
    starts = offsets_of(lengths.values)[:-1] - np.repeat(packs.ids.offsets[:-1], lengths.lengths)
    arrays = packs.as_they_are({_IDS: packs.ids.values, _MASK: mask})
    return arrays | {_STARTS: Ragged(starts, lengths.offsets).to_arrow()}


LAYOUT = TrainerLayout(
    "Megatron-Bridge", Parquet(_ROWS_PER_GROUP), ("pack", "none"), _columns, unseen_ids=1
)


def settings(output: Output) -> TrainerCheck:
    """Gives the Python lines that change a recipe's configuration."""
    rows = CheckedOutput(output, LAYOUT.name, "megatron_bridge")
    files, length = rows.files("parquet"), rows.sequence_length
    lines = [
        "from megatron.bridge.data.packing import PackedSequenceSpecs",
        # A recipe names a data set on the hub, which would be downloaded, and which others exclude.
        "cfg.dataset.hf_dataset = cfg.dataset.hf_validation_proportion = None",
        "cfg.dataset.hf_validation_dataset = cfg.dataset.hf_test_dataset = None",
        "cfg.dataset.hf_output_root, cfg.dataset.hf_rewrite = None, False",
        f"cfg.dataset.dataset_root = {files.cache!r}",
        f"cfg.model.seq_length = cfg.dataset.seq_length = {length}",
        "cfg.train.micro_batch_size = 1",
        "cfg.dataset.enable_offline_packing, cfg.dataset.enable_in_batch_packing = True, False",
        "cfg.dataset.offline_packing_specs = PackedSequenceSpecs(",
        f"    packed_sequence_size={length},",
        f"    packed_train_data_path={_spec(files.folder('train'))!r},",
    ]
    if multiple := rows.settings.get("pad_multiple"):
        lines.append(f"    pad_seq_to_mult={multiple},")
    if validation := files.shards("validation"):
        lines.append(f"    packed_val_data_path={_spec(files.folder('validation'))!r},")
    lines += [")", f"cfg.dataset.do_validation = {bool(validation)}", "cfg.dataset.do_test = False"]
    notes = [
        "Leave answer_only_loss on. Without it, the loss mask is ignored.",
        "These rows do not suit pad_cu_seqlens, which needs a metadata file.",
    ]
    if not multiple:
        notes.append("For context parallelism, make the rows with --pad_multiple.")
    return TrainerCheck(lines, notes=notes)


def _spec(folder: Location) -> str:
    """Gives the folder, or an escaped pattern if the trainer would take its name for one."""
    return glob_of(folder, ".parquet") if glob.has_magic(str(folder)) else str(folder)


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the names of the files and every row."""
    rows = CheckedOutput(output, LAYOUT.name, "megatron_bridge")
    rows.require_columns(_NAMES)
    found, files = settings(output), rows.files("parquet")
    names = [entry.name for entry in storage.children(files.folder("train"))]
    found.faults += files.listing_faults([n for n in names if n.endswith((".parquet", ".pq"))])
    found.faults += rows.row_faults(_NAMES, _rules)
    return found


def _rules(lists: Lists) -> Problems:
    yield sequences.length_rule(lists, "loss_mask")
    ids, mask, starts = (lists[name] for name in _NAMES)
    yield "'seq_start_id' is empty", starts.lengths == 0
    yield "'seq_start_id' does not start with 0", starts.values[starts.offsets[:-1]] != 0
    firsts = starts.values + np.repeat(ids.offsets[:-1], starts.lengths)
    ends = np.append(firsts[1:], len(ids.values))
    yield "'seq_start_id' does not rise within the row", starts.rows_with(ends <= firsts)
    is_unshifted = starts.rows_with(mask.values[ends - 1] != 0)
    yield "a sequence's 'loss_mask' does not end in 0, so it is not shifted", is_unshifted


TRAINER = Trainer(
    name="megatron_bridge", title=LAYOUT.name, chats=LAYOUT, check=check, settings=settings
)
