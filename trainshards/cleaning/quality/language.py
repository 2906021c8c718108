"""Tells English from other languages and from code, without a model.

Junk such as a menu or a list of keywords has as few English stop words as a German page does. So a
text counts as English unless it shows signs of being something else.
"""

from trainshards.cleaning.quality.rules import share
from trainshards.core.arrays import Array
from trainshards.kernels.prose import Measures


def is_code(m: Measures) -> Array:
    """Flags the texts that are dense with signs of code, among which a whole line counts thrice."""
    density = share(m.code_runs + 3 * m.code_lines, m.words)
    return (m.code_runs + m.code_lines >= 2) & (density > 0.05)


def is_another_language(m: Measures) -> Array:
    """Flags the texts whose letters or words are more foreign than English."""
    # Lengths are compared, since a whole sentence of Chinese is only one word here.
    by_letters = (share(m.not_ascii_length, m.proper_length) > 0.2) & (
        m.not_ascii_length > 10 * m.english_words
    )
    by_words = (share(m.foreign_signs, m.words_with_letter) > 0.15) & (
        m.foreign_signs >= 2 * m.english_words + 2
    )
    return by_letters | by_words
