"""llm.c, which cuts samples from one running text."""

from trainshards.catalog.outputs import Output
from trainshards.formats.streams import llmc_type
from trainshards.storage import open_binary
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck, as_flags, glob_of
from trainshards.trainers.checks.rows import TrainingRows
from trainshards.trainers.checks.streams import one_stream, vocabulary_size

_GPT2_VOCABULARY = 50257


def check(output: Output) -> TrainerCheck:
    """Flags for its Python trainers. The C ones take the same patterns as -i and -j."""
    rows = TrainingRows(output, "llm.c")
    files, found = one_stream(rows, "llmc")
    flags: dict[str, object] = {"input_bin": glob_of(files.folder, ".bin")}
    if validation := files.shards("validation"):
        flags["input_val_bin"] = glob_of(files.path(validation[0]).parent, ".bin")
    if length := rows.settings.get("seq_length"):
        flags["sequence_length"] = length
    found.settings += as_flags(flags)
    with open_binary(files.path(files.shards("train")[0])) as file:
        is_narrow = llmc_type(file.read(8)) == "uint16"
    found.notes.append(
        "These files are for train_gpt2.py. train_gpt2cu takes the same patterns as -i and -j."
        if is_narrow
        else "These files hold uint32, and are for train_llama3.py."
    )
    if is_narrow and (size := vocabulary_size(output)) > _GPT2_VOCABULARY:
        found.warnings.append(
            f"llm.c's GPT-2 has {_GPT2_VOCABULARY:,} ids, and this tokenizer {size:,}."
        )
    return found


TRAINER = Trainer(
    name="llmc", title="llm.c", takes={"documents": Needs("llmc", "stream")}, check=check
)
