"""Writes the first table of docs/trainers.md from the trainers' own declarations."""

import re
from collections.abc import Iterator
from pathlib import Path

from trainshards.tasks.chat.kinds import Kind
from trainshards.trainers import TRAINERS
from trainshards.trainers.base import Trainer

PAGE = Path(__file__).with_name("trainers.md")
_HEAD = "| Trainer | Data | Command | Format |\n|---|---|---|---|\n"


def _uses(trainer: Trainer) -> Iterator[tuple[str, str, str, str]]:
    """Yields the data, the job, its further flags and the format."""
    if needs := trainer.takes.get("documents"):
        flags = "" if needs.cuts_its_own_samples else " --seq_length 2048"
        flags += " --validation_fraction 0.1" if needs.needs_validation else ""
        yield "Text", "lm_corpus", flags, needs.format
    if chats := trainer.chats:
        flags = "" if chats.fits[0] == "none" else " --max_length 4096"
        if Kind.CONVERSATIONS in chats.kinds:
            data = "Chats, preference pairs" if Kind.PAIRS in chats.kinds else "Chats"
            yield data, "chat", flags, chats.format.name
        if Kind.LABELLED in chats.kinds:
            yield "Labelled answers", "chat", f"{flags} --task kto", chats.format.name
        if Kind.PROMPTS in chats.kinds:
            yield "Prompts for RL", "chat", f"{flags} --task rl", chats.format.name
    if needs := trainer.takes.get("completions"):
        yield "Context and completion", "finetune", " --add_bos --add_eos", needs.format


def table() -> str:
    """A line for each kind of data that a trainer takes."""
    return _HEAD + "".join(
        f"| {one.title} | {data} | `beam-jobs {job} --for {one.name}{flags}` | `{format}` |\n"
        for one in TRAINERS.values()
        for data, job, flags, format in _uses(one)
    )


if __name__ == "__main__":
    old = re.compile(re.escape(_HEAD) + r"(\|.*\n)*")
    PAGE.write_text(old.sub(table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
