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
    rest: Byte[::1],
    line_ends: Int[::1],
    text_ends: Int[::1],
) -> tuple[int, int]:
    """Unescapes the string under the outermost `key` of each line into `out`.

    `rest` gets each line with that string emptied, and with a comma for its newline. `line_ends`
    and `text_ends` get where each line ends in `data`, and its text in `out`. Gives the number of
    lines and the size of the rest. `data` must end with a newline, and `out` needs eight bytes to
    spare. `escapes` and `digits` are the tables that `json_texts.py` describes.

    A line is odd if a string is broken, if its brackets do not close, or if it has no such string,
    an empty one or two. It then adds nothing to `out` and `rest`. Other syntax and the UTF-8 are
    not checked. Raises IndexError if the lines are more than `line_ends` holds.
    """
    at: Index = 0
    done: Index = 0  # the bytes of text so far
    to: Index = 0  # the end of the last string, which lies in `out` after those
    line: Index = 0
    line_start: Index = 0
    done_before: Index = 0  # the bytes of text before this line
    text_start: Index = 0
    text_stop: Index = 0
    kept: Index = 0  # the bytes in `rest`
    is_broken: cython.bint = False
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
                while not is_broken:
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
                        is_broken = True
                    elif byte == 0x5C and data[at] != 0x75:  # a backslash without u
                        byte = escapes[data[at]]
                        at += 1
                        is_broken = not byte
                    elif byte == 0x5C:
                        point: Index = 0
                        at -= 1
                        # It reads a run of \uXXXX at once, as that is how Python writes Chinese.
                        while data[at] == 0x5C and data[at + 1] == 0x75:
                            unit: Index = 0
                            for i in range(2, 6):
                                digit: Index = digits[data[at + i]]
                                if digit > 15:
                                    is_broken = True
                                    break
                                unit = unit << 4 | digit
                            if is_broken:
                                break
                            at += 6
                            if point or unit >> 11 == 0x1B:  # half of a surrogate pair
                                if unit >> 10 != (0x37 if point else 0x36):
                                    is_broken = True
                                    break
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
                        is_broken = is_broken or point != 0
                        continue
                    out[to] = byte
                    to += 1
                if is_broken:
                    at = start
                    while data[at] != 0x0A:
                        at += 1
                elif is_next and to > done:
                    text_start, text_stop = start, at - 1
                    texts += 1
                    done = to
                is_next = False
            elif byte == 0x0A:
                if is_broken or depth or keys != 1 or texts != 1:
                    done = to = done_before
                else:
                    for i in range(line_start, text_start):
                        rest[kept + i - line_start] = data[i]
                    kept += text_start - line_start
                    for i in range(text_stop, at):
                        rest[kept + i - text_stop] = data[i]
                    kept += at - text_stop
                    rest[kept - 1] = 0x2C
                line_ends[line], text_ends[line] = at, done
                line += 1
                line_start, done_before = at, done
                depth = keys = texts = 0
                is_broken = is_next = False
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
    return line, kept
