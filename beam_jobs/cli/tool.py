"""Runs a command that reads an output and needs no Beam."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

from beam_jobs.cli.exits import status_of
from beam_jobs.cli.flags import Parser, refuse_unknown


def tool_parser(command: str, description: str, examples: str, operand: str = "") -> Parser:
    """Makes a command's parser, with those of Beam's flags for object stores that reading needs."""
    parser = Parser(f"beam-jobs {command}", description, examples, operand)
    add = parser.add_argument_group("object stores").add_argument
    add("--s3_endpoint_url", metavar="URL", help="the endpoint for s3://, if it is not Amazon's")
    add("--s3_region_name", metavar="NAME", help="the region for s3://")
    add("--no_auth", action="store_true", help="read gs:// without credentials")
    return parser


def run_tool(parser: Parser, command: Callable[[Namespace], int]) -> NoReturn:
    """Parses the flags, runs the command, and ends the process with the status that it returns."""

    def run() -> int:
        flags, unknown = parser.parse_known_args()
        refuse_unknown(unknown, [parser])
        from beam_jobs.cli.stores import configure_stores

        configure_stores(vars(flags))
        return command(flags)

    sys.exit(status_of(run, parser.prog))
