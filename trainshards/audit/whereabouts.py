"""Finds the rows that hold a record of the input, or the reasons why none does."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainshards.audit.accounts import Account, holder_of
from trainshards.audit.tracing import Trace, origin_as_json
from trainshards.catalog.holdings import rows_holding
from trainshards.catalog.manifest import Entry
from trainshards.catalog.outputs import Output
from trainshards.core.display import plural
from trainshards.core.errors import JobError, UsageError
from trainshards.core.findings import explanation
from trainshards.storage.hub import without_branch, without_commit

_PATHS_SHOWN = 5


class _Record(NamedTuple):
    """A record's input file, as the job named it, and its position there."""

    source: str
    position: int


def whereabouts(output: Output, place: str) -> Trace:
    """Gives the `rows` that hold a record and the `reasons` why it was left out or flagged.

    Args:
        output: The output to look in. The reasons may come from the outputs that it was made from.
        place: The record, as `FILE:POSITION`, or as `FILE` if that is one record.
    """
    account, match = Account(output), re.fullmatch(r"(.+):(\d{1,18})", place, re.DOTALL)
    record = _Record(
        _input_named(match[1] if match else place, account), int(match[2] if match else 1)
    )
    rows, reasons = _search(account, record)
    # Its rows are those of the file that it is a copy of.
    if not rows and (copy := next((one for one in reasons if one["kind"] == "copy"), None)):
        rows, more = _search(account, record._replace(source=copy["copy_of"]))
        reasons += [one for one in more if one not in reasons]
        reasons += _flags(account, record._replace(source=copy["copy_of"]))
    reasons += _flags(account, record)
    if not (rows or reasons):
        message = f"No file {record.source} is among the inputs of {account.path}."
        reasons = [_reason("no_such_input", account, message)]
    has_several = any(one.get("unit", "file") != "file" for one in (*rows, *reasons))
    if not match and (has_several or any(one["kind"] == "no_record" for one in reasons)):
        raise UsageError(f"say which record of {record.source} you mean, as in {place}:12")
    asked = {"source": record.source, "position": record.position if match else None}
    return {"path": account.path, **asked, "rows": rows, "reasons": reasons}


def _input_named(name: str, account: Account) -> str:
    """Finds the path under which a job knew a file. If it knew none, gives the file's own."""
    is_url = "://" in name
    path = name if is_url else os.path.abspath(os.path.expanduser(name))
    known = set(_paths_known_to(account))
    if path in known:
        return path
    if not is_url and os.path.exists(path):
        real = os.path.realpath(path)
        namesakes = (one for one in known if os.path.basename(one) == os.path.basename(path))
        found = [
            one for one in (*namesakes, real) if one in known and os.path.realpath(one) == real
        ]
        return min(found, default=path)
    # The job knew a file on the hub by the commit that its branch stood at.
    end, on_hub = f"/{os.path.normpath(name)}", without_branch(name)
    found = sorted(one for one in known if one.endswith(end) or without_commit(one) == on_hub)
    if len(found) > 1:
        headline = f"{len(found):,} inputs end with {name}. Give more of the path:"
        raise JobError("\n  ".join([headline, *found[:_PATHS_SHOWN]]))
    return found[0] if found else path


def _paths_known_to(account: Account) -> Iterator[str]:
    yield from account.sources
    yield from map(_as_source, [*account.inputs, *(one["path"] for one in account.left_out)])
    for earlier in account.earlier.values():
        if isinstance(earlier, Account):
            yield from _paths_known_to(earlier)


def _as_source(path: str) -> str:
    """Gives the name that an input file's records have. For LMDB, that is the folder."""
    return path.removesuffix("/data.mdb")


def _search(account: Account, record: _Record) -> tuple[list[Trace], list[Trace]]:
    """Gives a record's rows in an output, and the reasons that it and the earlier ones have."""
    rows = [
        {"split": split, "row": row} | origin_as_json(origin)
        for split, dataset in account.splits.items()
        for row in rows_holding(dataset, *record).tolist()
        for origin in dataset.origins(row)
        if (origin.source, origin.position) == record
    ]
    reasons = _listed(account, [record])
    if rows or reasons:
        return rows, reasons
    reasons = list(_by_file(account, record))
    for path, earlier in account.earlier.items():
        if isinstance(earlier, str):
            message = f"{account.path} was made from {path}, which might tell, but {earlier}."
            reasons.append(_reason("unknown", account, message))
            continue
        earlier_rows, earlier_reasons = _search(earlier, record)
        reasons += earlier_reasons
        if earlier_rows:
            reasons += _not_passed_on(account, earlier, earlier_rows)
    if not reasons and record.source in account.sources:
        message = f"{account.path} was made from an earlier output, which is no longer there."
        reasons.append(_reason("unknown", account, message))
    return [], reasons


def _listed(account: Account, records: list[_Record]) -> list[Trace]:
    """Gives a reason for each of these records that is in rejects.jsonl or dropped.jsonl."""
    reasons, wanted = [], set(records)
    for entry in account.lost_records(records[0].position if len(records) == 1 else None):
        if (entry["source"], entry["position"]) in wanted:
            kind = "dropped" if "step" in entry else "rejected"
            by = f", by the step {entry['step']}" if "step" in entry else ""
            message = f"It was {kind} in {account.path}{by}: {explanation(entry)}"
            reasons.append(_reason(kind, account, message) | entry)
    return reasons


def _flags(account: Account, record: _Record) -> Iterator[Trace]:
    """Gives the findings of steps that only report, in an output and in the earlier ones."""
    for entry in account.flags_at(record.position):
        if entry["source"] == record.source:
            message = f"It was flagged in {account.path}, by the step {entry['step']}"
            yield _reason("flagged", account, f"{message}: {explanation(entry)}") | entry
    for earlier in account.earlier.values():
        if isinstance(earlier, Account):
            yield from _flags(earlier, record)


def _by_file(account: Account, record: _Record) -> Iterator[Trace]:
    """Explains a record that is neither in a row nor listed, by what became of its file."""
    files = list(map(_as_source, account.inputs))
    # A file that one part left out, another may have read.
    if record.source in files or (
        record.source in account.sources and holder_of(record.source, files)
    ):
        yield _not_found(account, record, files)
    elif entry := _left_out(account, record.source):
        if "copy_of" in entry:
            original = (
                _as_source(entry["copy_of"]) + record.source[len(_as_source(entry["path"])) :]
            )
            message = f"{account.path} left {record.source} out as a copy of {original}."
            yield _reason("copy", account, message, copy_of=original)
        else:
            message = f"{account.path} skipped {entry['path']}: {entry['reason']}"
            yield _reason("skipped", account, message, reason=entry["reason"])


def _left_out(account: Account, source: str) -> Entry | None:
    entries = {_as_source(entry["path"]): entry for entry in account.left_out}
    return entries.get(holder_of(source, entries) or "")


def _not_found(account: Account, record: _Record, files: list[str]) -> Trace:
    """Explains a position of an input file at which the job has seen no record."""
    before, has_later = account.records_around(*record)
    if (limit := account.reached_limit) and not has_later:
        later_files = set(files[files.index(holder_of(record.source, files) or "") + 1 :])
        read = itertools.chain(account.sources, (one["source"] for one in account.lost_records()))
        if not any(holder_of(source, later_files) for source in read):
            return _beyond_limit(account, limit)
    if unlisted := account.count_unlisted():
        message = f"{account.path} filtered {plural(unlisted, 'record')} without listing them."
        return _reason("unknown", account, f"{message} It may be one of those.")
    message = f"{account.path} read the file, and no record begins there."
    if before is not None:
        message += f" The {'one before' if has_later else 'last one'} is at {before}."
    return _reason("no_record", account, message, record_before=before)


def _not_passed_on(account: Account, earlier: Account, rows: list[Trace]) -> list[Trace]:
    """Explains why an output lacks a record that is in these rows of one that it was made from."""
    in_shards = [one for row in rows for one in _in_shards(earlier, row["split"], row["row"])]
    read = [one for one in in_shards if one.source in account.inputs]
    # `mix` numbers the rows of the whole split, where `convert` numbers those of each shard.
    mixed = [_Record(earlier.path, row["row"] + 1) for row in rows if row["split"] == "train"]
    if listed := _listed(account, read + mixed):
        return listed
    held = f"It is in row {rows[0]['row']} of the split {rows[0]['split']} of {earlier.path}"
    counts = account.output.manifest["counts_by_source"]
    if not read:
        return [_reason("not_read", account, f"{held}, whose shard {account.path} did not read.")]
    if counts and mixed:
        message = f"{held}, which the mixture {account.path} did not draw."
        if own := counts.get(earlier.path):
            message += f" It took {own['rows']:,} of {plural(own['rows_in_source'], 'row')} there."
        return [_reason("not_drawn", account, message)]
    if limit := account.reached_limit:
        return [_beyond_limit(account, limit)]
    return [_reason("unknown", account, f"{held}, and {account.path} does not say where it went.")]


def _in_shards(account: Account, split: str, row: int) -> Iterator[_Record]:
    """Yields a row as a record of its shard, for each of the output's formats."""
    manifest = account.output.manifest
    for format in manifest["formats"]:
        place = row
        for shard in (
            s for s in manifest["shards"] if (s["format"], s["split"]) == (format, split)
        ):
            if 0 <= place < shard["rows"]:
                yield _Record(str(account.output.folder / shard["files"][0]["path"]), place + 1)
            place -= shard["rows"]


def _beyond_limit(account: Account, limit: int) -> Trace:
    message = f"{account.path} stopped before it, at its limit of {plural(limit, 'record')}."
    return _reason("beyond_limit", account, message)


def _reason(kind: str, account: Account, message: str, **facts: Any) -> Trace:
    return {"kind": kind, "output": account.path, "message": message, **facts}
