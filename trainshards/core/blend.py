"""How many rows each source gives a mixture in each stage, from weights, caps and a length.

A source without a weight gives a fixed amount, spread evenly over the whole mixture. The others
share the rest by their weights. One that would pass its cap gets a lower weight, by the same factor
in every stage, so that it lasts to the end. What cannot hold even so is an error.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.errors import JobError, UsageError
from trainshards.core.options import Options, option
from trainshards.core.token_interleaving import RowLengths

CAPS = ("max_epochs", "max_tokens", "max_records")
OF_EACH_SOURCE = ("weights", "epochs", *CAPS)
NAME = r"[A-Za-z0-9_]+"  # of a source. The library datasets takes no other name for a split.

_MOST_ROUNDS = 10_000
_TOLERANCE = 1e-6


class Supply(NamedTuple):
    """What a source holds.

    Attributes:
        lengths: The tokens of its rows. It may be None if nothing is counted in tokens.
        rows_in: Gives the rows of its first so many records, if records differ in their rows.
    """

    name: str
    rows: int
    records: float
    lengths: RowLengths | None = None
    rows_in: Callable[[int], int] | None = None

    def amount(self, rows: int, unit: str) -> float:
        """The tokens, records or rows in its first so many rows."""
        if unit == "tokens":
            assert self.lengths
            return float(self.lengths.tokens_in(np.array(rows)))
        return rows * self.records / self.rows if unit == "records" else rows


class Portions(NamedTuple):
    """What each source is to give.

    Attributes:
        rows: For each stage and source, about how many rows it gives there.
        weights: For each stage and source, the weight that leads to those rows.
        least: The rows that each source must have given at the end.
        most: The rows that it may give, or infinity.
        is_capped: Whether its cap holds a source below its weight.
    """

    rows: Array
    weights: Array
    least: Array
    most: Array
    is_capped: Array


@dataclass(frozen=True, kw_only=True)
class BlendOptions(Options):
    """The shares and the length of a mixture. A list has a value, or None, for each source."""

    heading = "shares and length (a list has a value for each input, or - for none)"

    weights: Sequence[float | None] = option(
        (), "each input's share; one without a weight is taken whole", metavar="W"
    )
    shares_of: str | None = option(
        None,
        "what the weights are shares of (default: tokens for documents, records for conversations, "
        "and otherwise rows)",
        choices=("tokens", "records", "rows"),
    )
    rows: int | None = option(
        None, "the number of rows to take (default: enough to read every input whole)", at_least=1
    )
    tokens: int | None = option(
        None, "write as many rows as hold N tokens without padding, instead of --rows", at_least=1
    )
    epochs: Sequence[float | None] = option(
        (), "how many times to read each input that has no weight (default: once)", metavar="N"
    )
    max_epochs: Sequence[float | None] = option(
        (), "the most times to read each input; the others make up for it", metavar="N"
    )
    max_tokens: Sequence[float | None] = option(
        (), "the most tokens to take from each input", metavar="N"
    )
    max_records: Sequence[float | None] = option(
        (), "the most documents or conversations to take from each input", metavar="N"
    )
    schedule: Sequence[str] = option(
        (),
        "other weights from a given token or row on, as in 8000000tokens=1:3,9000000tokens=0:1",
        metavar="POINT=W:W",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*OF_EACH_SOURCE, "schedule"):  # so that it can be hashed
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields the lists that are empty, so that older outputs keep their fingerprint."""
        yield from super().unused()
        lists = ("epochs", *CAPS, "schedule")
        yield from ((name, "while it is empty") for name in lists if not getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class Blend(BlendOptions):
    """Checks those options against the sources, and works out what each is to give."""

    def check(self, names: Sequence[str]) -> None:
        """Raises UsageError unless the options can describe a mixture of these sources."""
        if self.rows and self.tokens:
            raise UsageError("give either `rows` or `tokens`")
        for key in OF_EACH_SOURCE:
            if len(values := getattr(self, key)) not in (0, len(names)):
                raise UsageError(
                    f"there are {len(names)} different inputs, and {len(values)} {key}. "
                    "Give one for each"
                )
        for number, name in enumerate(names):
            check_source(name, *(self._value(key, number) for key in OF_EACH_SOURCE))
        weighted = [self._value("weights", number) is not None for number in range(len(names))]
        for start, weights in self.stages(len(names)).items():
            if [weight is not None for weight in weights] != weighted:
                raise UsageError(
                    "each stage of `schedule` must have a weight for just the sources that have one"
                )
            if any(weighted) and not any(weights):
                raise UsageError("some source must have a weight above 0")
            if start >= (self.length or math.inf):
                raise UsageError(f"`schedule` has a point at {start:,}, and the mixture is shorter")
        if self.schedule and not any(weighted):
            raise UsageError("`schedule` changes weights, and no source has one")
        if self.schedule and self.has_limits(len(names)) and not self.length:
            raise UsageError(f"`schedule` needs `{self.unit}`, if a source has a cap or no weight")

    def _value(self, key: str, source: int) -> float | None:
        values = getattr(self, key)
        return values[source] if values else None

    @property
    def length(self) -> int | None:
        """The mixture's length in `unit`, if that is given."""
        return self.tokens or self.rows

    @property
    def unit(self) -> str:
        """What the length and the points of the schedule count: "tokens" or "rows"."""
        is_in_tokens = self.tokens or (not self.rows and "tokens=" in "".join(self.schedule))
        return "tokens" if is_in_tokens else "rows"

    def has_limits(self, count: int) -> bool:
        """Whether any of so many sources has a cap or lacks a weight."""
        has_caps = any(cap is not None for key in CAPS for cap in getattr(self, key))
        return has_caps or None in self.stages(count)[0]

    def stages(self, count: int) -> dict[int, list[float | None]]:
        """Gives the weights of so many sources, by the point from which they hold."""
        stages = {0: list(self.weights) or [None] * count}
        for entry in self.schedule:
            weight = r"(-|\d*\.?\d+(e[+-]?\d+)?)"
            parts = re.fullmatch(rf"(\d+)(tokens|rows)=({weight}(:{weight})*)", entry)
            if not parts:
                raise UsageError(f"`schedule` takes entries like 8000000tokens=1:3, got {entry!r}")
            if parts[2] != self.unit:
                raise UsageError(f"`schedule` must count {self.unit}, as the mixture's length does")
            if int(parts[1]) <= max(stages):
                raise UsageError("the points of `schedule` must be above 0, and rise")
            stages[int(parts[1])] = [None if w == "-" else float(w) for w in parts[3].split(":")]
        return stages

    def portions(self, supplies: Sequence[Supply], shares_of: str) -> Portions:
        """Works out what each source gives. Raises JobError if the length cannot be met."""
        stages = self.stages(len(supplies))
        weights = np.array(list(stages.values()), float)
        is_fixed, weights = np.isnan(weights[0]), np.nan_to_num(weights)
        most = np.array([self._most_rows(one, n) for n, one in enumerate(supplies)])
        least = np.where(is_fixed, most, 0)

        def per_row(unit: str) -> Array:
            """Each source's mean, which for a limited source is that of the rows it may give."""
            rows = [
                one.rows if math.isinf(n) else int(n) for one, n in zip(supplies, most, strict=True)
            ]
            return np.array(
                [one.amount(n, unit) / n for one, n in zip(supplies, rows, strict=True)]
            )

        speeds = weights / per_row(shares_of)
        if self.length:
            spans, sizes = np.diff([*stages, self.length]), per_row(self.unit)
            rows = (
                self._filled(supplies, speeds * sizes, spans, least * sizes, most * sizes) / sizes
            )
        else:  # it ends once each source has been read whole, or has reached its cap
            spans, before = np.diff([*stages]), speeds[:-1]
            if len(before):
                before = before * (spans / (before @ per_row(self.unit)))[:, np.newaxis]
            is_on = speeds[-1] > 0
            least[is_on] = np.minimum(most, [one.rows for one in supplies])[is_on]
            time = max([0, *(least - before.sum(axis=0))[is_on] / speeds[-1, is_on]])
            last = np.where(is_fixed, least, np.minimum(time * speeds[-1], most))
            rows = np.vstack([before, last])
        is_capped = ~is_fixed & (rows.sum(axis=0) >= most * (1 - 2 * _TOLERANCE))
        return Portions(rows, rows * per_row(shares_of), least, most, is_capped)

    def _most_rows(self, supply: Supply, number: int) -> float:
        """The most rows that a source may give. One without a weight gives just as many."""
        weight, epochs, max_epochs, max_tokens, max_records = (
            self._value(key, number) for key in OF_EACH_SOURCE
        )
        times = min(max_epochs or math.inf, (epochs or 1) if weight is None else math.inf)
        most = records = min(times * supply.records, max_records or math.inf)
        if not math.isinf(records):
            # Rounded first, since 0.29 * 100 is below 29.
            rows = int(round(records * supply.rows / supply.records, 4))
            most = supply.rows_in(int(round(records, 4))) if supply.rows_in else rows
        if max_tokens:
            assert supply.lengths
            rows = int(supply.lengths.rows_passed(np.array(max_tokens)))
            most = min(most, rows - (supply.amount(rows, "tokens") > max_tokens))
        if most < 1:
            raise JobError(
                f"{supply.name} would give no row, since its cap or its `epochs` is too low."
            )
        return float(most)

    def _filled(
        self, supplies: Sequence[Supply], speeds: Array, spans: Array, fixed: Array, caps: Array
    ) -> Array:
        """Shares each stage's span among the sources. All amounts count the mixture's `unit`."""
        length, unit = int(spans.sum()), self.unit
        rest = length - fixed.sum()

        def listed(amounts: Array) -> str:
            pairs = zip(supplies, amounts, strict=True)
            return ", ".join(f"{one.name} {amount:,.0f}" for one, amount in pairs if amount)

        if not speeds.any() and abs(rest) < 1:
            return fixed[np.newaxis]
        if rest < 1 or not speeds.any():
            raise JobError(
                f"`{unit}` is {length:,}, and the sources without a weight give {fixed.sum():,.0f} "
                f"({listed(fixed)}).\nGive them weights, or change or leave out `{unit}`."
            )
        shared = (spans * rest / length)[:, np.newaxis]
        factors = np.ones(len(supplies))
        for _ in range(_MOST_ROUNDS):
            lowered = speeds * factors
            amounts = shared * lowered / lowered.sum(axis=1, keepdims=True)
            excess = np.maximum(amounts.sum(axis=0) / caps, 1)
            if excess.max() < 1 + _TOLERANCE:
                return amounts + np.outer(spans / length, fixed)
            factors = np.maximum(factors / excess / (factors / excess).max(), 1e-200)
        short = np.where(excess >= 1 + _TOLERANCE, caps, 0)
        raise JobError(
            f"The weights need {amounts[:, short > 0].sum():,.0f} {unit} from sources whose caps "
            f"allow only {short.sum():,.0f} ({listed(short)}).\n"
            f"Lower `{unit}`, raise a cap, or give a weight to a source without one."
        )


def check_source(
    name: str, weight: float | None, epochs: float | None, *caps: float | None
) -> None:
    """Raises UsageError unless a source's values, in the order of OF_EACH_SOURCE, go together."""
    if weight is not None and not 0 <= weight < math.inf:
        raise UsageError(f"the weight of {name} must be a number from 0 up, got {weight!r}")
    for key, value in zip(OF_EACH_SOURCE[1:], (epochs, *caps), strict=True):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"`{key}` of {name} must be a number above 0, got {value!r}")
    if weight is not None and epochs:
        raise UsageError(f"{name} has a weight, so it takes `max_epochs` and not `epochs`")
    if weight is None and not epochs and (caps[0] or 0) > 1:
        raise UsageError(
            f"`max_epochs` is a cap, and {name} has no weight, so it is read only once. Give it a "
            "weight, or set `epochs`"
        )
