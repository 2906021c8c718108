"""Writes rejects.jsonl, and fails a run that rejected too much.

A worker that reads a range of a text file does not know at which line that range begins, so it
counts its lines from there. The lines of the earlier ranges are added here.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from trainshards import storage
from trainshards.core.chunk import LineSpan, Reject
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

Reason = dict[str, Any]
"""An entry of the manifest's `reject_reasons`: a reason, its count, and its first record."""


def gather_rejects(target: Target, group: int, receipts: Sequence[Receipt]) -> Location:
    """Puts a group's rejects into one file, so that the layout need not open every chunk.

    The receipts come in order. The file has a line for each chunk that has rejects or counts
    lines: its portion, that portion's span of lines, and its rejects.
    """
    spans: dict[int, LineSpan] = {}
    for receipt in receipts:
        portion, span = receipt.key.path[0], receipt.line_span
        if span and span.lines >= spans.get(portion, span).lines:  # one chunk has the full count
            spans[portion] = span

    def line_of(receipt: Receipt) -> bytes:
        portion = receipt.key.path[0]
        rejects = load_rejects(target, receipt.name) if receipt.counts["records_rejected"] else []
        entry = portion, spans.get(portion), sorted(rejects, key=_by_place)
        return json.dumps(entry).encode() + b"\n"

    wanted = (one for one in receipts if one.line_span or one.counts["records_rejected"])
    file = target.staging / f"rejects/{group}.jsonl"
    target.save(file, storage.ahead(line_of, wanted, _AHEAD), durable=False)
    return file


def write_rejects(target: Target, groups: Sequence[Location], path: Location) -> list[Reason]:
    """Joins the groups' rejects into the file `path`, and returns the commonest reasons."""
    reasons: dict[str, Reason] = {}

    def lines() -> Iterator[bytes]:
        for reject in _in_order(groups):
            reject = reject._replace(reason=target.with_flags(reject.reason))
            _count(reasons, reject)
            known = {name: value for name, value in reject._asdict().items() if value is not None}
            yield storage.encode_json_text(json.dumps(known, ensure_ascii=False) + "\n")

    target.save(path, lines())
    return _commonest(reasons)


def merged_reasons(*lists: list[Reason]) -> list[Reason]:
    """Adds up the reasons that `write_rejects` gave for several parts."""
    merged: dict[str, Reason] = {}
    for entry in itertools.chain(*lists):
        merged.setdefault(entry["reason"], entry | {"records": 0})["records"] += entry["records"]
    return _commonest(merged)


def refuse_unusable(rejects: Sequence[Reject]) -> NoReturn:
    """Raises the JobError for an input whose sample gave hardly anything but these rejects."""
    reasons: dict[str, Reason] = {}
    for reject in rejects:
        _count(reasons, reject)
    headline = f"Hardly any record of a sample of the input is usable; {len(rejects):,} are not:"
    remedy = "If the rest is better, set `max_reject_fraction` above 0.5 to read it all."
    raise JobError("\n  ".join([headline, *reason_lines(_commonest(reasons))]) + f"\n{remedy}")


def check_rejects(
    counts: Mapping[str, int],
    reasons: list[Reason],
    allowed: float,
    path: Location,
    needs_rows: bool = True,
) -> None:
    """Raises JobError if no row is left, or if more than the share `allowed` was rejected."""
    read, rejected = counts["records_read"], counts["records_rejected"]
    filtered = counts["records_filtered"]
    details = [*(f"  {line}" for line in reason_lines(reasons)), f"All of them are in {path}."]
    if needs_rows and not counts["rows_written"]:
        if filtered:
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


def reason_lines(reasons: list[Reason]) -> list[str]:
    """Gives a line for each of the first few reasons, with its count and its first record."""
    return [
        one_line(f"{entry['records']:,} x {entry['reason']} (first: {entry['first']})")
        for entry in reasons[:_REASONS_SHOWN]
    ]


def _count(reasons: dict[str, Reason], reject: Reject) -> None:
    """Adds a reject to its reason's entry. Their number is bounded, as reasons may quote data."""
    if reject.reason in reasons:
        reasons[reject.reason]["records"] += 1
    elif len(reasons) < _REASONS_TRACKED:
        reasons[reject.reason] = {"reason": reject.reason, "records": 1, "first": _place(reject)}


def _commonest(reasons: dict[str, Reason]) -> list[Reason]:
    return sorted(reasons.values(), key=lambda entry: -entry["records"])[:_REASONS_KEPT]


def _in_order(groups: Sequence[Location]) -> Iterator[Reject]:
    """Yields all rejects in the input's order, with their lines counted from the file's start."""
    lines_before: Counter[str] = Counter()
    for group in groups:
        with storage.open_binary(group) as file:
            for (_, span), chunks in itertools.groupby(map(json.loads, file), lambda one: one[:2]):
                shift = 0
                if span:
                    path, start, lines = span
                    # Several sources may read one file, each from its start.
                    shift = lines_before[path] if start else 0
                    lines_before[path] = shift + lines
                for reject in (Reject(*fields) for *_, rejects in chunks for fields in rejects):
                    yield _shifted(reject, shift)


def _shifted(reject: Reject, lines: int) -> Reject:
    return reject._replace(position=int(reject.position) + lines) if lines else reject


def _by_place(reject: Reject) -> tuple[Any, ...]:
    return natural_key(reject.source), isinstance(reject.position, str), reject.position


def _place(reject: Reject) -> str:
    within = "" if reject.unit == "file" else f", {reject.unit} {reject.position}"
    return reject.source + within + ("" if reject.id is None else f", id {reject.id!r}")
