"""Runs `beam-jobs trace` in the test's process."""

import json

from beam_jobs import trace
from beam_jobs.cli.reports.traces import as_text
from tests.support.jobs import arguments


def traced(output, **flags):
    """Gives what `--json` prints. It also lays the answer out, which must not fail."""
    found = trace.trace(trace.make_parser().parse_args([str(output), *arguments(flags)]))
    as_text(found)
    return json.loads(json.dumps(found))
