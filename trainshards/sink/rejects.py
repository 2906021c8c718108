"""Writes rejects.jsonl, and fails a run that rejected too much."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from trainshards import storage
from trainshards.core.chunk import Reject
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.findings import place_in_words
from trainshards.core.rows import REJECTS_LOGGED
from trainshards.sink.lines import LinesBefore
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
    """Puts a group's rejected records into one file, for the layout to read.

    The receipts come in order. The file has a line for each chunk with such records: the byte that
    its lines count from, and the records.
    """

    def line_of(receipt: Receipt) -> bytes:
        start = receipt.line_span.start if receipt.line_span else 0
        key = functools.partial(_by_place, functools.cache(natural_key))
        return (
            json.dumps([start, sorted(load_rejects(target, receipt.name), key=key)]).encode()
            + b"\n"
        )

    wanted = (receipt for receipt in receipts if receipt.counts["records_rejected"])
    file = target.staging / f"rejects/{group}.jsonl"
    target.save(file, storage.ahead(line_of, wanted, _AHEAD), durable=False)
    return file


def write_rejects(
    target: Target, groups: Sequence[Location], lines: LinesBefore, path: Location
) -> list[Reason]:
    """Joins the groups' rejects into the file `path`, and returns the commonest reasons."""
    reasons: dict[str, Reason] = {}
    with_flags = functools.lru_cache(_REASONS_TRACKED)(target.with_flags)
    encode = json.JSONEncoder(ensure_ascii=False).encode

    def content() -> Iterator[bytes]:
        for start, records in _chunks_in(groups):
            texts = []
            for source, unit, position, reason, id, _, _ in records:
                place = position + lines.of(source, start) if start else position
                reject = Reject(source, unit, place, with_flags(reason), id)
                _count(reasons, reject)
                fields = reject._asdict()
                known = {name: value for name, value in fields.items() if value is not None}
                texts.append(encode(known) + "\n")
            yield storage.encode_json_text("".join(texts))

    target.save(path, content())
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
        first = place_in_words(reject._asdict())
        reasons[reject.reason] = {"reason": reject.reason, "records": 1, "first": first}


def _commonest(reasons: dict[str, Reason]) -> list[Reason]:
    return sorted(reasons.values(), key=lambda entry: -entry["records"])[:_REASONS_KEPT]


def _chunks_in(groups: Sequence[Location]) -> Iterator[Any]:
    """Yields the lines that `gather_rejects` wrote, in the input's order."""
    for group in groups:
        with storage.open_binary(group) as file:
            yield from map(json.loads, file)


def _by_place(file_key: Callable[[str], Any], reject: Reject) -> tuple[Any, ...]:
    return file_key(reject.source), isinstance(reject.position, str), reject.position
