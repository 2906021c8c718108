"""The measures of texts, beside spaCy's words and the plain definitions of the repeats."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from trainshards.core.arrays import Ragged
from trainshards.kernels import prose


def measured(*texts):
    return prose.measure(Ragged.from_arrow(pa.array(texts)))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Well, (this) isn't John's.", "Well , ( this ) is n't John 's ."),
        ("Mr. Smith of the U.S. at 5pm, e.g. now.", "Mr. Smith of the U.S. at 5 pm , e.g. now ."),
        ("well-known 1990-1995 rise--or fall—of", "well - known 1990 - 1995 rise -- or fall — of"),
        ("5% ($3.50)", "5 % ( $ 3.50 )"),
        ("https://a.com/a-b/c or me@my-site.org.", "https://a.com/a-b/c or me@my-site.org ."),
        ("Wait...what?! I'll go… they’ve gone", "Wait ... what ? ! I 'll go … they ’ve gone"),
        ("He look'd at 10km and/or NASA. :)", "He look'd at 10 km and/or NASA . :)"),
        ("end.Next one,two either/or ©2020", "end . Next one , two either / or © 2020"),
    ],
)
def test_words_are_cut_as_spacy_cuts_them(text, words):
    """The words are those of spaCy 3.8. Said twice, they repeat only if each was cut alike."""
    found, words = measured(text, f"{text} {text}"), words.split()
    assert found.words[0] == len(words)
    assert found.words_with_letter[0] == sum(any(map(str.isalpha, word)) for word in words)
    assert found.ngram_lengths[2, 1] == 2 * len(" ".join(words[:4]))


def repeats(parts):
    parts = [part.replace("\n", " ") for part in parts]
    again = [part for n, part in enumerate(parts) if part in parts[:n]]
    return [len(parts), len(again), sum(map(len, again))]


def ngram_length(words, n):
    grams = [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]
    if n <= 4:
        return sum(len(" ".join(gram)) * count for gram, count in Counter(grams).most_common(1))
    seen, total, free = set(), 0, 0
    for at, gram in enumerate(grams):
        if at >= free and gram in seen:
            total, free = total + len("".join(gram)), at + n
        elif at >= free:
            seen.add(gram)
    return total


def test_repeats_are_counted_by_their_definitions():
    chance, texts = random.Random(0), []
    for _ in range(300):
        known = chance.sample(["a", "bb", "café", "中文", "dddd", "77"], chance.randint(1, 6))
        lines = [" ".join(chance.choices(known, k=chance.randint(1, 7))) for _ in range(5)]
        lines = chance.choices(lines, k=chance.randint(1, 30))
        texts.append("".join(line + chance.choice(["\n", "\n\n"]) for line in lines).strip())
    found = measured(*texts)
    for n, text in enumerate(texts):
        assert found.length[n] == len(text)
        of_lines = found.filled_lines, found.repeated_lines, found.repeated_lines_length
        assert [one[n] for one in of_lines] == repeats(filter(None, text.split("\n")))
        others = found.paragraphs, found.repeated_paragraphs, found.repeated_paragraphs_length
        assert [one[n] for one in others] == repeats(text.split("\n\n"))
        expected = [ngram_length(text.split(), size) for size in range(2, 11)]
        assert found.ngram_lengths[:, n].tolist() == expected


@pytest.mark.parametrize("piece", ["(", ")", "\n", "a.", "'s", "😀", "中"])
def test_a_huge_text_is_measured_by_its_start(piece):
    """These make the most words or lines, and would not end if a run took quadratic time."""
    length = measured("a" + piece * (prose.MOST_BYTES + 9)).length[0]
    assert length == pytest.approx(prose.MOST_BYTES * len(piece) / len(piece.encode()), abs=2)
