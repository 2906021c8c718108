"""nanoGPT and llm.c, which cut samples from one running text."""

from trainshards.audit.trainers.files import Files
from trainshards.audit.trainers.findings import TrainerCheck, as_flags, glob_of
from trainshards.audit.trainers.rows import TrainingRows
from trainshards.catalog.outputs import Output
from trainshards.formats.streams import llmc_type
from trainshards.storage import open_binary

_NANOGPT_VOCABULARY = 50304  # what train.py assumes, unless a meta.pkl says otherwise
_GPT2_VOCABULARY = 50257


def check_nanogpt(output: Output) -> TrainerCheck:
    """Lines for one of its configuration files."""
    rows = TrainingRows(output, "nanoGPT")
    files, found = _one_stream(rows, "nanogpt")
    found.settings.append(f"dataset = {str(files.folder)!r}")
    if length := rows.settings.get("seq_length"):
        found.settings.append(f"block_size = {length}")
    if not files.shards("validation"):
        found.warnings.append("nanoGPT also opens val.bin, which --validation_fraction makes.")
    if (size := _vocabulary(output)) > _NANOGPT_VOCABULARY:
        found.warnings.append(
            f"nanoGPT's model has {_NANOGPT_VOCABULARY:,} ids, and the tokenizer has {size:,}. "
            f"Set meta_vocab_size = {size} in train.py."
        )
    return found


def check_llmc(output: Output) -> TrainerCheck:
    """Flags for its Python trainers. The C ones take the same patterns as -i and -j."""
    rows = TrainingRows(output, "llm.c")
    files, found = _one_stream(rows, "llmc")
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
    if is_narrow and (size := _vocabulary(output)) > _GPT2_VOCABULARY:
        found.warnings.append(
            f"llm.c's GPT-2 has {_GPT2_VOCABULARY:,} ids, and this tokenizer {size:,}."
        )
    return found


def _one_stream(rows: TrainingRows, format: str) -> tuple[Files, TrainerCheck]:
    rows.require_no_selection()
    files = Files.required(rows.output, rows.trainer, format, *rows.only_ids)
    joined = None if rows.continue_each_other else rows
    return files, TrainerCheck(faults=rows.padding_faults(), joined=joined)


def _vocabulary(output: Output) -> int:
    return (output.manifest["tokenizer"] or {}).get("vocab_size", 0)
