"""Checks an output, and its fit to a trainer."""

from argparse import Namespace

from beam_jobs.cli.console import show, show_warnings
from beam_jobs.cli.flags import Parser, bounded
from beam_jobs.cli.tool import run_tool, tool_parser
from trainshards.core.display import plural
from trainshards.core.errors import JobError
from trainshards.trainers import TRAINERS, check_for_trainer
from trainshards.trainers.checks.findings import TrainerCheck


def _verify(flags: Namespace) -> int:
    from trainshards.audit.verification import family_remarks, faults_of
    from trainshards.catalog.manifest import MANIFEST, read_manifest
    from trainshards.catalog.outputs import Output
    from trainshards.storage.locations import locate
    from trainshards.tokenizer.special_tokens import resizing_warnings

    folder = locate(flags.folder)
    if (manifest := read_manifest(folder)) is None:
        if not folder.is_dir():
            raise JobError(f"There is no folder {folder}.")
        raise JobError(
            f"{folder / MANIFEST} is missing or damaged, so this is no finished output.\n"
            "Give the folder that a job's --output named."
        )
    output = Output(folder, manifest)
    vocab_size = flags.vocab_size or (manifest["tokenizer"] or {}).get("vocab_size")
    fit = check_for_trainer(flags.trainer, output) if flags.trainer else TrainerCheck()
    if faults := [*faults_of(output, vocab_size), *fit.faults]:
        show("\n  ".join([f"{folder} has {plural(len(faults), 'fault')}:", *faults]))
        return 1
    shards, rows = len(manifest["shards"]), manifest["counts"]["rows_written"]
    size = f"{plural(shards, 'shard')}, {plural(rows, 'row')}"
    if len(manifest["formats"]) > 1:
        size += f" in each of {len(manifest['formats'])} formats"
    lines = [f"{folder} is sound: {size}.", *family_remarks(output)]
    lines += [f"Note: {note}" for note in fit.notes]
    if not vocab_size:
        lines.append("Note: No vocabulary is recorded. --vocab_size checks the ids.")
    if flags.trainer:
        lines += [f"\nSettings for {flags.trainer}:", fit.text]
    show("\n".join(lines))
    show_warnings([*resizing_warnings(manifest["tokenizer"]), *fit.warnings])
    return 0


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = tool_parser(
        "verify",
        "Reads a whole output: checksums, counts, widths, ids, loss masks and stray files.\n"
        "Exits with 1 on any fault.",
        "  beam-jobs verify out/code\n  beam-jobs verify out/code --for codegeex",
        operand="OUT",
    )
    add = parser.add_argument
    add("folder", metavar="OUT", help="an output folder")
    add(
        "--for",
        dest="trainer",
        choices=tuple(TRAINERS),
        help="also check how this trainer would read it, and print its settings",
    )
    add(
        "--vocab_size",
        type=bounded(int, 1),
        metavar="N",
        help="the size of the vocabulary that all ids must be in (default: the saved tokenizer's)",
    )
    return parser


if __name__ == "__main__":
    run_tool(make_parser(), _verify)
