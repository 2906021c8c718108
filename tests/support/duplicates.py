"""Texts with near copies, and exact Jaccard to judge what is dropped of them."""

import itertools
import json
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

_CHINESE = "\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_CHINESE}]|[^\W_{_CHINESE}]+")


def shingles(text):
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())
    words = _WORD.findall(plain)
    return {tuple(words[at : at + 5]) for at in range(max(bool(words), len(words) - 4))}


def jaccard(one, other):
    return len(one & other) / max(1, len(one | other))


def words(chance, count, chinese=False):
    if chinese:
        return [chr(0x4E00 + chance.randrange(3000)) for _ in range(count)]
    return [f"w{chance.randrange(50_000)}" for _ in range(count)]


def edited(chance, original, similarity):
    """Replaces a run of words, so that about this share of the 5-grams is in common."""
    count = max(0, round(len(original) * (1 - similarity) / (1 + similarity)) - 4)
    at = chance.randrange(len(original) - count + 1)
    new = words(chance, count, chinese=not original[0].isascii())
    return original[:at] + new + original[at + count :]


def as_text(some):
    return (" " if some[0].isascii() else "").join(some)


def families(chance, count, lengths=(12, 60, 200, 900)):
    """Gives texts of which many are edits of an earlier one, or of such an edit."""
    made = []
    while len(made) < count:
        if made and chance.random() < 0.55:
            similarity = chance.choice([1, chance.uniform(0.55, 1), chance.uniform(0.85, 1)])
            made.append(edited(chance, chance.choice(made), similarity))
        else:
            made.append(words(chance, chance.choice(lengths), chinese=chance.random() < 0.3))
    return list(map(as_text, made))


def dropped_in(output, name="dropped.jsonl"):
    path = output / name
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def twins_in(output, paths, name="dropped.jsonl"):
    """Maps each duplicate to its match, as numbers among the lines of all the files."""
    firsts, total = {}, 0
    for path in paths:
        firsts[str(path)], total = total, total + len(Path(path).read_bytes().splitlines())

    def number(place):
        return firsts[place["source"]] + place["position"] - 1

    entries = (entry for entry in dropped_in(output, name) if entry["step"] == "dedup")
    return {number(entry): number(entry["match"]) for entry in entries}


def nearest_kept(texts, kept):
    """For each text, how like it the nearest kept text is that comes before it, and after it."""
    sets, holders, found = list(map(shingles, texts)), defaultdict(list), []
    for number in kept:
        for one in sets[number]:
            holders[one].append(number)
    for number, own in enumerate(sets):
        shared = Counter(itertools.chain.from_iterable(holders.get(one, ()) for one in own))
        alike = {n: count / (len(own) + len(sets[n]) - count) for n, count in shared.items()}
        before = max((value for n, value in alike.items() if n < number), default=0)
        found.append((before, max((value for n, value in alike.items() if n > number), default=0)))
    return found


def judge(texts, twins):
    """Gives each dropped text's similarity to its twin, and each kept one's to the nearest before.

    It fails unless each twin is earlier, and kept.
    """
    assert all(twin < number and twin not in twins for number, twin in twins.items())
    kept = [number for number in range(len(texts)) if number not in twins]
    nearest = nearest_kept(texts, kept)
    of_dropped = [jaccard(shingles(texts[n]), shingles(texts[twin])) for n, twin in twins.items()]
    return of_dropped, [nearest[number][0] for number in kept]


def compare_in_many_tasks(monkeypatch, in_stages=True):
    """Has a small job divide its keys as a large one does."""
    monkeypatch.setattr("trainshards.cleaning.dedup.plan._SEGMENT_RECORDS", 40)
    monkeypatch.setattr("trainshards.cleaning.dedup.plan._PARTITION_HASHES", 1500)
    if in_stages:
        monkeypatch.setattr("transforms.first_pass._MOST_BYTES_FOR_ONE_WORKER", 0)
