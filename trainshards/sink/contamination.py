"""Counts the distinct items of each benchmark that the input holds, over all chunks and parts."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from trainshards import storage
from trainshards.catalog.manifest import Entry, in_part
from trainshards.core.notices import BenchmarkSearched, ItemFound, Notice
from trainshards.sink.target import Target

_STEM = "contaminated"


def write_contaminated(target: Target, notices: Sequence[Notice]) -> tuple[list[str], list[Entry]]:
    """Lists the items that no earlier part has found, in a file that waits with the shards.

    Gives that file's path, and the manifest's `contamination` for all parts. Both are empty unless
    a step has searched for benchmarks.
    """
    earlier = target.earlier["contamination"] if target.earlier else []
    entries = {entry["digest"]: entry for entry in earlier}
    for searched in notices:
        if isinstance(searched, BenchmarkSearched):
            entries.setdefault(searched.digest, asdict(searched) | {"contaminated": 0})
    if not entries:
        return [], []

    found = {(one.benchmark, one.item): one for one in notices if isinstance(one, ItemFound)}
    names = [f"{in_part(_STEM, part)}.jsonl" for part in range(target.part + 1)]
    for file in target.earlier["files"] if target.earlier else ():
        if file["path"] in names:
            for line in map(json.loads, (target.output / file["path"]).read_bytes().splitlines()):
                found.pop((line["benchmark"], line["item"]), None)
    order = {digest: number for number, digest in enumerate(entries)}
    new = sorted(found.values(), key=lambda one: (order[one.benchmark], one.item))
    known = ({name: value for name, value in vars(one).items() if value is not None} for one in new)
    lines = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in known)
    target.save(target.waiting / names[-1], [storage.encode_json_text(lines)])

    totals = Counter(one.benchmark for one in new)
    totals.update({digest: entry["contaminated"] for digest, entry in entries.items()})
    return names[-1:], [
        entry | {"contaminated": totals[digest], "share": totals[digest] / entry["items"]}
        for digest, entry in entries.items()
    ]
