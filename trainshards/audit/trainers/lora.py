"""LoRA, which reads one file of pairs, or one stream of tokens."""

from trainshards.audit.trainers.files import Files, conversion
from trainshards.audit.trainers.findings import TrainerCheck, as_flags
from trainshards.audit.trainers.rows import Rows
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError

_MOST_PADDING = 0.01  # leaves room for the last rows of `--fit concat`


def check(output: Output) -> TrainerCheck:
    """Pairs go to FT_Dataset, and other rows to BinCorpus."""
    names = {column["name"] for column in output.manifest["schema"]}
    if {"query", "input", "target"} <= names:
        raise JobError("LoRA pads the pairs itself. Run finetune without --max_seq_length.")
    if is_pairs := {"context", "completion"} <= names:
        files = Files.required(output, "LoRA", "jsonl")
    else:
        rows = Rows(output, "LoRA")
        rows.require_no_selection()
        files = Files.required(output, "LoRA", "bin", *rows.only_ids)
    found = TrainerCheck()
    for split, flag in (("train", "train_data"), ("validation", "valid_data")):
        if len(shards := files.shards(split)) > 1:
            found.faults.append(
                f"{files.path(shards[0]).parent} has {len(shards)} shards, and LoRA reads one. "
                f"{conversion(output, files.format, '--num_shards', '1')} joins them."
            )
        elif shards and is_pairs:
            found.settings += as_flags({flag: files.path(shards[0])})
        elif shards:
            found.settings.append(f"{split} = BinCorpus({files.prefix(shards[0])!r})")
    if not is_pairs and (share := _padding_share(rows)) > _MOST_PADDING:
        found.faults.append(
            f"LoRA trains on every token of a corpus, and {share:.0%} of these are padding. "
            "The lm_corpus job writes documents without it."
        )
    return found


def _padding_share(rows: Rows) -> float:
    """A pad that follows another token may be a document's end, and is not counted."""
    padding = tokens = 0
    for (ids,) in rows.lists(rows.ids) if rows.pad is not None else ():
        is_pad = ids.values == rows.pad
        padding += int((is_pad[1:] & is_pad[:-1]).sum())
        tokens += len(is_pad)
    return padding / max(tokens, 1)
