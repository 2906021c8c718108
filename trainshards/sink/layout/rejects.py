"""Writes rejects.jsonl, and fails a run that rejected too much."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from trainshards import storage
from trainshards.core.chunk import Reject
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.rows import REJECTS_LOGGED
from trainshards.sink.staging.chunks import Receipt, load_rejects
from trainshards.sink.target import Target
from trainshards.storage.listing import natural_key
from trainshards.storage.locations import Location

_REASONS_TRACKED = 1000
_REASONS_KEPT = 20
_REASONS_SHOWN = 3
_AHEAD = 4


@dataclass(frozen=True)
class GroupRejects:
    """A group's rejects. Lines are numbered as far as the group alone can tell.

    Attributes:
        file: Where they are staged, in order, if there are any.
        lines: For each file that is read in ranges, how many of its lines the group has.
        begun: Those of the files whose first line is among these.
    """

    file: Location | None
    lines: Counter[str]
    begun: set[str]


def gather_rejects(target: Target, group: int, receipts: Sequence[Receipt]) -> GroupRejects:
    """Takes a group's receipts in order, and puts their rejects into one file."""
    lines, begun = Counter[str](), set[str]()
    wanted: list[tuple[str, int, str | None]] = []
    for _, of_portion in itertools.groupby(receipts, lambda receipt: receipt.key.path[0]):
        own = list(of_portion)
        shift, continued = 0, None
        if spans := [receipt.line_span for receipt in own if receipt.line_span]:
            path = spans[0].path
            if not spans[0].start:  # several sources may read one file, each from its start
                begun.add(path)
                lines[path] = 0
            shift, continued = lines[path], None if path in begun else path
            lines[path] += max(span.lines for span in spans)
        wanted += [(one.name, shift, continued) for one in own if one.counts["records_rejected"]]
    if not wanted:
        return GroupRejects(None, lines, begun)

    def line_of(chunk: tuple[str, int, str | None]) -> bytes:
        name, shift, continued = chunk
        rejects = [
            _shifted(one, shift) for one in sorted(load_rejects(target, name), key=_by_place)
        ]
        return json.dumps([continued, rejects]).encode() + b"\n"

    file = target.staging / f"rejects/{group}.jsonl"
    target.save(file, storage.ahead(line_of, wanted, _AHEAD), durable=False)
    return GroupRejects(file, lines, begun)


def write_rejects(
    target: Target, groups: Sequence[GroupRejects], path: Location
) -> list[dict[str, Any]]:
    """Returns the commonest reasons, each with its count and the place of its first record."""
    tally: Counter[str] = Counter()
    first: dict[str, Reject] = {}

    def lines() -> Iterator[bytes]:
        for reject in _in_order(groups):
            reject = reject._replace(reason=target.with_flags(reject.reason))
            if reject.reason in first or len(first) < _REASONS_TRACKED:
                first.setdefault(reject.reason, reject)
                tally[reject.reason] += 1
            known = {name: value for name, value in reject._asdict().items() if value is not None}
            line = json.dumps(known, ensure_ascii=False)
            yield storage.encode_json_text(line + "\n")

    target.save(path, lines())
    return _commonest(tally, first)


def merged_reasons(*lists: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds up what `write_rejects` gave for several parts."""
    merged: dict[str, dict[str, Any]] = {}
    for entry in itertools.chain(*lists):
        merged.setdefault(entry["reason"], entry | {"records": 0})["records"] += entry["records"]
    return sorted(merged.values(), key=lambda entry: -entry["records"])[:_REASONS_KEPT]


def refuse_unusable(rejects: Sequence[Reject]) -> NoReturn:
    """Raises JobError for an input whose sample gave hardly anything but these."""
    first = {reject.reason: reject for reject in reversed(rejects)}
    reasons = _commonest(Counter(reject.reason for reject in rejects), first)
    headline = f"Hardly any record of a sample of the input is usable; {len(rejects):,} are not:"
    remedy = "If the rest is better, set `max_reject_fraction` above 0.5 to read it all."
    raise JobError("\n".join([headline, *(f"  {line}" for line in reason_lines(reasons)), remedy]))


def check_rejects(
    counts: Mapping[str, int],
    reasons: list[dict[str, Any]],
    allowed: float,
    path: Location,
    needs_rows: bool = True,
) -> None:
    """Raises JobError if no row is left, or if more than the share `allowed` was rejected."""
    read, rejected = counts["records_read"], counts["records_rejected"]
    details = [*(f"  {line}" for line in reason_lines(reasons)), f"All of them are in {path}."]
    if needs_rows and not counts["rows_written"]:
        if filtered := counts["records_filtered"]:
            problem = f"Of {read:,} records, {filtered:,} were filtered and {rejected:,} rejected"
            raise JobError(f"{problem}, so nothing was written.")
        if not rejected:
            raise JobError("The input holds no record, so nothing was written.")
        raise JobError("\n".join([f"No record is usable; {rejected:,} were rejected:", *details]))
    # ChunksToDicts was told to go on without those that it logged.
    if (rejected - counts.get(REJECTS_LOGGED, 0)) / max(1, read) > allowed:
        headline = (
            f"{rejected:,} of {read:,} records ({rejected / read:.2%}) were rejected, "
            f"more than `max_reject_fraction` {allowed:g} allows:"
        )
        remedy = "Mend them, or raise `max_reject_fraction` to go on without them."
        raise JobError("\n".join([headline, *details, remedy]))


def reason_lines(reasons: list[dict[str, Any]]) -> list[str]:
    """Gives a line for each of the first few reasons, with its count and its first record."""
    return [
        one_line(f"{entry['records']:,} x {entry['reason']} (first: {entry['first']})")
        for entry in reasons[:_REASONS_SHOWN]
    ]


def _commonest(tally: Counter[str], first: Mapping[str, Reject]) -> list[dict[str, Any]]:
    return [
        {"reason": reason, "records": count, "first": _place(first[reason])}
        for reason, count in tally.most_common(_REASONS_KEPT)
    ]


def _in_order(groups: Sequence[GroupRejects]) -> Iterator[Reject]:
    lines_before: Counter[str] = Counter()
    for group in groups:
        if group.file:
            with storage.open_binary(group.file) as file:
                for continued, rejects in map(json.loads, file):
                    yield from (_shifted(Reject(*one), lines_before[continued]) for one in rejects)
        for path, lines in group.lines.items():
            lines_before[path] = lines if path in group.begun else lines_before[path] + lines


def _shifted(reject: Reject, lines: int) -> Reject:
    return reject._replace(position=int(reject.position) + lines) if lines else reject


def _by_place(reject: Reject) -> tuple[Any, ...]:
    return natural_key(reject.source), isinstance(reject.position, str), reject.position


def _place(reject: Reject) -> str:
    within = "" if reject.unit == "file" else f", {reject.unit} {reject.position}"
    return reject.source + within + ("" if reject.id is None else f", id {reject.id!r}")
