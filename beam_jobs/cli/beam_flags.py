"""Beam's own options, which pass through a job."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from beam_jobs.cli.flags import refuse_unknown
from trainshards.core.errors import UsageError


def parse_beam_flags(arguments: Sequence[str], ours: argparse.ArgumentParser) -> dict[str, Any]:
    """Beam only warns of a flag that it does not know, and takes abbreviations."""
    parser = beam_parser()
    given, unknown = parser.parse_known_args(arguments)
    if unknown and unknown[0].startswith("--dask_") and "address" not in given:
        raise UsageError(f"{unknown[0]} needs --runner DaskRunner")
    refuse_unknown(unknown, [ours, parser])
    return vars(given)


def beam_parser() -> argparse.ArgumentParser:
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    class BeamParser(_BeamArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UsageError(message)

    parser = BeamParser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)
    return parser
