"""nanoGPT, which cuts samples from one running text."""

from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

_NANOGPT_VOCABULARY = 50304  # what train.py assumes, unless a meta.pkl says otherwise


def check(output: Output) -> TrainerCheck:
    """Gives the lines for one of its configuration files."""
    rows = TrainingRows(output, "nanoGPT", "nanogpt")
    files, found = rows.as_running_text("nanogpt")
    found.settings.append(f"dataset = {str(files.folder('train'))!r}")
    if length := rows.settings.get("seq_length"):
        found.settings.append(f"block_size = {length}")
    if not files.shards("validation"):
        found.warnings.append("nanoGPT also opens val.bin, which --validation_fraction makes.")
    if (size := rows.vocabulary_size) > _NANOGPT_VOCABULARY:
        found.edits.append(f"Set meta_vocab_size = {size} in train.py, where it is None.")
    return found


TRAINER = Trainer(
    name="nanogpt",
    title="nanoGPT",
    takes={"documents": Needs("nanogpt", "stream", needs_validation=True)},
    check=check,
    reads_any_split=False,
)
