"""llm.c, which cuts samples from one running text."""

from typing import NamedTuple

from trainshards.catalog.outputs import Output
from trainshards.formats.streams import llmc_type
from trainshards.storage import open_binary
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck, as_flags, glob_of
from trainshards.trainers.checks.rows import TrainingRows


class _Script(NamedTuple):
    """One of its Python trainers, with the vocabulary and the context that are built into it."""

    name: str
    vocabulary: int
    longest: int


_SCRIPTS = {
    "uint16": _Script("train_gpt2.py", 50_257, 1024),
    "uint32": _Script("train_llama3.py", 128_256, 8192),
}


def check(output: Output) -> TrainerCheck:
    """Gives the flags for the Python trainer that reads ids of this size."""
    rows = TrainingRows(output, "llm.c", "llmc")
    files, found = rows.as_running_text("llmc")
    with open_binary(files.paths("train")[0]) as file:
        script = _SCRIPTS[str(llmc_type(file.read(8)))]
    flags: dict[str, object] = {"input_bin": glob_of(files.folder("train"), ".bin")}
    if files.shards("validation"):
        flags["input_val_bin"] = glob_of(files.folder("validation"), ".bin")
    else:
        found.edits.append("Remove --input_val_bin.")
    flags["overfit_single_batch"] = 0  # by default, it trains on its first batch again and again
    if length := rows.settings.get("seq_length"):
        flags["sequence_length"] = length
        found.edits.append(
            f"Make --total_batch_size a multiple of {length} times all ranks' batch."
        )
        if length > script.longest:
            found.edits.append(
                f"In {script.name}, raise the block size and the assertion on T from "
                f"{script.longest} to {length}."
            )
    if (size := rows.vocabulary_size) > script.vocabulary:
        found.edits.append(
            f"In {script.name}, raise vocab_size from {script.vocabulary} to {size}."
        )
    found.settings, found.syntax = as_flags(flags), "sh"
    found.notes.append(f"These files are for {script.name}.")
    if script is _SCRIPTS["uint16"]:
        found.notes.append("train_gpt2cu takes the same patterns as -i and -j.")
    return found


TRAINER = Trainer(
    name="llmc", title="llm.c", takes={"documents": Needs("llmc", "stream")}, check=check
)
