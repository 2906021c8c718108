"""The entries of skipped.jsonl: each file that a job found and did not read.

A plan lists the files that the launcher skipped. Only workers see the members of archives, so those
travel to the sink among a chunk's notices.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from trainshards.inputs.plan import Plan

SKIPPED = "skipped"  # the stem of the list's name

Entry = dict[str, Any]


def skipped_entries(plans: Sequence[Plan]) -> Iterator[Entry]:
    """Those of all the sources of a sink."""
    skipped = {one.path: one for plan in plans for one in plan.skipped}
    read = {file.path for plan in plans for file in plan.files}  # by another of the sources
    return (one._asdict() for one in skipped.values() if one.path not in read)
