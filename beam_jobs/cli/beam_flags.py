"""Beam's own options, which pass through a job."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.cli.flags import refuse_unknown
from trainshards.core.errors import UsageError
from trainshards.storage.s3 import ADDRESSING_STYLES
from transforms.beam_internals import options_parser


class _AddressingOptions(PipelineOptions):
    """What Beam's own options for S3 lack. Beam finds it as a subclass."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--s3_addressing_style",
            choices=ADDRESSING_STYLES,
            help="where a request names the bucket: in the path, or in the host name",
        )


def parse_beam_flags(arguments: Sequence[str], ours: argparse.ArgumentParser) -> dict[str, Any]:
    """Beam only warns of a flag that it does not know, and takes abbreviations."""
    parser = beam_parser()
    given, unknown = parser.parse_known_args(arguments)
    if unknown and unknown[0].startswith("--dask_") and "address" not in given:
        raise UsageError(f"{unknown[0]} needs --runner DaskRunner")
    refuse_unknown(unknown, [ours, parser])
    return vars(given)


def beam_parser() -> argparse.ArgumentParser:
    """Knows Beam's options, and raises UsageError."""

    def fail(message: str) -> NoReturn:
        raise UsageError(message)

    return options_parser(fail)
