"""What a worker reports with a chunk, beside its counts. The sink keeps each report once."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class CountNotice:
    """A sentence about a count. `{total}` in it stands for the count's sum over all chunks."""

    text: str
    count: str


@dataclass(frozen=True)
class BackendUsed:
    """Names a library that tokenized the chunk, for the manifest's list of backends."""

    name: str


@dataclass(frozen=True)
class SkippedMember:
    """An entry of skipped.jsonl for a member of an archive, which only a worker gets to see."""

    path: str
    bytes: int | None
    reason: str


@dataclass(frozen=True)
class BenchmarkSearched:
    """A benchmark that the chunk was searched for. `digest` stands for its items' texts."""

    source: str
    digest: str
    fields: str
    items: int
    too_short: int


@dataclass(frozen=True)
class ItemFound:
    """An item that the chunk holds: its benchmark's digest, its number in that, and its place."""

    benchmark: str
    item: int
    source: str
    unit: str
    position: int
    id: int | str | None = None


Notice = str | CountNotice | BackendUsed | SkippedMember | BenchmarkSearched | ItemFound
"""A plain string is a sentence for the user."""

_KINDS = {kind.__name__: kind for kind in get_args(Notice)}


def sentences(notices: Iterable[Notice], totals: Mapping[str, int]) -> list[str]:
    """The notices that are meant for the user, with the totals of their counts filled in."""
    found = []
    for notice in notices:
        if isinstance(notice, CountNotice):
            found.append(notice.text.replace("{total}", f"{totals.get(notice.count, 0):,}"))
        elif isinstance(notice, str):
            found.append(notice)
    return found


def backends_in(notices: Iterable[Notice]) -> list[str]:
    """The sorted names of the tokenizer backends that the notices report."""
    return sorted({notice.name for notice in notices if isinstance(notice, BackendUsed)})


def notice_to_json(notice: Notice) -> Any:
    """A sentence stays as it is. Any other notice becomes a list of its kind and its fields."""
    return notice if isinstance(notice, str) else [type(notice).__name__, *astuple(notice)]


def notice_from_json(data: Any) -> Notice:
    """Undoes `notice_to_json`."""
    return data if isinstance(data, str) else _KINDS[data[0]](*data[1:])
