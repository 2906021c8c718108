"""Megatron's GPTDataset, of which MindSpeed-LLM and MindFormers each have a copy.

It takes every row for a document, joins them in a random order, and cuts samples from the whole.
"""

from trainshards import storage
from trainshards.catalog.manifest import ShardEntry
from trainshards.core.errors import JobError
from trainshards.formats.megatron_index import token_bytes
from trainshards.trainers.checks.output import Files
from trainshards.trainers.checks.rows import TrainingRows


def files_of(rows: TrainingRows) -> Files:
    """Gives the Megatron shards. Raises JobError unless they hold only ids, none of them masked."""
    rows.require_no_selection()
    files = rows.files("megatron", *rows.only_ids)
    if rows.only_ids:
        raise JobError(
            f"{rows.trainer} reads Megatron files of one column. "
            f"{rows.conversion('megatron', *rows.only_ids)} makes them."
        )
    return files


def token_counts(files: Files, split: str) -> list[int]:
    """Counts each shard's tokens. It reads the indexes, since a token's size may differ by part."""

    def count(shard: ShardEntry) -> int:
        data, index = shard["files"][:2]
        head = storage.read_range(files.output.folder / index["path"], range(64))
        return data["bytes"] // token_bytes(head.tobytes())

    return storage.for_each(files.output.folder, count, files.shards(split))


def blend(files: Files, split: str) -> list[str]:
    """Lists each shard's share of the tokens, and then its prefix.

    The weights are needed because a blend without them ends after one epoch.
    """
    sizes, words = token_counts(files, split), []
    for size, prefix in zip(sizes, files.prefixes(split), strict=True):
        words += [f"{size / max(1, sum(sizes)):.6g}", prefix]
    return words


def is_padded_with_eod(rows: TrainingRows) -> bool:
    """Whether the pad is the EOD, so that the loss must be masked where the input is EOD."""
    return rows.pad is not None and rows.pad == rows.eod_id


def warnings_for(rows: TrainingRows, mask_setting: str) -> list[str]:
    """Warns of padding and of an unknown EOD. `mask_setting` is what masks the loss at an EOD."""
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
