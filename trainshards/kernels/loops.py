# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# The annotations are C types, which Cython checks and mypy cannot read.
# mypy: ignore-errors
"""The loops that no library runs fast enough, as plain Python that Cython compiles.

Where the package was installed without a C compiler, this very file runs. So a loop must mean the
same in both forms: no integer may outgrow 64 bits, and no `Index` may be negative.

A loop fills arrays that its caller allocated. Every index is checked, in the compiled form too, so
damaged input raises IndexError at worst. An argument called `words` is `library.words_of` an array
of bytes, which loads or stores eight of them in one step.
"""

import cython

Int = cython.typedef(cython.longlong)
Index = cython.typedef(cython.size_t)  # it has no sign, so one comparison checks it
Byte = cython.typedef(cython.uchar)
AnyInt = cython.fused_type(cython.uchar, cython.ushort, cython.int, cython.longlong)


# MindRecord's packed integers. packing.py describes the bytes.


def pack_rows(
    values: cython.const[AnyInt][::1],
    offsets: cython.const[Int][::1],
    is_size_big_endian: cython.bint,
    out: Byte[::1],
    words: Int[:],
    out_offsets: Int[::1],
) -> None:
    """Packs each row into `out`, after its size in bytes. `out` needs eight bytes to spare."""
    with cython.nogil:
        for row in range(len(offsets) - 1):
            index: Index = offsets[row]
            stop: Index = offsets[row + 1]
            count: Index = stop - index
            start: Index = out_offsets[row] + 8
            at: Index = start + 4 + (count + 3) // 4
            for codes_at in range(start + 4, at):
                codes: Int = 0
                for _ in range(4):
                    codes <<= 2
                    if index < stop:
                        value: Int = values[index]
                        bits: Int = value ^ (value >> 63)  # without the sign
                        code: Int = (bits > 0x7F) + (bits > 0x7FFF) + (bits > 0x7FFFFFFF)
                        # Storing eight bytes spares a branch. The next value overwrites the rest.
                        words[at] = value
                        at += 1 << code
                        codes |= code
                        index += 1
                out[codes_at] = codes
            for i in range(4):
                out[start + 3 - i] = count >> 8 * i & 0xFF
            for i in range(8):
                place: Index = 7 - i if is_size_big_endian else i
                out[start - 8 + place] = (at - start) >> 8 * i & 0xFF
            out_offsets[row + 1] = at


def unpack_rows(
    data: cython.const[Byte][::1],
    words: cython.const[Int][:],
    starts: cython.const[Int][::1],
    sizes: cython.const[Int][::1],
    offsets: cython.const[Int][::1],
    out: AnyInt[::1],
    is_out_wide: cython.bint,
) -> None:
    """Unpacks the row at `starts[i]` to `out[offsets[i]:offsets[i + 1]]`.

    Raises IndexError unless a row fills its size exactly. Raises OverflowError at a value of 8
    bytes, unless `out` is wide.
    """
    with cython.nogil:
        for row in range(len(starts)):
            index: Index = offsets[row]
            count: Index = offsets[row + 1] - index
            first_codes: Index = starts[row] + 4
            last_codes: Index = first_codes + count // 4
            # The word at `at` ends with the value just passed, so a shift gives that with its sign.
            at: Index = first_codes + (count + 3) // 4 - 8
            for codes_at in range(first_codes, last_codes):
                codes: Index = data[codes_at]
                if codes & codes >> 1 & 0b01010101 and not is_out_wide:
                    raise OverflowError
                for i in range(4):
                    width: Int = 1 << (codes >> 6 - 2 * i & 3)
                    at += width
                    out[index] = words[at] >> 64 - 8 * width
                    index += 1
            # The last few values have their own loop, so that the one above needs no test for them.
            for i in range(count % 4):
                width = 1 << (data[last_codes] >> 6 - 2 * i & 3)
                if width == 8 and not is_out_wide:
                    raise OverflowError
                at += width
                out[index + i] = words[at] >> 64 - 8 * width
            if at + 8 != starts[row] + sizes[row]:
                raise IndexError


# Protobuf's varints: seven bits to a byte, lowest first. The top bit says that more bytes follow.

LOW_57_BITS = cython.declare(Int, 0x01FFFFFFFFFFFFFF)


def encode_varints(
    values: cython.const[AnyInt][::1],
    offsets: cython.const[Int][::1],
    words: Int[:],
    out_offsets: Int[::1],
) -> None:
    """Writes the varints of each row to `words`, whose bytes need eight to spare."""
    at: Index = 0
    index: Index
    with cython.nogil:
        for row in range(len(offsets) - 1):
            for index in range(offsets[row], offsets[row + 1]):
                value: Int = values[index]
                while not 0 <= value < 0x200000:
                    words[at] = value & 0x7F | 0x80
                    value = value >> 7 & LOW_57_BITS  # shifts in zeros, and not the sign
                    at += 1
                # Up to three bytes remain. A branch on their number would often be mispredicted.
                has_second: Int = value > 0x7F
                has_third: Int = value > 0x3FFF
                groups: Int = value & 0x7F | value << 1 & 0x7F00 | value << 2 & 0x7F0000
                words[at] = groups | has_second << 7 | has_third << 15
                at += 1 + has_second + has_third
            out_offsets[row + 1] = at


def decode_varints(
    data: cython.const[Byte][::1],
    offsets: cython.const[Int][::1],
    out: AnyInt[::1],
    is_out_wide: cython.bint,
    out_offsets: Int[::1],
    is_too_long: Byte[::1],
) -> None:
    """Decodes each row's varints into `out`, and flags the rows with one of over ten bytes.

    Raises OverflowError at a value beyond 16 bits, unless `out` is wide.
    """
    count: Index = 0
    at: Index
    with cython.nogil:
        for row in range(len(offsets) - 1):
            value: Int = 0
            shift: Int = 0
            for at in range(offsets[row], offsets[row + 1]):
                byte: Int = data[at]
                if shift < 63:
                    value |= (byte & 0x7F) << shift
                elif shift == 63:  # the tenth byte holds only the sign
                    value |= -(byte & 1) << 63
                else:
                    is_too_long[row] = 1
                if value >> 16 and not is_out_wide:
                    raise OverflowError
                # Every byte stores the value so far, so that no branch depends on a varint's size.
                out[count] = value
                goes_on: Int = -(byte >> 7)  # all ones or all zeros
                count += 1 + goes_on
                value &= goes_on
                shift = (shift + 7) & goes_on
            out_offsets[row + 1] = count


# Records that follow their size.


def walk_records(
    data: cython.const[Byte][::1], at: Int, stop: Int, extra: Int, ends: Int[::1]
) -> int:
    """Fills `ends` with the ends of the whole records from `at` to `stop`, and counts them."""
    count: Int = 0
    with cython.nogil:
        # A size with its last byte set is beyond any file, and might not fit a signed integer.
        while count < len(ends) and at + 8 + extra <= stop and data[at + 7] == 0:
            size: Int = 0
            for i in range(7):
                size = size << 8 | data[at + 6 - i]
            at += 8 + size + extra
            if at <= stop:
                ends[count] = at
                count += 1
    return count


# Pickled lists of integers. The opcodes have the names that `pickletools` gives them.

PROTO = cython.declare(Int, 0x80)
FRAME = cython.declare(Int, 0x95)
MEMOIZE = cython.declare(Int, 0x94)
BINPUT = cython.declare(Int, ord("q"))
EMPTY_LIST = cython.declare(Int, ord("]"))
MARK = cython.declare(Int, ord("("))
BININT = cython.declare(Int, ord("J"))
BININT1 = cython.declare(Int, ord("K"))
BININT2 = cython.declare(Int, ord("M"))
APPEND = cython.declare(Int, ord("a"))
APPENDS = cython.declare(Int, ord("e"))
TUPLE1 = cython.declare(Int, 0x85)
STOP = cython.declare(Int, ord("."))


def unpickle_rows(
    data: cython.const[Byte][::1],
    offsets: cython.const[Int][::1],
    out: cython.int[::1],
    out_offsets: Int[::1],
) -> None:
    """Reads each pickle's integers into `out`. Raises ValueError unless all are lists of them."""
    with cython.nogil:
        for row in range(len(offsets) - 1):
            count: Index = out_offsets[row]
            out_offsets[row + 1] = _unpickle_list(data, offsets[row], offsets[row + 1], out, count)


@cython.cfunc
@cython.nogil
def _unpickle_list(
    data: cython.const[Byte][::1], at: Index, stop: Index, out: cython.int[::1], count: Index
) -> Int:
    """Reads `[...]` or `([...],)`, in protocols 2 to 5, to `out[count:]`. Gives the new count."""
    inside: Int = PROTO  # the opcode that began the present part of the pickle
    appended: Index = count  # the integers after this many still wait on pickle's stack
    if data[at] != PROTO:
        raise ValueError
    at += 2
    while at < stop:
        opcode: Int = data[at]
        at += 1
        has_two_bytes: Index = opcode == BININT2
        if has_two_bytes + (opcode == BININT1):  # one branch, since ids mix the two at random
            out[count] = data[at] | data[at + 1] * has_two_bytes << 8
            at += 1 + has_two_bytes
            count += 1
        elif opcode == BININT:
            top: Int = (data[at + 3] ^ 0x80) - 0x80  # with its sign
            out[count] = top << 24 | data[at + 2] << 16 | data[at + 1] << 8 | data[at]
            at += 4
            count += 1
        elif opcode == FRAME:
            at += 8
        elif (opcode == APPENDS and inside == MARK) or (
            opcode == APPEND and inside == EMPTY_LIST and count == appended + 1
        ):
            inside, appended = EMPTY_LIST, count
        elif count != appended or inside == MARK:
            break
        elif (opcode == EMPTY_LIST and inside == PROTO) or (
            opcode in (MARK, TUPLE1) and inside == EMPTY_LIST
        ):
            inside = opcode
        elif opcode in (MEMOIZE, BINPUT) and inside != PROTO:
            at += opcode == BINPUT
        elif opcode == STOP and inside != PROTO:
            return count
        else:
            break
    raise ValueError


# WordPiece and Unigram for ASCII. words.py describes the model and its trie.


def encode_words(
    text: cython.const[Byte][::1],
    starts: cython.const[Int][::1],
    stops: cython.const[Int][::1],
    model: object,
    cache: Int[:, ::1],
    path_scores: cython.double[::1],
    path_pieces: cython.int[:, ::1],
    out: cython.int[::1],
    out_offsets: Int[::1],
) -> None:
    """Cuts each range of normalized text into words, and writes their ids to `out`.

    `cache` and the `path_` arrays are scratch space for Unigram. `cache` starts as zeros, and its
    length is a power of two. Each row holds the last word with that hash: its start and size in
    `text`, and the start and stop of its ids in `out`.
    """
    is_letter: cython.const[Byte][::1] = model.is_letter
    is_space: cython.const[Byte][::1] = model.is_space
    trie: cython.const[cython.int][:, ::1] = model.trie
    scores: cython.const[cython.double][::1] = model.scores
    unknown: Int = model.unknown
    longest: Index = model.longest
    count: Index = 0
    with cython.nogil:
        for row in range(len(starts)):
            end: Index = starts[row]
            stop: Index = stops[row]
            while end < stop:
                start: Index = end
                end += 1
                if is_space[text[start]]:
                    continue
                slot: Index = text[start]
                if is_letter[text[start]]:
                    while end < stop and is_letter[text[end]]:
                        slot = (slot * 263 + text[end]) & (len(cache) - 1)
                        end += 1
                if not len(scores):
                    count = _wordpiece(text, start, end, trie, unknown, longest, out, count)
                    continue
                size: Index = end - start
                seen_size: Index = cache[slot, 1]
                first: Index = count
                if seen_size == size and _is_same(text, cache[slot, 0], start, size):
                    for i in range(cache[slot, 2], cache[slot, 3]):
                        out[count] = out[i]
                        count += 1
                else:
                    _find_paths(text, start, size, trie, scores, unknown, path_scores, path_pieces)
                    count = _follow_path(path_pieces, size + 1, unknown, out, count)
                cache[slot, 0], cache[slot, 1] = start, size
                cache[slot, 2], cache[slot, 3] = first, count
            out_offsets[row + 1] = count


@cython.cfunc
@cython.nogil
def _is_same(text: cython.const[Byte][::1], one: Index, other: Index, size: Index) -> cython.bint:
    """Whether the `size` bytes at two places are equal."""
    i: Index = 0
    while i < size and text[one + i] == text[other + i]:
        i += 1
    return i == size


@cython.cfunc
@cython.inline
@cython.nogil
def _child(trie: cython.const[cython.int][:, ::1], node: Index, symbol: Int) -> Int:
    """The node that follows `node` by this symbol. If none does it is 0, which is a root."""
    if trie[node, 0] <= symbol < trie[node, 1]:
        return trie[node, 2] + symbol
    return 0


@cython.cfunc
@cython.nogil
def _wordpiece(
    text: cython.const[Byte][::1],
    start: Index,
    stop: Index,
    trie: cython.const[cython.int][:, ::1],
    unknown: Int,
    longest: Index,
    out: cython.int[::1],
    first: Index,
) -> Int:
    """Writes a word's ids to `out[first:]`, with the longest piece at each place. Gives their end.

    A word that is too long, or has a part that no piece matches, is one unknown token.
    """
    count: Index = first
    at: Index = start
    while at < stop and stop - start <= longest:
        node: Index = 0 if at == start else 1
        piece: Int = -1
        for i in range(at, stop):
            node = _child(trie, node, text[i])
            if not node:
                break
            if trie[node, 3] >= 0:
                piece, at = trie[node, 3], i + 1
        if piece < 0:
            break
        out[count] = piece
        count += 1
    if at == stop:
        return count
    out[first] = unknown
    return first + 1


@cython.cfunc
@cython.nogil
@cython.exceptval(-1)
def _find_paths(
    text: cython.const[Byte][::1],
    start: Index,
    size: Index,
    trie: cython.const[cython.int][:, ::1],
    scores: cython.const[cython.double][::1],
    unknown: Int,
    path_scores: cython.double[::1],
    path_pieces: cython.int[:, ::1],
) -> cython.int:
    """Runs Viterbi's search for Unigram, with the sums and the ties of the tokenizers library.

    A word's symbols are the mark for its start, which is 0, and then its `size` characters. For
    the best path over the first n symbols, `path_scores[n]` gets its score, and `path_pieces[n]`
    gets the id and the start of its last piece.
    """
    path_scores[0] = 0.0
    for end in range(size + 2):
        path_pieces[end, 0] = -1
    for at in range(size + 1):
        node: Index = 0
        for i in range(at, size + 1):
            node = _child(trie, node, text[start + i - 1] if i else 0)
            piece: Int = trie[node, 3]
            if piece >= 0 or i == at:  # a symbol that is no piece by itself is the unknown token
                own: cython.double = scores[piece] if piece >= 0 else scores[len(scores) - 1]
                if path_pieces[i + 1, 0] < 0 or path_scores[at] + own > path_scores[i + 1]:
                    path_scores[i + 1] = path_scores[at] + own
                    path_pieces[i + 1, 0] = piece if piece >= 0 else unknown
                    path_pieces[i + 1, 1] = at
            if not node:
                break
    return 0  # a void function would have to take the GIL to report an error


@cython.cfunc
@cython.nogil
def _follow_path(
    path_pieces: cython.int[:, ::1], end: Index, unknown: Int, out: cython.int[::1], first: Index
) -> Int:
    """Writes the ids of the best path to `end` to `out[first:]`, and gives their end."""
    count: Index = first
    while end > 0:
        piece: Int = path_pieces[end, 0]
        # A run of unknown characters is one token.
        if piece != unknown or count == first or out[count - 1] != unknown:
            out[count] = piece
            count += 1
        end = path_pieces[end, 1]
    for i in range((count - first) // 2):  # the path was followed backwards
        out[first + i], out[count - 1 - i] = out[count - 1 - i], out[first + i]
    return count
