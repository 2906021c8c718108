"""For the trainers that cut samples from one running text."""

from trainshards.trainers.checks.files import Files
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows

WITHOUT_PADDING = "The lm_corpus job writes documents without it."


def one_stream(rows: TrainingRows, format: str) -> tuple[Files, TrainerCheck]:
    """Gives the files in `format`, and the faults of rows that are padded or masked."""
    rows.require_no_selection()
    files = Files.required(rows.output, rows.trainer, format, *rows.only_ids)
    joined = None if rows.continue_each_other else rows
    return files, TrainerCheck(faults=rows.padding_faults(WITHOUT_PADDING), joined=joined)
