"""Puts an LMDB's keys in numeric order, and finds the ones that are missing."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array
from trainshards.core.errors import JobError

_METADATA_KEYS = {b"length", b"__len__", b"__keys__", b"num-samples"}
_KEYS_PER_BATCH = 100_000
_MAX_STRAY_KEYS = 100_000
_ALWAYS_A_GAP = 1000


class KeyRun(NamedTuple):
    """The keys `first` to `first + size - 1`, zero-padded to `digits`. 0 digits marks a gap."""

    first: int
    size: int
    digits: int

    @property
    def stop(self) -> int:
        """The first key after the run."""
        return self.first + self.size

    def stored(self) -> Iterator[bytes | None]:
        """Each key as the database spells it, or None in a gap."""
        if not self.digits:
            return itertools.repeat(None, self.size)
        return map((b"%%0%dd" % self.digits).__mod__, range(self.first, self.stop))


@dataclass
class Keys:
    """What a scan found. `runs` has a row for each KeyRun, in numeric order, gaps included."""

    runs: Array  # not a list, since one worker holds those of all databases
    strays: list[str]  # keys that are not numbers
    notices: list[str]


def scan_keys(name: str, transaction: Any) -> Keys:
    """Finds a database's runs of keys and its gaps.

    It walks every key, since a count that looks right can hide a gap and a stray key.
    """
    runs: list[KeyRun] = []
    strays: list[str] = []
    cursor = transaction.cursor().iternext(values=False)
    while batch := list(itertools.islice(cursor, _KEYS_PER_BATCH)):
        keys = pa.array(batch, pa.binary())
        is_number = pc.match_substring_regex(keys, r"^0*[0-9]{1,18}$")
        runs += _runs_of(keys.filter(is_number))
        others = keys.filter(pc.invert(is_number)).to_pylist()
        strays += [k.decode(errors="backslashreplace") for k in others if k not in _METADATA_KEYS]
        if len(strays) > _MAX_STRAY_KEYS:
            break
    if len(strays) > _MAX_STRAY_KEYS or (strays and not runs):
        raise JobError(
            f"The keys of {name} are not row numbers: {', '.join(map(repr, strays[:3]))}, ...\n"
            'Write the rows under the keys "0", "1", "2" and so on.'
        )
    runs.sort()
    stated = transaction.get(b"length")
    length = int(stated) if stated and stated.strip().isdigit() and len(stated) < 20 else None
    present = sum(run.size for run in runs)
    gaps = list(_gaps(runs, length))

    notices = []
    if stated is not None and length != present:
        said = f"{length:,}" if length is not None else "no number"
        notices.append(f"{name} has {present:,} records, but its 'length' key says {said}.")
    # Keys such as timestamps were never meant to be consecutive.
    if sum(gap.size for gap in gaps) > max(present, _ALWAYS_A_GAP):
        notices.append(f"The keys of {name} are far apart, so none is taken for missing.")
        gaps = []
    elif runs and runs[0].first > 1 and not (gaps and gaps[0].first == 0):
        notices.append(f"The keys of {name} start at {runs[0].first}.")
    return Keys(np.array(sorted(runs + gaps), np.int64), strays, notices)


def _runs_of(keys: pa.Array) -> Iterator[KeyRun]:
    """Finds the runs of consecutive numbers. Keys of one length are in numeric order already."""
    digits = pc.binary_length(keys).to_numpy()
    numbers = keys.cast(pa.string()).cast(pa.int64()).to_numpy()
    for width in np.unique(digits).tolist():
        ordered = numbers[digits == width]
        starts = np.flatnonzero(np.diff(ordered, prepend=-2) != 1)
        sizes = np.diff(starts, append=len(ordered))
        for first, size in zip(ordered[starts].tolist(), sizes.tolist(), strict=True):
            yield KeyRun(first, size, width)


def _gaps(runs: list[KeyRun], length: int | None) -> Iterator[KeyRun]:
    """Yields the runs of keys that are missing. `length` is what the database says it holds."""
    if not runs:
        return
    # Keys may start anywhere, unless the stated length shows that they started at 0.
    expected = 0 if length == max(run.stop for run in runs) else runs[0].first
    for run in runs:
        if run.first > expected:
            yield KeyRun(expected, run.first - expected, 0)
        expected = max(expected, run.stop)
