# mypy: ignore-errors
"""Cuts a text into words and lines, as a part of prose_loops.py.

The quality rules' thresholds were set for words as spaCy finds them in English, where a mark of
punctuation is a word too. So a text is cut into runs at white space, and a run that is not all
letters is cut further in spaCy's way. Of spaCy's many exceptions, only the commonest are made.
"""

import cython

from trainshards.kernels.utf8 import Byte, Index, decoded

Int = cython.typedef(cython.longlong)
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


@cython.cfunc
@cython.inline
@cython.nogil
def hash_of(points: Small[::1], start: Index, stop: Index) -> Hash:
    """Hashes a word, as the lexicon and `split_text` do."""
    word: Hash = 0
    for at in range(start, stop):
        word = word * 1000003 + points[at] & LOW_BITS
    return word


@cython.cfunc
@cython.inline
@cython.nogil
def slot_of(lexicon: cython.const[Hash][::1], word: Hash) -> Index:
    """Finds the word's slot in the lexicon, which holds 0 if the word is not there."""
    slot: Index = word * MIXER >> 40 & len(lexicon) - 1
    while (lexicon[slot] != 0) & (lexicon[slot] >> 16 != word):
        slot = slot + 1 & len(lexicon) - 1
    return slot


@cython.cfunc
@cython.nogil
def decode_text(
    data: cython.const[Byte][::1], at: Index, stop: Index, highest: Index, points: Small[::1]
) -> Index:
    """Decodes a text, with CRLF as LF, and returns its length. One more LF follows the text."""
    length: Index = 0
    while at < stop:
        point: Index = data[at]
        at += 1
        if point >= 0x80:
            both: Index = decoded(point, data, at)
            point, at = both >> 2, at + (both & 3)
            point = min(point, highest)
        elif point == 13 and at < stop and data[at] == 10:
            continue
        points[length] = point
        length += 1
    points[length] = 10
    return length


@cython.cfunc
@cython.nogil
def split_text(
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
    if stop - start < 7 and lexicon[slot_of(lexicon, hash_of(points, start, stop))] & WHOLE:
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
        if at - start < 7 and lexicon[slot_of(lexicon, hash_of(points, start, at))] & ABBREVIATION:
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
        if lexicon[slot_of(lexicon, hash_of(points, start, at))] & CONTRACTS:
            return at
    elif (
        kinds[points[at]] & DIGIT
        and lexicon[slot_of(lexicon, hash_of(points, at + 1, stop))] & UNIT
    ):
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
