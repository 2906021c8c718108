"""The lines of a summary that give each benchmark's share of contaminated items."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainshards.core.display import plural

_MOST_BENCHMARKS = 10


def contamination_rows(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each benchmark. Of many, it takes the worst and adds a sum."""
    entries = manifest["contamination"]
    if len(entries) > _MOST_BENCHMARKS:
        sums = {n: sum(one[n] for one in entries) for n in ("items", "too_short", "contaminated")}
        worst = sorted(entries, key=lambda entry: -entry["share"])[:_MOST_BENCHMARKS]
        entries = [*worst, sums | {"source": f"all {len(entries):,} in the manifest"}]
    for number, entry in enumerate(entries):
        found, items = entry["contaminated"], entry["items"]
        text = (
            f"{entry['source']}: {found:,} of {plural(items, 'item')} found ({found / items:.1%})"
        )
        if entry["too_short"]:
            text += f", {entry['too_short']:,} too short to search for"
        yield "" if number else "Benchmarks", text
