"""Megatron's GPTDataset, of which MindSpeed-LLM and MindFormers each have a copy.

It takes every row for a document, joins them in a random order, and cuts samples from the whole.
"""

from trainshards import storage
from trainshards.catalog.manifest import ShardEntry
from trainshards.core.errors import JobError
from trainshards.formats.megatron_index import token_bytes
from trainshards.trainers.checks.files import Files, conversion
from trainshards.trainers.checks.rows import TrainingRows


def pairs_of(rows: TrainingRows) -> Files:
    """Raises JobError unless the output has pairs of one column, and the ids say all."""
    rows.require_no_selection()
    files = Files.required(rows.output, rows.trainer, "megatron", *rows.only_ids)
    if rows.only_ids:
        raise JobError(
            f"{rows.trainer} reads Megatron files of one column. "
            f"{conversion(rows.output, 'megatron', *rows.only_ids)} makes them."
        )
    return files


def token_counts(files: Files, split: str) -> list[int]:
    """Of each shard. The parts of an output may differ in the size of a token."""

    def count(shard: ShardEntry) -> int:
        data, index = shard["files"][:2]
        head = storage.read_range(files.output.folder / index["path"], range(64))
        return data["bytes"] // token_bytes(head.tobytes())

    return storage.for_each(files.output.folder, count, files.shards(split))


def blend(files: Files, split: str) -> list[str]:
    """Prefixes, each after its share of the tokens. Without weights, a blend gives one epoch."""
    shards = files.shards(split)
    sizes = token_counts(files, split)
    return [
        item
        for size, shard in zip(sizes, shards, strict=True)
        for item in (f"{size / max(1, sum(sizes)):.6g}", files.prefix(shard))
    ]


def seq_length(rows: TrainingRows) -> int | None:
    """The one that the rows were fitted to, or that the job was told."""
    return (
        rows.width - 1 if rows.pad is not None and rows.width else rows.settings.get("seq_length")
    )


def is_padded_with_eod(rows: TrainingRows) -> bool:
    """If so, the loss must be masked where the input is EOD."""
    return rows.pad is not None and rows.pad == rows.eod_id


def warnings_for(rows: TrainingRows, mask_setting: str) -> list[str]:
    """The setting is named as the trainer spells it."""
    found = []
    if rows.pad is not None:
        found.append(
            "GPTDataset joins all rows and cuts them anew, so a sample is not a row, and padding "
            "only wastes room. `convert --for megatron` writes the documents that it is made for."
        )
    if is_padded_with_eod(rows):
        found.append(f"Rows are padded with EOD, which is trained on without {mask_setting}.")
    if rows.eod_id is None and "append_eod" not in rows.settings:
        found.append(
            "No EOD id is recorded. GPTDataset joins all rows and cuts them anew, so each must "
            f"end with one, and padding with it is trained on without {mask_setting}."
        )
    return found
