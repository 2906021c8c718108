"""Made-up benchmarks, and pages that hold their items."""

import random

_WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in ("", "n", "ra", "sto", "lk")]


def prose(seed, words=30):
    return " ".join(random.Random(str(seed)).choices(_WORDS, k=words))


def chinese(seed, characters=30):
    return "".join(map(chr, random.Random(str(seed)).choices(range(0x4E00, 0x5200), k=characters)))


QUESTIONS = [prose(f"question {n}") + "?" for n in range(12)]


def page(*held, seed=0):
    """A page with these texts in it, each far from the next."""
    return "\n".join(f"{prose((seed, n), 200)}\n{text}" for n, text in enumerate([*held, ""]))
