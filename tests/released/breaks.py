"""What the release's manual describes, and no longer works, because users gain from that."""

from typing import NamedTuple


class Break(NamedTuple):
    """One deliberate break.

    Attributes:
        old: A piece of a program, or else a flag or a name as the failing test shows it.
        changelog: The words of CHANGELOG.md that give the upgrade step.
        new: For a piece of a program, what the upgrade step makes of it.
    """

    old: str
    changelog: str
    new: str | None = None


BREAKS: list[Break] = [
    Break(
        "TrainSampler.set_epoch, to an earlier epoch", "To read an epoch again, make a new sampler"
    ),
    Break("Trainer, on a checkpoint of its own shuffle", "or set `ignore_data_skip=True`"),
]


def upgraded(program):
    for one in BREAKS:
        if one.new is not None:
            program = program.replace(one.old, one.new)
    return program


def unexplained(lost):
    return sorted(set(lost) - {one.old for one in BREAKS})
