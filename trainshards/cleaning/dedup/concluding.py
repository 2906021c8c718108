"""The last stage of deduplication: writes each chunk's verdict, and the kept records' keys."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.cleaning.dedup import comparing
from trainshards.cleaning.dedup.keys import COPY_OF, LOST, PLACE
from trainshards.cleaning.dedup.plan import Comparison, StagedKeys
from trainshards.cleaning.dedup.stored import save_keys
from trainshards.cleaning.filter import Case, Verdict
from trainshards.cleaning.staged_verdicts import save_verdict
from trainshards.core.arrays import Array
from trainshards.core.findings import MOST_CASES, Finding
from trainshards.sink.target import Target

EXACT, NEAR = "exact_duplicate", "near_duplicate"
_REASONS = {EXACT: "it repeats a kept record", NEAR: "it is nearly the same as a kept record"}
_UNDER_THRESHOLD = "it is not enough like a kept record to go"

Match = dict[str, Any]


def conclude(output: Target, plan: Comparison, segment: int) -> None:
    """Writes the verdicts and the keys of one segment. `output` is the target of the job's sink."""
    if segment >= plan.stored:
        kept = _judged_files(plan, segment)
        save_keys(output, segment - plan.stored, kept, "near" if plan.threshold else "exact")


def _judged_files(plan: Comparison, segment: int) -> Iterator[pa.Table]:
    """Saves the verdict of each of a segment's chunks, and yields the keys that stay."""
    records, findings = _best_pairs(plan, segment)
    for first, file in plan.files_of(segment):
        assert isinstance(file, StagedKeys)
        keys = plan.load(file)
        placed = plan.with_places(keys)
        start, stop = np.searchsorted(records, [first, first + file.rows])
        own = dict(zip((records[start:stop] - first).tolist(), findings[start:stop], strict=True))
        dropped = {row: one for row, one in own.items() if one.value >= (plan.threshold or 1)}
        nearest = sorted(own.keys() - dropped, key=lambda row: (-own[row].value, row))[:MOST_CASES]

        # A copy goes for its original, or else for the record that the original went for.
        distances = keys[COPY_OF].to_numpy().astype(np.int64)
        copies = np.flatnonzero(distances > 0)
        originals, which = np.unique(copies - distances[copies], return_inverse=True)
        of_originals = [
            dropped.get(row) or Finding(EXACT, 1.0, None, match)
            for row, match in zip(originals.tolist(), _matches(placed.take(originals)), strict=True)
        ]
        dropped.update(zip(copies.tolist(), map(of_originals.__getitem__, which), strict=True))

        verdict = Verdict(
            dropped=[Case(row, _REASONS[one.rule], one) for row, one in sorted(dropped.items())],
            borderline=[Case(row, _UNDER_THRESHOLD, own[row]) for row in nearest],
        )
        save_verdict(plan.target, file.verdict, verdict)
        is_kept = distances != LOST
        is_kept[list(dropped)] = False
        yield placed if is_kept.all() else placed.filter(is_kept)


def _best_pairs(plan: Comparison, segment: int) -> tuple[Array, list[Finding]]:
    """Gives the records that were found to be like a kept one, each with the most alike."""
    if not (tables := comparing.checked_pairs(plan, segment)):
        return np.empty(0, np.int64), []
    rounds = comparing.rounds_for(plan.threshold)
    pairs = pa.concat_tables(tables)
    pairs = pairs.filter(~comparing.is_dropped(plan, rounds[-1], pairs["twin"].to_numpy()))
    best_first = [("is_exact", "descending"), ("value", "descending"), ("twin", "ascending")]
    pairs = pairs.sort_by([("record", "ascending"), *best_first])
    records, firsts = np.unique(pairs["record"].to_numpy(), return_index=True)
    pairs = pairs.take(firsts)

    matches: dict[int, Match] = {}
    twins = np.unique(pairs["twin"].to_numpy())
    for round in rounds:
        for _, heads in comparing.received_heads(plan, segment, round):
            output = plan.output_of(heads["record"][0].as_py())
            heads = heads.filter(np.isin(heads["record"].to_numpy(), twins))
            matches.update(zip(heads["record"].to_pylist(), _matches(heads, output), strict=True))
    # Rounding down keeps a value on its side of the threshold.
    values = np.floor(pairs["value"].to_numpy() * 1e4 + 1e-9) / 1e4
    columns = pairs["is_exact"].to_pylist(), values.tolist(), pairs["twin"].to_pylist()
    return records, [
        Finding(EXACT, value, None, matches[twin])
        if is_exact
        else Finding(NEAR, value, plan.threshold, matches[twin])
        for is_exact, value, twin in zip(*columns, strict=True)
    ]


def _matches(keys: pa.Table, output: str | None = None) -> Iterator[Match]:
    """Yields the place of each key's record, as dropped.jsonl gives it."""
    decoded = functools.cache(lambda path: path.decode(errors="surrogatepass"))
    for source, unit, position, id in zip(*(keys[name].to_pylist() for name in PLACE), strict=True):
        match = {"source": decoded(source), "unit": unit, "position": position}
        if id is not None:
            match["id"] = json.loads(id)
        if output:
            match["output"] = output
        yield match
