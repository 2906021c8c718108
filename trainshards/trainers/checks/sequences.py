"""Reads rows as a fine-tuning trainer does: by the columns' names, whatever their roles say."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainshards.catalog.manifest import are_conversations, origin_of, schema_of
from trainshards.catalog.outputs import Output
from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.columns import IGNORED_LABEL, METADATA, SEQ_ENDS
from trainshards.core.errors import JobError
from trainshards.core.sequences import row_totals
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import is_laid_out
from trainshards.tasks.chat.prompts import PROMPT_LENGTH

SIDES = Kind.PAIRS.prefixes
PAIR_COLUMNS = [side + name for side in SIDES for name in ("input_ids", "labels")]

Lists = dict[str, Ragged]
# Yields each thing that can be wrong with a row, with a flag for each row.
Rules = Callable[[Lists], Iterator[tuple[str, Array]]]


def names_in(output: Output) -> list[str]:
    """The names of its columns."""
    return [column["name"] for column in output.manifest["schema"]]


def kind_of(output: Output) -> Kind:
    """What its rows are, if they are for post-training."""
    return Kind.of(schema_of(output.manifest))


def has_pairs(output: Output) -> bool:
    """Whether its rows are preference pairs."""
    return kind_of(output) is Kind.PAIRS


def longest_prompt(output: Output) -> int:
    """In tokens, of an output of prompts. It reads the rows unless the job had a `max_length`."""
    if limit := origin_of(output.manifest)[1].get("max_length"):
        return int(limit)
    shards = output.shards(output.manifest["shards"])
    tables = (table for shard in shards for table in shard.open().tables())
    return max(int(table[PROMPT_LENGTH.name].to_numpy().max()) for table in tables)


def template_arguments(output: Output) -> dict[str, Any]:
    """Those with which the job rendered the prompts, and which their trainer needs too."""
    return dict(json.loads(origin_of(output.manifest)[1].get("template_arguments") or "{}"))


def remedy_for(output: Output, choice: str) -> str:
    """Names the command that lays rows out for a trainer, whose `--for` is `choice`."""
    settings, columns = origin_of(output.manifest)[1], schema_of(output.manifest)
    if settings.get("objective") != "causal_lm":
        is_plain = are_conversations(settings) and not is_laid_out(columns)
        return f"`beam-jobs {'convert' if is_plain else 'chat'} --for {choice}` writes them."
    if is_laid_out(columns):
        return f"Run the job that read the text again, with `--for {choice}`."
    only_ids = " --columns input_ids" if "labels" in names_in(output) else ""
    return f"`beam-jobs convert{only_ids} --for {choice}` writes them, if the trainer takes text."


def serving_note(output: Output, trainer: str) -> str:
    """For a trainer that has chat templates of its own."""
    return (
        f"Serve the model with the chat template in {output.folder / 'tokenizer'}, which made "
        f"these ids. {trainer}'s own templates can differ from it."
    )


def require_path_for_datasets(output: Output) -> None:
    """Raises JobError if `datasets.load_dataset` could not be pointed at the output."""
    # datasets expands variables, and takes "::" for a chain of URLs. Neither can be escaped.
    if mark := re.search(r"::|\$[\w{]", str(output.folder)):
        raise JobError(f"datasets cannot open a path with {mark[0]!r} in it. Rename the folder.")


def sequence_length(output: Output) -> int:
    """The `max_length` or `seq_length` that the job had, or else the longest row's."""
    lengths = output.manifest["lengths"]
    longest = max(
        lengths[c.name][1]
        for c in schema_of(output.manifest)
        if c.shape and c.name in lengths and c.role not in (METADATA, SEQ_ENDS)
    )
    origin = origin_of(output.manifest)[1]
    return max(longest, origin.get("max_length") or origin.get("seq_length") or 0)


def require_columns(output: Output, trainer: str, choice: str, names: Sequence[str]) -> None:
    """Raises JobError unless each is lists of integers. `choice` is the trainer's `--for`."""
    lists = {c["name"] for c in output.manifest["schema"] if c["shape"] and "int" in c["dtype"]}
    if missing := [name for name in names if name not in lists]:
        raise JobError(
            f"{trainer} reads the columns {', '.join(names)}, and this output lacks "
            f"{', '.join(missing)}. {remedy_for(output, choice)}"
        )


def row_faults(output: Output, names: Sequence[str], rules: Rules) -> list[str]:
    """Goes through all splits. A rule builds on those before it, so a piece stops at its first."""
    counts: Counter[str] = Counter()
    for shard in output.shards(output.manifest["shards"]):
        for table in shard.open().tables():
            for problem, flags in rules({name: Ragged.from_arrow(table[name]) for name in names}):
                if flags.any():
                    counts[problem] += int(flags.sum())
                    break
    return [f"In {count:,} or more rows, {problem}." for problem, count in counts.items()]


def label_rules(lists: Lists, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """For a trainer whose model shifts the labels."""
    name = f"{prefix}labels"
    ids, labels = lists[f"{prefix}input_ids"], lists[name]
    yield "a row is empty", ids.lengths == 0
    yield f"{name!r} is not as long as the ids", ids.lengths != labels.lengths
    is_other = (labels.values != IGNORED_LABEL) & (labels.values != ids.values)
    yield f"{name!r} are not the ids in their places, as if shifted", ids.rows_with(is_other)


def numbering_rules(lists: Lists) -> Iterator[tuple[str, Array]]:
    """For an attention mask that numbers the sequences of a row, and is 0 on its padding."""
    ids, mask, labels = (lists[name] for name in ("input_ids", "attention_mask", "labels"))
    yield "'attention_mask' is not as long as the ids", ids.lengths != mask.lengths
    numbers = mask.values.astype(np.int64)
    before = np.roll(numbers, 1)
    before[mask.offsets[:-1]] = 0
    is_first = np.zeros(len(numbers), bool)
    is_first[mask.offsets[:-1]] = True
    goes_on = (before > 0) & ((numbers == before) | (numbers == before + 1))
    is_sound = np.where(is_first, numbers == 1, goes_on | (numbers == 0))
    yield "'attention_mask' does not run 1, 2, ... and then 0", mask.rows_with(~is_sound)
    is_learned = (
        (labels.values != IGNORED_LABEL) & ~is_first & ((numbers != before) | (numbers == 0))
    )
    yield "padding, or a sequence's first token, is trained", mask.rows_with(is_learned)


def pair_rules(lists: Lists, trains_all: bool = True) -> Iterator[tuple[str, Array]]:
    """For a trainer that takes one prompt for both sides, and `trains_all` that follows it."""
    starts = []
    for side in SIDES:
        yield from label_rules(lists, side)
        labels = lists[f"{side}labels"]
        trained = row_totals(Ragged(labels.values != IGNORED_LABEL, labels.offsets))
        yield f"nothing of the {side[:-1]} side is trained", trained == 0
        places = np.flatnonzero(labels.values != IGNORED_LABEL)
        starts.append(places[offsets_of(trained)[:-1]] - labels.offsets[:-1])
        problem = f"the trained tokens of the {side[:-1]} side are not one run at its end"
        yield problem, (starts[-1] + trained != labels.lengths) & trains_all
    yield "the prompt has another length on each side", starts[0] != starts[1]
    rows = np.arange(len(starts[0]))
    one, other = (lists[f"{side}input_ids"].ranges(rows, 0, starts[0]) for side in SIDES)
    yield "the prompt has other ids on each side", one.rows_with(one.values != other.values)
