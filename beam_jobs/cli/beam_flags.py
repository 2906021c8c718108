"""Checks the flags that a job passes on to Beam."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.cli.flags import refuse_unknown
from trainshards.core.errors import UsageError
from trainshards.storage.s3 import ADDRESSING_STYLES


class _AddressingOptions(PipelineOptions):
    """Adds a flag that Beam's options for S3 lack. Beam finds it by being its base class."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--s3_addressing_style",
            choices=ADDRESSING_STYLES,
            help="where a request names the bucket: in the path, or in the host name",
        )


class _Parser(argparse.ArgumentParser):
    """Takes the declarations of Beam's options, and raises UsageError instead of exiting."""

    add_value_provider_argument = argparse.ArgumentParser.add_argument

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_beam_flags(arguments: Sequence[str], ours: argparse.ArgumentParser) -> dict[str, Any]:
    """Returns the options' values. Raises UsageError for an unknown flag, where Beam only warns."""
    parser = beam_parser()
    given, unknown = parser.parse_known_args(arguments)
    if unknown and unknown[0].startswith("--dask_") and "address" not in given:
        raise UsageError(f"{unknown[0]} needs --runner DaskRunner")
    refuse_unknown(unknown, [ours, parser])
    return vars(given)


def beam_parser() -> argparse.ArgumentParser:
    """Returns a parser of all the options that Beam knows, which takes no abbreviations."""
    parser = _Parser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)  # Beam's documented way to declare options
    return parser
