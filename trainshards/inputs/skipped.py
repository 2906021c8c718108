"""The entries of skipped.jsonl: each file that a job found and did not read.

A plan lists the files that the launcher skipped. Only workers see the members of archives, so those
travel to the sink among a chunk's notices, behind a mark that no notice for the user has.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainshards.inputs.plan import Plan
from trainshards.storage.listing import Skipped

SKIPPED = "skipped"  # the stem of the list's name

_MARK = "\x1c"

Entry = dict[str, Any]


def skipped_entries(plans: Sequence[Plan]) -> Iterator[Entry]:
    """Those of all the sources of a sink."""
    skipped = {one.path: one for plan in plans for one in plan.skipped}
    read = {file.path for plan in plans for file in plan.files}  # by another of the sources
    return (one._asdict() for one in skipped.values() if one.path not in read)


def as_notices(members: Sequence[Skipped]) -> list[str]:
    """Wraps the skipped members of an archive for their way to the sink."""
    return [_MARK + json.dumps(members)] if members else []


def parted_from(notices: Iterable[str]) -> tuple[list[str], list[Entry]]:
    """Separates the other notices from the entries that `as_notices` wrapped."""
    others, entries = [], []
    for notice in notices:
        if notice.startswith(_MARK):
            entries += [Skipped(*one)._asdict() for one in json.loads(notice[1:])]
        else:
            others.append(notice)
    return others, entries
