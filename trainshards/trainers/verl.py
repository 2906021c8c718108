"""verl's RLHFDataset, which reads prompts as messages, and what their rewards need."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.catalog.outputs import Output
from trainshards.core.chunk import Chunk, Numbering
from trainshards.core.columns import METADATA, Column, columns_of, with_columns
from trainshards.core.errors import JobError
from trainshards.formats.parquet import Parquet
from trainshards.tasks.chat.kinds import ANSWER, Kind
from trainshards.tasks.chat.layout import TrainerLayout
from trainshards.trainers.base import Trainer
from trainshards.trainers.checks.findings import TrainerCheck, shell_line
from trainshards.trainers.checks.output import CheckedOutput

_TRUTH, _STYLE = (Column(f"reward_model.{n}", "string") for n in ("ground_truth", "style"))
_INDEX = Column("extra_info.index", "int64")


def _with_reward_columns(chunk: Chunk) -> Chunk:
    """Moves the answer into `reward_model`, and kept fields into `extra_info`, for the reward."""
    table = chunk.table
    answers = table[ANSWER.name]
    columns: dict[Column, pa.Array] = {
        _TRUTH: answers,
        _STYLE: pc.if_else(pc.equal(answers, ""), "model", "rule"),
    }
    kept = [column for column in columns_of(table) if column.role == METADATA]
    for column in kept:
        name = f"extra_info.{column.name.removeprefix('extra_info.')}"
        columns[Column(name, column.dtype, column.shape, METADATA)] = table[column.name]
    if not any(column.name == _INDEX.name for column in columns):
        columns[_INDEX] = pa.array(np.arange(table.num_rows))
        chunk = chunk.numbering(Numbering(_INDEX.name, "row"))
    rest = table.drop_columns([ANSWER.name, *(column.name for column in kept)])
    return chunk.with_table(with_columns(rest, columns))


LAYOUT = TrainerLayout(
    "verl",
    Parquet(with_structs=True),
    ("none",),
    kinds=(Kind.PROMPTS,),
    prompts=_with_reward_columns,
)


def settings(output: Output) -> TrainerCheck:
    """Gives the overrides for verl.trainer.main_ppo."""
    rows = CheckedOutput(output, LAYOUT.name, "verl")
    files = rows.files("parquet")
    found = TrainerCheck(syntax="sh")

    def listed(split: str) -> str:
        return json.dumps(list(map(str, files.paths(split))), ensure_ascii=False)

    has_validation = bool(files.shards("validation"))
    words = [
        f"data.train_files={listed('train')}",
        f"data.val_files={listed('validation' if has_validation else 'train')}",
        f"data.max_prompt_length={rows.longest_prompt()}",
        "data.filter_overlong_prompts=False",
        f"actor_rollout_ref.model.tokenizer_path={json.dumps(str(output.folder / 'tokenizer'))}",
    ]
    if not has_validation:
        words += ["trainer.val_before_train=False", "trainer.test_freq=-1"]
        found.notes.append("verl must have data.val_files. Without a split, validation is off.")
    for name, value in rows.template_arguments.items():
        words.append(f"+data.apply_chat_template_kwargs.{name}={json.dumps(value)}")
    found.settings += map(shell_line, words)
    found.notes.append(
        "verl chooses its reward by a row's data_source. For one that it does not know, set "
        "reward.custom_reward_function.path."
    )
    return found


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the columns."""
    rows = CheckedOutput(output, LAYOUT.name, "verl")
    if _TRUTH.name not in rows.names:
        raise JobError(
            f"verl reads the columns prompt, data_source and reward_model, and this output lacks "
            f"some. {rows.remedy}"
        )
    return settings(output)


TRAINER = Trainer(name="verl", title=LAYOUT.name, chats=LAYOUT, check=check, settings=settings)
