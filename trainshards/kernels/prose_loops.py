# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loops that measure a text for the quality rules. loops.py says how to write them."""

import cython

from trainshards.kernels.prose_cutting import (
    ALL_BITS,
    DIGIT,
    ENDS_SENTENCE,
    ENGLISH,
    FOREIGN,
    KEYWORD,
    LETTER,
    LOWER,
    MIXER,
    NOT_ASCII,
    NOT_PUNCTUATION,
    UPPER,
    Byte,
    Hash,
    Index,
    Int,
    Small,
    decode_text,
    hash_of,
    slot_of,
    split_text,
)


def measure_texts(
    data: cython.const[Byte][::1],
    offsets: cython.const[Int][::1],
    most_bytes: Index,
    with_ngrams: cython.bint,
    kinds: cython.const[cython.ushort][::1],
    lexicon: cython.const[Hash][::1],
    odd_endings: cython.const[Byte][::1],
    points: Small[::1],
    cuts: Byte[::1],
    words: Small[:, ::1],
    lines: Small[:, ::1],
    keys: Hash[::1],
    items: Small[:, ::1],
    table: Hash[::1],
    out: Int[:, ::1],
) -> None:
    """Fills a row of `out` for each row of valid UTF-8, with the fields of `prose.Measures`.

    The arrays from `points` to `table` are room to work in, for one text at a time:

    - `points` has the text's code points, and `cuts` flags those at which a word starts.
    - `words` has each word's hash, start, end, and the kinds of its characters.
    - `lines` has each line's end, and the number of words before that.
    - `keys` has hashes of lines, paragraphs or n-grams. For each, `items` has the index of the
      first equal one, and three numbers that are the caller's own.
    """
    with cython.nogil:
        for row in range(len(offsets) - 1):
            stop: Index = min(offsets[row + 1], offsets[row] + most_bytes)
            length: Index = decode_text(data, offsets[row], stop, len(kinds) - 1, points)
            out[row, 0] = length
            line_count: Index = split_text(
                points, length, kinds, lexicon, cuts, words, lines, out, row
            )
            count: Index = lines[line_count - 1, 1]
            _count_words(points, lexicon, odd_endings, words, count, out, row)
            _count_lines(points, kinds, lexicon, words, lines, line_count, out, row)
            _count_repeated_lines(words, lines, line_count, False, keys, items, table, out, row)
            _count_repeated_lines(words, lines, line_count, True, keys, items, table, out, row)
            if with_ngrams:
                _count_ngrams(words, count, keys, items, table, out, row)


def enter_words(
    points: Small[::1], offsets: Int[::1], entries: Int[::1], lexicon: Hash[::1]
) -> None:
    """Gives each word its entry in a lexicon, whose size is a power of two."""
    for index in range(len(entries)):
        word: Hash = hash_of(points, offsets[index], offsets[index + 1])
        lexicon[slot_of(lexicon, word)] |= word << 16 | entries[index]


@cython.cfunc
@cython.nogil
def _count_words(
    points: Small[::1],
    lexicon: cython.const[Hash][::1],
    odd_endings: cython.const[Byte][::1],
    words: Small[:, ::1],
    count: Index,
    out: Int[:, ::1],
    row: Index,
) -> Int:
    """Counts the words of each sort, from `words` to `not_ascii_length` in `prose.Measures`.

    A branch would be mispredicted, so conditions are added up.
    """
    proper: Index = 0
    characters: Index = 0
    with_letter: Index = 0
    entries: Index = 0
    english: Index = 0
    foreign: Index = 0
    not_ascii: Index = 0
    for index in range(count):
        stop: Index = words[index, 2]
        length: Index = stop - words[index, 1]
        seen: Index = words[index, 3]
        entry: Index = lexicon[slot_of(lexicon, words[index, 0])]
        is_proper: Index = seen & NOT_PUNCTUATION != 0
        proper += is_proper
        characters += length * is_proper
        with_letter += seen & LETTER != 0
        entries |= entry
        english += entry & ENGLISH != 0
        not_ascii += length * (seen & NOT_ASCII != 0)
        foreign += (entry & FOREIGN | seen & NOT_ASCII) != 0
    odd: Index = 0
    for index in range(0 if 5 * english > count else count):  # spares what is plainly English
        # Names are spelled in every way, so words with a capital or in a list do not count.
        stop = words[index, 2]
        if (
            words[index, 3] & (LOWER | UPPER | DIGIT | NOT_ASCII) == LOWER
            and stop > words[index, 1] + 1
            and odd_endings[(points[stop - 2] & 31) << 5 | points[stop - 1] & 31]
        ):
            odd += points[stop] != ord(",") and lexicon[slot_of(lexicon, words[index, 0])] == 0
    out[row, 4], out[row, 5], out[row, 6], out[row, 7] = count, proper, characters, with_letter
    for bit in range(8):
        out[row, 8] += entries >> bit & 1
    out[row, 9], out[row, 10], out[row, 11] = english, 2 * foreign + odd, not_ascii
    return 0


@cython.cfunc
@cython.nogil
def _count_lines(
    points: Small[::1],
    kinds: cython.const[cython.ushort][::1],
    lexicon: cython.const[Hash][::1],
    words: Small[:, ::1],
    lines: Small[:, ::1],
    line_count: Index,
    out: Int[:, ::1],
    row: Index,
) -> Int:
    """Counts the lines of each sort, from `lines` to `line_breaks` in `prose.Measures`."""
    start: Index = 0
    first: Index = 0
    for line in range(line_count):
        stop: Index = lines[line, 0]
        after: Index = lines[line, 1]
        out[row, 12] += line + 1 < line_count or stop > start
        if after > first:
            head, tail = words[first, 1], words[after - 1, 2] - 1
            opening, closing = points[head], points[tail]
            out[row, 13] += opening in (ord("-"), ord("•"))
            out[row, 14] += closing == ord("…") or (
                closing == ord(".") and tail > 1 and _is_tripled(points, tail - 2)
            )
            out[row, 15] += kinds[points[stop - 1]] & ENDS_SENTENCE != 0
            out[row, 16] += stop - start <= 30
            out[row, 17] += (
                lexicon[slot_of(lexicon, words[first, 0])] & KEYWORD != 0
                or (opening == ord("#") and points[head + 1] in (ord(" "), ord("!"), 10))
                or (opening == ord("/") and points[head + 1] in (ord("/"), ord("*")))
                or (opening in (ord('"'), ord("'"), ord(">")) and _is_tripled(points, head))
                or closing in (ord("{"), ord("}"), ord("("), ord("["))
                or (closing == ord(",") and opening in (ord('"'), ord("'")) and after < first + 5)
                or (closing == ord(";") and tail > head and not kinds[points[tail - 1]] & LETTER)
            )
        start, first = stop + 1, after
    out[row, 18] = line_count - 1
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
def _is_tripled(points: Small[::1], at: Index) -> Int:
    return points[at] == points[at + 1] and points[at] == points[at + 2]


@cython.cfunc
@cython.nogil
def _count_repeated_lines(
    words: Small[:, ::1],
    lines: Small[:, ::1],
    line_count: Index,
    as_paragraphs: cython.bint,
    keys: Hash[::1],
    items: Small[:, ::1],
    table: Hash[::1],
    out: Int[:, ::1],
    row: Index,
) -> Int:
    """Counts the lines or paragraphs that have words, those that are repeats, and their length.

    Two are taken for equal if they have the same words and the same length.
    """
    start: Index = 0
    first: Index = 0
    count: Index = 0
    for line in range(line_count):
        stop: Index = lines[line, 0]
        after: Index = lines[line, 1]
        is_followed: cython.bint = line + 1 < line_count and lines[line + 1, 0] > stop + 1
        if as_paragraphs and stop > start and is_followed:
            continue
        if after > first:
            key: Hash = stop - start
            for index in range(first, after):
                key = key * MIXER + words[index, 0] & ALL_BITS
            keys[count], items[count, 1] = key, stop - start
            count += 1
        start, first = stop + 1, after
    _find_firsts(keys, count, items, table)
    column: Index = 22 if as_paragraphs else 19
    out[row, column] = count
    for index in range(count):
        if items[index, 0] != index:
            out[row, column + 1] += 1
            out[row, column + 2] += items[index, 1]
    return 0


@cython.cfunc
@cython.nogil
def _count_ngrams(
    words: Small[:, ::1],
    word_count: Index,
    keys: Hash[::1],
    items: Small[:, ::1],
    table: Hash[::1],
    out: Int[:, ::1],
    row: Index,
) -> Int:
    """Counts the characters in the top n-gram for n up to 4, and in repeated n-grams up to 10.

    An n-gram can only repeat if its first n - 1 words do, so each round has fewer to look at.
    An item holds the n-gram's place, how often it occurs, and whether it has been passed.
    """
    count: Index = word_count - 1 if word_count else 0
    for index in range(count):
        keys[index], items[index, 1] = words[index, 0], index
    n: Index
    for n in range(2, min(10, word_count) + 1):
        for index in range(count):
            keys[index] = keys[index] * MIXER + words[items[index, 1] + n - 1, 0] & ALL_BITS
            items[index, 2] = items[index, 3] = 0
        _find_firsts(keys, count, items, table)
        for index in range(count):
            items[items[index, 0], 2] += 1
        place: Index = 0
        if n <= 4:
            most: Index = 1
            for index in range(count):
                if items[index, 2] > most:
                    place, most = items[index, 1], items[index, 2]
            out[row, 23 + n] = (_letters(words, place, n) + n - 1) * most
        else:
            for index in range(count):
                if items[index, 1] >= place:  # a repeat is skipped whole, so it counts only once
                    if items[items[index, 0], 3]:
                        out[row, 23 + n] += _letters(words, items[index, 1], n)
                        place = items[index, 1] + n
                    items[items[index, 0], 3] = 1
        kept: Index = 0
        for index in range(count):
            place = items[index, 1]
            keys[kept], items[kept, 1] = keys[index], place
            kept += (items[items[index, 0], 2] > 1) & (place + n < word_count)
        count = kept
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
def _letters(words: Small[:, ::1], first: Index, count: Index) -> Index:
    """Adds up the lengths of some words."""
    total: Index = 0
    for index in range(first, first + count):
        total += words[index, 2] - words[index, 1]
    return total


@cython.cfunc
@cython.nogil
def _find_firsts(keys: Hash[::1], count: Index, items: Small[:, ::1], table: Hash[::1]) -> Int:
    """Gives each key the index of the first that equals it. There are fewer than 2**24."""
    bits: Index = 1
    while 1 << bits < min(4 * count, len(table)):
        bits += 1
    mask: Index = (1 << bits) - 1
    for slot in range(mask + 1):
        table[slot] = 0
    for index in range(count):
        # An entry has the high bits of the mixed key, and below them its index plus one.
        mixed: Hash = (keys[index] ^ keys[index] >> 32) * MIXER & ALL_BITS
        slot = mixed >> 64 - bits
        while (table[slot] != 0) & (table[slot] >> 24 != mixed >> 24):
            slot = slot + 1 & mask
        entry: Hash = table[slot]
        entry |= (mixed >> 24 << 24 | index + 1) * (entry == 0)
        table[slot], items[index, 0] = entry, (entry & 0xFFFFFF) - 1
    return 0
