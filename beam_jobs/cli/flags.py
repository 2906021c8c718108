"""The flags that every job takes, and the checking of Beam's."""

import argparse
import difflib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from beam_jobs.cli.job import Job
from trainshards.core.errors import UsageError

# These decide where and how fast a job runs, or whether it fails, and never what it writes.
_NOT_SETTINGS = {
    *("input", "output", "overwrite", "max_reject_fraction"),
    *("runner", "direct_num_workers"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str, examples: str, operand: str = "") -> None:
        super().__init__(
            prog=f"beam-jobs {name}",
            usage=" ".join(f"%(prog)s {operand} [flags]".split()),
            description=description,
            epilog=f"examples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def whole_number(minimum: int, maximum: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}") from None
        if not minimum <= number <= maximum:
            bound = f"at least {minimum}" if number < minimum else f"at most {maximum:,}"
            raise argparse.ArgumentTypeError(f"must be {bound}, got {text}")
        return number

    return parse


def fraction(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return number


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def parser_for(job: Job) -> Parser:
    parser = Parser(job.name, job.description, job.examples)
    job.add_flags(parser)

    def spellings(name: str) -> list[str]:
        return [f"--{one}" for one in (name, *job.aliases.get(name, "").split())]

    add = parser.add_argument_group("input and output").add_argument
    add(
        *spellings("input"),
        nargs="+",
        action="extend",
        required=job.needs_input,
        metavar="PATH",
        help=f"{job.input_help}; files, folders or globs, on this machine, gs:// or s3://",
    )
    add(
        *spellings("output"),
        default=f"out/{job.name}",
        metavar="FOLDER",
        help="default: %(default)s",
    )
    add(
        "--format",
        type=names,
        default=job.default_format,
        required=job.default_format is None,
        help="one or more, with commas: mindrecord, megatron, bin, parquet, tfrecord, lmdb, jsonl"
        + " (default: %(default)s)" * bool(job.default_format),
    )
    add(
        "--megatron_dtype",
        choices=("auto", "uint16", "int32", "int64"),
        default="auto",
        help="the type of Megatron's tokens (default: from the data)",
    )
    add("--num_shards", type=whole_number(1), metavar="N", help="default: from the data's size")
    add("--shuffle", action="store_true", help="shuffle all rows; default: the input's order")
    add(
        "--validation_fraction",
        type=fraction,
        default=0.0,
        metavar="F",
        help="set this share of the records aside, as the split `validation`",
    )
    add("--seed", type=whole_number(0), default=0, metavar="N", help="of both (default: 0)")
    add("--limit", type=whole_number(1), metavar="N", help="read only the first N records")
    add(
        "--max_reject_fraction",
        type=fraction,
        default=0.01,
        metavar="F",
        help="fail above this share of rejected records; 0 is strict (default: %(default)s)",
    )
    add(*spellings("overwrite"), action="store_true", help="replace a different, finished output")

    add = parser.add_argument_group("running", "Beam's other options pass through.").add_argument
    add(
        "--runner",
        default="DirectRunner",
        help="%(default)s (default) is this machine; or DaskRunner, DataflowRunner, ...",
    )
    add(
        *spellings("direct_num_workers"),
        type=whole_number(0, 4096),
        default=0,
        metavar="N",
        help="worker processes on this machine (default: one per usable core)",
    )
    return parser


def add_tokenizer_flag(parser: argparse.ArgumentParser, *aliases: str, needed: str = "") -> Any:
    """Returns the function that adds to its group. Without `needed`, the flag is required."""
    add = parser.add_argument_group("tokenizer").add_argument
    meaning = "a hub name, a folder or a tokenizer.json" + f"; {needed}" * bool(needed)
    add("--tokenizer", *aliases, required=not needed, metavar="NAME", help=meaning)
    return add


def add_number_flag(
    add: Callable[..., Any], name: str, kind: Callable[[str], int], default: int, meaning: str
) -> None:
    add(
        f"--{name}", type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})"
    )


def add_columns_flag(add: Callable[..., Any]) -> None:
    add("--columns", type=names, metavar="A,B", help="read only these (default: all)")


def add_tokenizer_flags(parser: argparse.ArgumentParser, *, needed: str) -> None:
    add = add_tokenizer_flag(parser, needed=needed)
    add(
        "--tokenizer_backend",
        choices=("auto", "fastokens", "tokenizers"),
        default="auto",
        help="default: fastokens for byte-level BPE, where it gives the same ids",
    )


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text input").add_argument
    add(
        "--text_field",
        default="text",
        metavar="NAME",
        help="the field with the text, in JSON and Parquet (default: %(default)s)",
    )
    add(
        "--documents",
        choices=("auto", "files", "lines"),
        default="auto",
        help="auto: JSON and Parquet hold records, and any other file is one document; "
        "files: JSON files are documents too; lines: a line of a text file is a document",
    )


def with_plain_switches(arguments: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Dataflow's launcher passes `--shuffle=true`, and transformers' scripts `--switch True`."""
    switches = {
        name for name, action in parser._option_string_actions.items() if action.const is True
    }
    plain: list[str] = []
    for argument in arguments:
        name, _, value = argument.partition("=")
        if plain and plain[-1] in switches and argument.lower() in ("true", "false"):
            name, value = plain.pop(), argument
        if name in switches and value.lower() in ("true", "false"):
            plain += [name] * (value.lower() == "true")
        else:
            plain.append(argument)
    return plain


def settings_of(job: Job, flags: argparse.Namespace) -> dict[str, Any]:
    left_out = _NOT_SETTINGS.union(job.not_settings)
    return {name: value for name, value in vars(flags).items() if name not in left_out}


def refuse_unknown(arguments: Sequence[str], parsers: Iterable[argparse.ArgumentParser]) -> None:
    if not arguments:
        return
    name = arguments[0].partition("=")[0]
    if not name.startswith("-"):
        raise UsageError(f"{name!r} belongs to no flag")
    for parser in parsers:
        known = list(parser._option_string_actions)
        longer = [
            flag for flag in known if flag.startswith(name.replace("-", "_").replace("__", "--"))
        ]
        if nearest := longer or difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            raise UsageError(f"there is no flag {name}. Did you mean {nearest[0]}?")
    raise UsageError(f"there is no flag {name}")
