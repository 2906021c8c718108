"""Code, as LMDB token ids, to rows of one length."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.launch.console import notify
from beam_jobs.launch.flags import whole_number
from beam_jobs.launch.job import Job, Recipe
from beam_jobs.launch.run import run_job

_TOKENS_PER_CHUNK = 2**22


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add(
        "--seq_length",
        type=whole_number(1, 2**24),
        default=2048,
        metavar="N",
        help="the model's context; a row holds N + 1 ids (default: %(default)s)",
    )
    add(
        "--eod_id",
        type=whole_number(0),
        default=50256,
        metavar="ID",
        help="the end-of-document id, which pads short rows (default: %(default)s)",
    )
    add(
        "--eod_reset",
        type=int,
        choices=(0, 1),
        default=1,
        help="recorded for the loaders: restart positions and attention after each EOD "
        "(default: %(default)s)",
    )
    add = parser.add_argument_group("LMDB input").add_argument
    add(
        "--ids_field",
        default="input_ids",
        metavar="NAME",
        help="where records are dicts, the field with the ids (default: %(default)s)",
    )
    add(
        "--keep_loss_mask",
        action="store_true",
        help="also write the mask of (ids, loss_mask) records, padded with 0",
    )


def _recipe(flags: Namespace, scratch: Path) -> Recipe:
    from beam_jobs.sample import SampleSource
    from trainshards.inputs.lmdb import LMDBSource
    from transforms import PadToSeqLen

    width = flags.seq_length + 1

    def read(paths: Sequence[str | Path]) -> LMDBSource:
        return LMDBSource(
            paths,
            ids_field=flags.ids_field,
            keep_loss_mask=flags.keep_loss_mask,
            limit=flags.limit,
            records_per_chunk=max(1, _TOKENS_PER_CHUNK // max(width, 256)),
        )

    if not flags.input:
        notify("No --input was given, so this runs on the small sample that ships with beam-jobs.")
    source = read(flags.input) if flags.input else SampleSource(scratch, read)
    return Recipe(source, [PadToSeqLen(width, pad_id=flags.eod_id)])


JOB = Job(
    name="codegeex",
    description="Turns tokenized code in LMDB into rows of seq_length + 1 ids, cut or padded.",
    examples="""\
  beam-jobs codegeex                      # a small built-in sample
  beam-jobs codegeex --code_data code.lmdb --output out/code
  beam-jobs codegeex --input dbs/ --seq_length 1024 --format mindrecord,parquet --limit 1000""",
    input_help="LMDB databases",
    input_aliases=["--code_data"],
    default_format="mindrecord",
    add_flags=_add_flags,
    recipe=_recipe,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
