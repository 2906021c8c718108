"""Traces a row or a training step to its records, and a record to its rows."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from beam_jobs.cli.console import show, show_styled
from beam_jobs.cli.flags import Parser, bounded
from beam_jobs.cli.tool import run_tool, tool_parser
from trainshards.core.errors import JobError, UsageError

if TYPE_CHECKING:
    from trainshards.audit.steps import Batching
    from trainshards.catalog.outputs import Output

_BATCHING = ("batch_size", "world_size", "global_batch_size", "consumed")
_OF_STEPS = (*_BATCHING, "order", "seed", "block_size", "hosts", "state", "indexes")
_TRAINERS_WITH_OUR_ORDER = (None, "transformers")
_TRAINERS_WITH_GPT_DATASET = ("megatron", "mindspeed")


def trace(flags: Namespace) -> dict[str, Any]:
    """Answers the question that the flags ask, in the form that `--json` prints."""
    import trainshards
    from trainshards.audit.tracing import Tracer
    from trainshards.audit.whereabouts import whereabouts
    from trainshards.catalog.manifest import read_manifest
    from trainshards.catalog.outputs import Output
    from trainshards.storage.locations import locate

    folder = locate(flags.folder)
    if not (manifest := read_manifest(folder)):
        raise JobError(f"{folder} is no finished output of beam-jobs: it has no manifest.json.")
    output = Output(folder, manifest)
    if flags.step is None:
        _refuse(flags, _OF_STEPS, "without --step")
    if flags.source is not None:
        _refuse(flags, ("split", "tokenizer"), "with --source")
        return whereabouts(output, flags.source)
    if flags.row is not None:
        dataset = trainshards.open(flags.folder, flags.split or "train")
        return Tracer(output, flags.tokenizer).row(dataset, flags.row)
    if _order_of(flags, output) == "megatron":
        return _megatron_step(flags, output)
    return _sampler_step(flags, output)


def _order_of(flags: Namespace, output: "Output") -> str:
    """Tells the order from the flags, or else from the trainer that the output was made for."""
    trainer, formats = output.manifest["settings"].get("trainer"), output.manifest["formats"]
    if flags.order or flags.state:
        return flags.order or "sampler"
    is_gpt_dataset = trainer in _TRAINERS_WITH_GPT_DATASET and len(output.manifest["schema"]) == 1
    if flags.indexes or is_gpt_dataset:
        return "megatron"
    if trainer in _TRAINERS_WITH_OUR_ORDER and "megatron" not in formats:
        return "sampler"
    raise UsageError(
        f"{trainer or 'Megatron'} may have read {output.folder} in an order of its own. Give "
        "--order sampler if the training used TrainSampler or a loader of trainshards, or "
        "--order megatron if it used GPTDataset. No other order can be traced"
    )


def _sampler_step(flags: Namespace, output: "Output") -> dict[str, Any]:
    import trainshards
    from trainshards.audit import steps
    from trainshards.audit.tracing import Tracer

    _refuse(flags, ("indexes",), "in TrainSampler's order")
    split = flags.split or "train"
    dataset = trainshards.open(flags.folder, split)
    if flags.state is None:
        order = {"seed": flags.seed or 0, "block_size": flags.block_size, "hosts": flags.hosts or 1}
        batch = steps.batch_by_settings(
            dataset, flags.step, _batching(flags), consumed=flags.consumed, **order
        )
    else:
        _refuse(flags, ("seed", "block_size", "hosts"), "with --state, which holds it")
        state = steps.read_state(flags.state)
        formats = [
            trainshards.open(flags.folder, split, format=name)
            for name in output.manifest["formats"]
        ]
        if steps.is_trainers(state):
            _refuse(flags, _BATCHING, "with a checkpoint of Trainer, which holds it")
            batch = steps.batch_by_trainer(formats, flags.step, state)
        else:
            batching = _batching(flags)
            batch = steps.batch_by_state(formats, flags.step, batching, state, flags.consumed)
    return Tracer(output, flags.tokenizer).step(dataset, flags.step, batch)


def _megatron_step(flags: Namespace, output: "Output") -> dict[str, Any]:
    from trainshards.audit.megatron_order import MegatronOrder
    from trainshards.audit.steps import Batching
    from trainshards.audit.tracing import Tracer
    from trainshards.trainers.checks.output import cache_folder

    _refuse(flags, ("seed", "block_size", "hosts", "state", "split"), "in Megatron's order")
    if not flags.global_batch_size:
        raise UsageError("Megatron's order needs the training's --global_batch_size")
    batching = _batching(flags) if flags.batch_size or flags.world_size else None
    positions = Batching(flags.global_batch_size).positions(flags.step, None, flags.consumed)
    order = MegatronOrder(output, flags.indexes or cache_folder(output))
    return Tracer(output, flags.tokenizer).megatron_step(order, flags.step, positions, batching)


def _batching(flags: Namespace) -> "Batching":
    from trainshards.audit.steps import Batching

    if not flags.batch_size:
        raise UsageError("--step needs --batch_size, which is the size of one rank's batch")
    batching = Batching(flags.batch_size, flags.world_size or 1)
    accumulation, rest = divmod(flags.global_batch_size or batching.stride, batching.stride)
    if rest:
        raise UsageError("--global_batch_size must be a multiple of --batch_size x --world_size")
    return batching._replace(accumulation=accumulation)


def _refuse(flags: Namespace, names: tuple[str, ...], where: str) -> None:
    """Raises UsageError for a flag that would be ignored."""
    for name in names:
        if getattr(flags, name) is not None:
            raise UsageError(f"--{name} has no effect {where}")


def _print_trace(flags: Namespace) -> int:
    from beam_jobs.cli.reports.traces import as_text

    found = trace(flags)
    if flags.json:
        show(json.dumps(found, indent=1))
    else:
        show_styled(as_text(found))
    return 0


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = tool_parser(
        "trace",
        "Shows the records in a row or a training step, or finds the rows that hold a record.",
        "  beam-jobs trace out/web --row 7\n"
        "  beam-jobs trace out/web --step 137 --batch_size 8 --world_size 4 --seed 1\n"
        "  beam-jobs trace out/web --step 137 --state checkpoint-500\n"
        "  beam-jobs trace out/megatron --step 137 --global_batch_size 1024\n"
        "  beam-jobs trace out/web --source web.jsonl:12",
        operand="OUT",
    )
    parser.add_argument("folder", metavar="OUT", help="an output folder")
    index: dict[str, Any] = {"type": bounded(int, 0), "metavar": "N"}
    count: dict[str, Any] = {"type": bounded(int, 1), "metavar": "N"}

    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--row", **index, help="show the records in this row, counted from 0")
    add("--step", **count, help="show the records in this training step, counted from 1")
    add(
        "--source",
        metavar="FILE:LINE",
        help="find the rows that hold this record of the input, or say why none does",
    )

    add = parser.add_argument
    add("--split", metavar="NAME", help="the split of the row or the step (default: train)")
    add(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer to decode with (default: the saved one, or else rows are shown as ids)",
    )
    add("--json", action="store_true", help="print JSON, for scripts")

    add = parser.add_argument_group("the training, for --step").add_argument
    add(
        "--order",
        choices=("sampler", "megatron"),
        help="the order of TrainSampler, or of Megatron's GPTDataset (default: that of the "
        "output's trainer)",
    )
    add("--batch_size", **count, help="the number of rows in one rank's batch")
    add("--world_size", **count, help="the number of data-parallel ranks (default: 1)")
    add(
        "--global_batch_size",
        **count,
        help="the number of rows in a step, with all ranks and any accumulation of gradients "
        "(default: one batch on each rank; Megatron's order needs it)",
    )
    add("--seed", **index, help="the sampler's seed (default: 0)")
    add("--block_size", **count, help="the sampler's block size, if it had one")
    add("--hosts", **count, help="the sampler's number of hosts (default: 1)")
    add(
        "--state",
        metavar="PATH",
        help="a sampler's state as JSON, or a checkpoint of transformers' Trainer",
    )
    add(
        "--consumed",
        **count,
        help="the number of rows that all ranks had read by the end of the step, if the size of "
        "the steps has changed during the training",
    )
    add(
        "--indexes",
        metavar="PATH",
        help="the folder of Megatron's cached indexes, or one description in it (default: the "
        "folder in the output's settings for Megatron)",
    )
    return parser


if __name__ == "__main__":
    run_tool(make_parser(), _print_trace)
