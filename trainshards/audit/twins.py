"""Checks that a recipe's output rejects no record whose copies its sources have dropped."""

import functools
import json
from collections.abc import Iterator, Sequence

from trainshards import storage
from trainshards.audit.accounts import Account, holder_of
from trainshards.catalog.dataset import open as open_shards
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.core.display import one_line, plural
from trainshards.core.errors import JobError
from trainshards.core.findings import place_in_words
from trainshards.storage.locations import Location, locate


def require_no_twin_among(sources: Sequence[str], rejects: Location) -> None:
    """Raises JobError if a duplicate was dropped for one of the records in a mixture's `rejects`.

    `sources` are the folders of the mixture's deduplicated sources. Those were made for no trainer
    or format in particular, so their first pass could not foresee what the output rejects.
    """
    reasons, lost = dict(_first_places(sources, rejects)), {}
    for folder in map(locate, sources if reasons else ()):
        manifest = read_manifest(folder)
        assert manifest
        for entry in Account(Output(folder, manifest)).lost_records():
            twin = entry["match"] if entry.get("step") == "dedup" else None
            if twin and (place := (twin["source"], twin["position"])) in reasons:
                lost[place] = entry
    if lost:
        place, entry = next(iter(lost.items()))
        example = f"{place_in_words(entry)} went for {place_in_words(entry['match'])}"
        raise JobError(
            f"It rejects {plural(len(lost), 'record')} whose copies `dedup` has dropped, so such "
            f"a text could be lost altogether:\n  {one_line(f'{example}, but {reasons[place]}')}\n"
            "Leave such records out of their source with `where`, so that any sound copy stays in "
            f"their place. All rejected records are in {rejects}."
        )


def _first_places(
    sources: Sequence[str], rejects: Location
) -> Iterator[tuple[tuple[str, int], str]]:
    """Yields the input's file and position for each rejected row of these sources, and why."""
    opened = functools.lru_cache(64)(open_shards)
    with storage.open_binary(rejects) as file:
        for entry in map(json.loads, file):
            # A row of train is named by its source's folder, and any other by its shard.
            if holder_of(entry["source"], sources):
                for origin in opened(entry["source"]).origins(entry["position"] - 1):
                    yield (origin.source, origin.position), entry["reason"]
