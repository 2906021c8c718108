# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loop that takes the texts out of JSON Lines. The rules at the top of loops.py hold here."""

import cython

Int = cython.typedef(cython.longlong)
Index = cython.typedef(cython.size_t)
Byte = cython.typedef(cython.uchar)
Word = cython.typedef(cython.ulonglong)

ONES = cython.declare(Word, 0x0101010101010101)
PLACES = cython.declare(Word, 0x0001020304050607)  # times 256**n, its top byte is n
LEADS = cython.declare(Word, 0xF0E0C000)  # byte n starts a character of UTF-8 that has n more


def cut_texts(  # noqa: C901 - a call for each string would cost more than the string
    data: cython.const[Byte][::1],
    words: cython.const[Word][:],
    key: cython.const[Byte][::1],
    escapes: cython.const[Byte][::1],
    digits: cython.const[Byte][::1],
    out: Byte[::1],
    out_words: Word[:],
    found: Int[:, ::1],
) -> int:
    """Unescapes the string under the outermost `key` of each line into `out`, and counts the lines.

    A line's row of `found` gets the start and the stop of that string within its quotes, the end of
    the line, and the end of the text in `out`. `data` must end with a newline, and `out` needs
    eight bytes to spare. `escapes` and `digits` are the tables that `json_texts.py` describes.

    Raises ValueError, with the line's index, if a string is broken, if its brackets do not close,
    or if it has no such string, an empty one or two. Other syntax and the UTF-8 are not checked.
    """
    at: Index = 0
    done: Index = 0  # the bytes of text so far
    to: Index = 0  # the end of the last string, which lies in `out` after those
    line: Index = 0
    depth: Int = 0
    keys: Int = 0
    texts: Int = 0
    is_next: cython.bint = False
    ones: Word = ONES
    with cython.nogil:
        while at < len(data):
            byte: Index = data[at]
            at += 1
            if byte == 0x22:  # a quote
                start: Index = at
                to = done
                while True:
                    while at < len(words):
                        word: Word = int(words[at])  # NumPy's own integers would overflow
                        out_words[to] = word
                        # The lowest mark is that of the first quote, backslash or control byte.
                        marks: Word = ((word ^ 0x22 * ones) - ones) | ((word ^ 0x5C * ones) - ones)
                        marks = (marks | (word - 0x20 * ones)) & ~word & 0x80 * ones
                        if marks:
                            plain: Index = ((marks & -marks) >> 7) * PLACES >> 56 & 7
                            at += plain
                            to += plain
                            break
                        at += 8
                        to += 8
                    byte = data[at]
                    at += 1
                    if byte == 0x22:
                        break
                    if byte < 0x20:
                        raise ValueError(line)
                    if byte == 0x5C and data[at] != 0x75:  # a backslash without u
                        byte = escapes[data[at]]
                        at += 1
                        if not byte:
                            raise ValueError(line)
                    elif byte == 0x5C:
                        point: Index = 0
                        at -= 1
                        # It reads a run of \uXXXX at once, as that is how Python writes Chinese.
                        while data[at] == 0x5C and data[at + 1] == 0x75:
                            unit: Index = 0
                            for i in range(2, 6):
                                digit: Index = digits[data[at + i]]
                                if digit > 15:
                                    raise ValueError(line)
                                unit = unit << 4 | digit
                            at += 6
                            if point or unit >> 11 == 0x1B:  # half of a surrogate pair
                                if unit >> 10 != (0x37 if point else 0x36):
                                    raise ValueError(line)
                                if not point:
                                    point = 0x10000 + ((unit & 0x3FF) << 10)
                                    continue
                                unit = point | unit & 0x3FF
                                point = 0
                            more: Index = (unit >= 0x80) + (unit >= 0x800) + (unit >= 0x10000)
                            out[to] = (LEADS >> 8 * more | unit >> 6 * more) & 0xFF
                            for i in range(more):
                                out[to + more - i] = 0x80 | unit >> 6 * i & 0x3F
                            to += 1 + more
                        if point:
                            raise ValueError(line)
                        continue
                    out[to] = byte
                    to += 1
                if is_next and to > done:
                    found[line, 0], found[line, 1] = start, at - 1
                    texts += 1
                    done = to
                is_next = False
            elif byte == 0x0A:
                if depth or keys != 1 or texts != 1:
                    raise ValueError(line)
                found[line, 2], found[line, 3] = at, done
                line += 1
                keys = texts = 0
            elif byte == 0x3A and depth == 1:  # a colon
                # In sound JSON the last string is this colon's key, and lies in out[done:to]. The
                # lengths must agree first, so no byte is read that that string did not write. If a
                # broken line matches an older string, the parser of the rest refuses the line.
                is_next = to == done + len(key)
                for i in range(len(key) if is_next else 0):
                    is_next = is_next and out[done + i] == key[i]
                keys += is_next
            elif byte > 0x20:
                is_next = False
                depth += (byte == 0x7B or byte == 0x5B) - (byte == 0x7D or byte == 0x5D)
    return line
