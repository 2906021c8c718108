# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loops that measure a text for the quality rules. The rules at the top of loops.py hold here.

The rules' thresholds were set for words as spaCy finds them in English, where a mark of punctuation
is a word too. So a text is cut into runs at white space, and a run that is not all letters is cut
further in spaCy's way. Of spaCy's many exceptions, only the commonest are made.
"""

import cython

Int = cython.typedef(cython.longlong)
Index = cython.typedef(cython.size_t)
Byte = cython.typedef(cython.uchar)
Small = cython.typedef(cython.uint)
Hash = cython.typedef(cython.ulonglong)

ALL_BITS = cython.declare(Hash, 0xFFFFFFFFFFFFFFFF)  # makes Python wrap around as C does
LOW_BITS = cython.declare(Hash, 0xFFFFFFFF)
MIXER = cython.declare(Hash, 0x9E3779B97F4A7C15)

# The bits of a character's kind.
SPACE = cython.declare(Index, 1)
LETTER = cython.declare(Index, 1 << 1)
LOWER = cython.declare(Index, 1 << 2)
UPPER = cython.declare(Index, 1 << 3)
NOT_ASCII = cython.declare(Index, 1 << 4)  # only letters have it
DIGIT = cython.declare(Index, 1 << 5)
NOT_PUNCTUATION = cython.declare(Index, 1 << 6)
PREFIX = cython.declare(Index, 1 << 7)  # it is cut off the start of a run
SUFFIX = cython.declare(Index, 1 << 8)  # it is cut off the end
AFTER_NUMBER = cython.declare(Index, 1 << 9)  # it is cut off the end if it follows a digit
ICON = cython.declare(Index, 1 << 10)  # it is cut out of any place
JOINER = cython.declare(Index, 1 << 11)  # it is cut out before a letter
QUOTE = cython.declare(Index, 1 << 12)
BEFORE_STOP = cython.declare(Index, 1 << 13)  # a full stop is cut off after it
ENDS_SENTENCE = cython.declare(Index, 1 << 14)
OF_CODE = cython.declare(Index, 1 << 15)

# The bits of a word's entry in the lexicon. The lowest eight are one for each stop word.
ENGLISH = cython.declare(Index, 1 << 8)
FOREIGN = cython.declare(Index, 1 << 9)
KEYWORD = cython.declare(Index, 1 << 10)  # it starts a line of code
ABBREVIATION = cython.declare(Index, 1 << 11)  # it keeps its full stop
CONTRACTS = cython.declare(Index, 1 << 12)  # an ending such as 'll or n't is cut off it
UNIT = cython.declare(Index, 1 << 13)  # it is cut off a number
SHARED = cython.declare(Index, 1 << 14)  # it is common in English and in other languages
WHOLE = cython.declare(Index, 1 << 15)  # as a run, it is not cut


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
            length: Index = _decode(data, offsets[row], stop, len(kinds) - 1, points)
            out[row, 0] = length
            line_count: Index = _split(points, length, kinds, lexicon, cuts, words, lines, out, row)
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
        word: Hash = _hash(points, offsets[index], offsets[index + 1])
        lexicon[_slot(lexicon, word)] |= word << 16 | entries[index]


@cython.cfunc
@cython.inline
@cython.nogil
def _hash(points: Small[::1], start: Index, stop: Index) -> Hash:
    word: Hash = 0
    for at in range(start, stop):
        word = word * 1000003 + points[at] & LOW_BITS
    return word


@cython.cfunc
@cython.inline
@cython.nogil
def _slot(lexicon: cython.const[Hash][::1], word: Hash) -> Index:
    """Finds the word's slot in the lexicon, which holds 0 if the word is not there."""
    slot: Index = word * MIXER >> 40 & len(lexicon) - 1
    while (lexicon[slot] != 0) & (lexicon[slot] >> 16 != word):
        slot = slot + 1 & len(lexicon) - 1
    return slot


@cython.cfunc
@cython.nogil
def _decode(
    data: cython.const[Byte][::1], at: Index, stop: Index, highest: Index, points: Small[::1]
) -> Index:
    """Decodes a text, with CRLF as LF, and returns its length. One more LF follows the text."""
    length: Index = 0
    while at < stop:
        point: Index = data[at]
        at += 1
        if point >= 0x80:
            more: Index = 1 + (point >= 0xE0) + (point >= 0xF0)
            point &= 0x3F >> more
            for _ in range(more):
                point = point << 6 | data[at] & 0x3F
                at += 1
            point = min(point, highest)
        elif point == 13 and at < stop and data[at] == 10:
            continue
        points[length] = point
        length += 1
    points[length] = 10
    return length


@cython.cfunc
@cython.nogil
def _split(
    points: Small[::1],
    length: Index,
    kinds: cython.const[cython.ushort][::1],
    lexicon: cython.const[Hash][::1],
    cuts: Byte[::1],
    words: Small[:, ::1],
    lines: Small[:, ::1],
    out: Int[:, ::1],
    row: Index,
) -> Index:
    """Fills `words` and `lines`, and returns the number of lines.

    On the way it counts the `code_runs`, `hashes` and `ellipses` of `prose.Measures`.
    """
    at: Index = 0
    count: Index = 0
    line_count: Index = 0
    while at <= length:
        start: Index = at
        word: Hash = 0
        seen: Index = 0
        kind: Index = kinds[points[at]]
        while kind & LETTER:  # most runs have nothing else, so they are hashed on the way
            word = word * 1000003 + points[at] & LOW_BITS
            seen |= kind
            at += 1
            kind = kinds[points[at]]
        if kind & SPACE:
            _put(words, count, word, start, at, seen)
            count += at > start
        elif (  # a short cut for the commonest of the other runs
            (points[at] == ord(",")) & (at > start) | (points[at] == ord(".")) & (at > start + 6)
            and kinds[points[at - 1]] & LOWER
            and kinds[points[at + 1]] & SPACE
        ):
            _put(words, count, word, start, at, seen)
            _put(words, count + 1, points[at], at, at + 1, kind)
            count, at = count + 2, at + 1
        else:
            stop: Index = start
            while not kinds[points[stop]] & SPACE:
                cuts[stop] = 0
                stop += 1
            out[row, 1] += _cut_run(points, start, stop, kinds, lexicon, cuts)
            cuts[stop], word, seen = 1, 0, 0
            for at in range(start + 1, stop + 1):
                point: Index = points[at - 1]
                word = word * 1000003 + point & LOW_BITS
                seen |= kinds[point]
                if point == ord("#"):
                    out[row, 2] += 1
                if cuts[at]:
                    _put(words, count, word, start, at, seen)
                    if point == ord("…"):
                        out[row, 3] += 1
                    elif point == ord(".") and not seen & NOT_PUNCTUATION:
                        out[row, 3] += (at - start) // 3
                    count += 1
                    start, word, seen = at, 0, 0
        if points[at] == 10:
            lines[line_count, 0], lines[line_count, 1] = at, count
            line_count += 1
        at += 1
    return line_count


@cython.cfunc
@cython.inline
@cython.nogil
def _put(words: Small[:, ::1], at: Index, word: Hash, start: Index, end: Index, seen: Index) -> Int:
    words[at, 3], words[at, 2], words[at, 1], words[at, 0] = seen, end, start, word
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
def _cut_run(
    points: Small[::1],
    start: Index,
    stop: Index,
    kinds: cython.const[cython.ushort][::1],
    lexicon: cython.const[Hash][::1],
    cuts: Byte[::1],
) -> Int:
    """Flags where the words of a run start. Returns 1 if the run looks like code, and else 0."""
    if stop - start < 7 and lexicon[_slot(lexicon, _hash(points, start, stop))] & WHOLE:
        return 0
    is_key: Int = points[stop - 1] == ord(":") and points[start] == ord('"')  # as in JSON
    seen: Index = OF_CODE * is_key
    while start < stop:
        point: Index = points[start]
        if point == ord(".") and points[start + 1] == ord("."):
            while points[start] == ord("."):
                start += 1
        elif kinds[point] & PREFIX or (point == ord("+") and not kinds[points[start + 1]] & DIGIT):
            start += 1
        else:
            break
        seen |= kinds[point]
        cuts[start] = 1
    while start + 1 < stop:
        rest: Index = _without_suffix(points, start, stop, kinds, lexicon)
        if rest == stop:
            break
        seen |= kinds[points[rest]]
        cuts[rest], stop = 1, rest
    if _is_address(points, start, stop, kinds):
        return 0
    return (seen | _cut_infixes(points, start, stop, kinds, cuts)) & OF_CODE != 0


@cython.cfunc
@cython.inline
@cython.nogil
def _cut_infixes(
    points: Small[::1],
    start: Index,
    stop: Index,
    kinds: cython.const[cython.ushort][::1],
    cuts: Byte[::1],
) -> Index:
    """Cuts out the marks that join two words, and returns the kinds of the characters."""
    seen: Index = 0
    for at in range(start + 1, stop):
        point, last = points[at], points[at - 1]
        seen |= kinds[point]
        if kinds[point] & (LETTER | DIGIT):
            continue
        before, after = kinds[last], kinds[points[at + 1]] if at + 1 < stop else 0
        if point == ord("_") or (point == ord("(") and before & LETTER):
            seen |= OF_CODE
        if point == ord(".") and (last == point or points[at + 1] == point):
            cuts[at], cuts[at + 1] = last != point, 1
        elif point == ord("-") and before & (LETTER | DIGIT) and points[at + 1] == point:
            end: Index = at + 2 + (points[at + 2] == point)
            if end < stop and kinds[points[end]] & LETTER:
                cuts[at] = cuts[end] = 1
        elif (
            kinds[point] & ICON
            or (kinds[point] & JOINER and before & (LETTER | DIGIT) and after & LETTER)
            or (point in (ord("+"), ord("-"), ord("*"), ord("^")) and before & after & DIGIT)
            or (point == ord(",") and before & after & LETTER)
            or (point == ord(".") and before & (LOWER | QUOTE) and after & (UPPER | QUOTE))
        ):
            cuts[at] = cuts[at + 1] = 1
    return seen


@cython.cfunc
@cython.inline
@cython.nogil
def _without_suffix(
    points: Small[::1],
    start: Index,
    stop: Index,
    kinds: cython.const[cython.ushort][::1],
    lexicon: cython.const[Hash][::1],
) -> Index:
    """Gives where the suffix of a run starts, or `stop` if it has none."""
    at: Index = stop - 1
    kind, before = kinds[points[at]], kinds[points[at - 1]]
    if kind & SUFFIX or (kind & AFTER_NUMBER and before & DIGIT):
        return at
    if points[at] == ord("."):
        if points[at - 1] == ord("."):
            while at > start and points[at - 1] == ord("."):
                at -= 1
            return at
        if at - start < 7 and lexicon[_slot(lexicon, _hash(points, start, at))] & ABBREVIATION:
            return stop
        is_acronym: Int = before & UPPER and at - start > 1 and kinds[points[at - 2]] & UPPER
        return at if before & BEFORE_STOP or is_acronym else stop
    while at > start and stop - at < 4 and kinds[points[at]] & LETTER:
        at -= 1
    if at + 1 < stop and points[at] in (ord("'"), ord("’")):
        if at > start and at + 2 == stop and points[at + 1] in (ord("s"), ord("S")):
            return at
        if at > start and points[at + 1] == ord("t"):  # the n of n't goes with it
            at -= 1
        if lexicon[_slot(lexicon, _hash(points, start, at))] & CONTRACTS:
            return at
    elif kinds[points[at]] & DIGIT and lexicon[_slot(lexicon, _hash(points, at + 1, stop))] & UNIT:
        return at + 1
    return stop


@cython.cfunc
@cython.inline
@cython.nogil
def _is_address(
    points: Small[::1], start: Index, stop: Index, kinds: cython.const[cython.ushort][::1]
) -> Int:
    """Whether this is a web or mail address: a host with a lower-case ending, and any path."""
    dot: Index = 0
    at: Index = start
    while at < stop and points[at] not in (ord("/"), ord("?"), ord("#")):
        if points[at] == ord(":") and points[at + 1] == ord("/") and points[at + 2] == ord("/"):
            at, dot = at + 2, 0
        elif points[at] == ord("."):
            dot = at if at > start and kinds[points[at - 1]] & (LETTER | DIGIT) else 0
        elif points[at] in (ord("("), ord("["), ord("="), ord(","), ord('"')):
            return 0
        elif not kinds[points[at]] & LOWER:
            dot = 0
        at += 1
    return dot != 0 and at > dot + 2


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
        entry: Index = lexicon[_slot(lexicon, words[index, 0])]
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
            odd += points[stop] != ord(",") and lexicon[_slot(lexicon, words[index, 0])] == 0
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
                lexicon[_slot(lexicon, words[first, 0])] & KEYWORD != 0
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
