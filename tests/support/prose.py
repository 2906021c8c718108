"""Made-up documents for the rules of quality: good ones, and one that breaks each rule."""

import random

_WORDS = """
river garden window market teacher village morning letter kitchen forest winter bridge doctor
station castle harbor island valley farmer picture engine school summer street yellow narrow quiet
"""


def nouns(count, seed=0):
    return random.Random(seed).choices(_WORDS.split(), k=count)


def sentences(count, seed=0):
    """Each has ten words and a full stop."""
    form = "{} {} with the {} {} and {} {} {}."
    return [form.format(*nouns(7, f"{seed} {n}")).capitalize() for n in range(count)]


def page(count=12, seed=0):
    return "\n".join(sentences(count, seed))


def _with_phrase(length, times, among):
    """The words around the phrase differ, so that no longer one repeats."""
    phrase = (
        "heavy storms overwhelmed northern provinces uncharacteristically during several autumn"
    )
    words = f"{phrase} afternoons".split()[:length]
    parts = [f"{noun}{n}" for n, noun in enumerate(nouns(times + 1))]
    return f"{page(among)} " + f" {' '.join(words)} ".join(parts) + "."


_LONG = " ".join(sentences(6, "long"))

# datatrove 0.10.1 drops each of these, for the rule that is its key here.
BREAKING = {
    "gopher_min_words": page(4),
    "gopher_max_words": "the cat and dog " * 25_001,
    "gopher_min_word_length": "it is to be a " * 12,
    "gopher_max_word_length": "the " + " ".join(word * 3 for word in nouns(60)),
    "gopher_hashes": page(6) + " #one #two #three" * 4,
    "gopher_ellipses": " ".join(sentences(6)).replace(" the", "... the…"),
    "gopher_bullet_lines": "\n".join(f"{'-•'[n % 2]} {s}" for n, s in enumerate(sentences(12))),
    "gopher_ellipsis_lines": page().replace(".\n", "...\n", 4),
    "gopher_words_with_letter": page() + " " + " ".join(map(str, range(30))),
    "gopher_stop_words": " ".join(nouns(80)),
    "gopher_repeated_paragraphs": "\n\nMore\n\n".join(sentences(12)),
    "gopher_repeated_paragraph_characters": "\n\n".join([_LONG, *sentences(4), _LONG]),
    "gopher_repeated_lines": "\nMore\n".join(sentences(12)),
    "gopher_repeated_line_characters": "\n".join([_LONG, *sentences(4), _LONG]),
    "gopher_top_2_gram": _with_phrase(2, 21, 12),
    "gopher_top_3_gram": _with_phrase(3, 8, 12),
    "gopher_top_4_gram": _with_phrase(4, 5, 12),
    "gopher_repeated_5_grams": _with_phrase(5, 22, 100),
    "gopher_repeated_6_grams": _with_phrase(6, 19, 100),
    "gopher_repeated_7_grams": _with_phrase(7, 17, 100),
    "gopher_repeated_8_grams": _with_phrase(8, 14, 100),
    "gopher_repeated_9_grams": _with_phrase(9, 12, 100),
    "gopher_repeated_10_grams": _with_phrase(10, 10, 100),
    "fineweb_sentence_lines": page().replace(".", ""),
    "fineweb_short_lines": "\n".join(f"The {noun} {n}." for n, noun in enumerate(nouns(40))),
    "fineweb_repeated_line_characters": "\n".join([*sentences(40), *sentences(1)]),
    "fineweb_line_breaks": page().replace("\n", "\n" * 5),
}
