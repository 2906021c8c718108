"""Turns a `Blend` into the phases of a mixture, so that its caps hold to the row."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainshards.catalog.mixture import Mixture, Phases, first_length, uneven
from trainshards.catalog.shares import rows_per_record
from trainshards.core.arrays import Array
from trainshards.core.blend import Blend, Supply
from trainshards.core.errors import JobError

_LENGTHS_TRIED = 12


class Deal(NamedTuple):
    """A mixture's phases and rows, and the row at which each stage begins.

    It names the sources that are `capped`, and those that are read only `in_part`.
    """

    phases: Phases
    rows: int
    stage_starts: tuple[int, ...]
    capped: tuple[str, ...]
    in_part: tuple[str, ...]


def deal_for(mixture: Mixture, blend: Blend, names: Sequence[str]) -> Deal:
    """Works out how the mixture's sources take turns. Raises JobError if the blend cannot hold."""
    deal, fault = _deal(mixture, blend, names)
    if not fault:
        return deal
    remedy = "Cut the longest documents up, or let the weights count rows with `shares_of=rows`."
    if longer := _longer_blend(mixture, blend, names, deal):
        remedy = f"The shares hold in a longer one, with `{longer.unit}={longer.length}`."
    raise JobError(f"{fault}\n{remedy}")


def _longer_blend(mixture: Mixture, blend: Blend, names: Sequence[str], deal: Deal) -> Blend | None:
    """Tries round lengths beyond the deal's, until the shares hold or the caps allow no more."""
    is_in_rows = blend.unit == "rows" and (blend.rows or blend.schedule)
    tokens = sum(mixture._tokens_in(mixture._dealt(deal.phases)._counts(deal.rows)))
    lengths = round_numbers_above(deal.rows if is_in_rows else tokens)
    with suppress(JobError):
        for length in itertools.islice(lengths, _LENGTHS_TRIED):
            longer = replace(blend, rows=length) if is_in_rows else replace(blend, tokens=length)
            if not _deal(mixture, longer, names)[1]:
                return longer
    return None


def round_numbers_above(number: float) -> Iterator[int]:
    """Yields the rest of the series 1, 2, 5, 10, 20 and so on."""
    every = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return (one for one in every if one > number)


def _deal(mixture: Mixture, blend: Blend, names: Sequence[str]) -> tuple[Deal, str | None]:
    """Gives the deal, and what is wrong with its shares."""
    count, stages = len(names), blend.stages(len(names))
    counts_tokens = "tokens" in (blend.unit, mixture.shares_of) or any(blend.max_tokens)
    if counts_tokens:
        mixture._require_ids()
    weights, most = np.array(list(stages.values()), float), np.full(count, np.inf)
    # Without a length, the sources of the last stage are read whole.
    least = mixture._sizes * (weights[-1] > 0) * (not blend.length)
    is_capped = np.zeros(count, bool)
    if blend.has_limits(count):
        supplies = _supplies_of(mixture, names, counts_tokens)
        _, weights, least, most, is_capped = blend.portions(supplies, mixture.shares_of)

    def measure(mixed: Mixture, rows: int) -> int:
        return sum(mixed._tokens_in(mixed._counts(rows))) if blend.unit == "tokens" else rows

    def dealt() -> Mixture:
        return mixture._dealt(_frozen(phases))

    phases, starts = {0: weights[0].copy()}, [0]
    for point, own in zip(list(stages)[1:], weights[1:], strict=True):
        mixed = dealt()
        starts.append(first_length(starts[-1], lambda rows: measure(mixed, rows) >= point))  # noqa: B023
        phases[starts[-1]] = own.copy()

    def is_complete(rows: int) -> bool:
        counts = mixed._counts(rows)
        is_spent = (counts >= most)[weights[-1] > 0].all()
        return (counts >= least).all() and (is_spent or measure(mixed, rows) >= (blend.length or 0))

    # Rounding may give a source a few rows too many. It then pauses where it reaches its limit.
    while True:
        mixed = dealt()
        rows = first_length(starts[-1], is_complete)
        if (mixed._counts(rows) <= most).all():
            break
        beyond = first_length(0, lambda rows: any(mixed._counts(rows) > most))  # noqa: B023
        _pause(phases, beyond - 1, int(np.argmax(mixed._counts(beyond) > most)), names)
    flags = is_capped, mixed._counts(rows) < mixture._sizes
    capped, in_part = (tuple(itertools.compress(names, one)) for one in flags)
    deal = Deal(_frozen(phases), rows, tuple(starts), capped, in_part)
    if not any(stages[0]) or mixture.shares_of != "tokens":
        return deal, None
    spans = np.diff([sum(mixed._tokens_in(mixed._counts(row))) for row in (*starts, rows)])
    wanted = spans @ (weights / weights.sum(axis=1, keepdims=True))
    return deal, uneven(mixed, rows, wanted.tolist(), names, is_chosen=bool(blend.rows))


def _supplies_of(mixture: Mixture, names: Sequence[str], with_tokens: bool) -> list[Supply]:
    """Tells what each of a mixture's sources holds."""
    return [
        Supply(
            name,
            len(dataset),
            len(dataset) / rows_per_record(dataset, order)
            if mixture.shares_of == "records"
            else len(dataset),
            mixture._row_lengths[number] if with_tokens else None,
            order.rows_in if order else None,
        )
        for number, (name, dataset, order) in enumerate(
            zip(names, mixture._datasets, mixture._orders, strict=True)
        )
    ]


def _pause(phases: dict[int, Array], row: int, source: int, names: Sequence[str]) -> None:
    """Takes a source out of the phases from this row on."""
    phases[row] = phases[max(start for start in phases if start <= row)].copy()
    for start in (start for start in phases if start >= row):
        phases[start][source] = 0
        if not phases[start].any():
            raise JobError(
                f"{names[source]} reaches its cap at row {row:,} of the mixture, and no other "
                "source can follow it.\nRaise the cap a little, or make the mixture shorter."
            )


def _frozen(phases: dict[int, Array]) -> Phases:
    return tuple((row, tuple(phases[row].tolist())) for row in sorted(phases))
