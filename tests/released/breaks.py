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


_PASS_THE_MODEL = "write `PackedCollator(model)`, after you have made the model"
_LOADER = "loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PackedCollator({}))\n"
_LOOP = "for step, batch in enumerate(loader, 1):"

BREAKS: list[Break] = [
    Break('batch["labels"]', 'read `batch["targets"]` instead of `batch["labels"]`'),
    Break("verify out/code --for pangu", "Make the output with `--for pangu`", "verify out/code"),
    # The guide made its loader before its model, so the first two move that line.
    Break(_LOADER.format(""), _PASS_THE_MODEL, ""),
    Break(_LOOP, _PASS_THE_MODEL, _LOADER.format("model") + _LOOP),
    Break("PackedCollator()", _PASS_THE_MODEL, "PackedCollator(model)"),
    Break(
        "TrainSampler.set_epoch, to an earlier epoch", "To read an epoch again, make a new sampler"
    ),
    Break("next(iter(loader)) for each step", "call `iter(loader)` once and `next` on that"),
    Break("Trainer, on a checkpoint of its own shuffle", "or set `ignore_data_skip=True`"),
    Break("an output with several splits, as a job's input", "Give one split's folder"),
]


def upgraded(program):
    for one in BREAKS:
        if one.new is not None:
            program = program.replace(one.old, one.new)
    return program


def unexplained(lost):
    return sorted(set(lost) - {one.old for one in BREAKS})
