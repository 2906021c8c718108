# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# The annotations are C types, which Cython checks and mypy cannot read.
# mypy: ignore-errors
"""The loops of WordPiece and Unigram. words.py describes the model, and loops.py the rules."""

import cython

from trainshards.kernels.utf8 import Byte, Index, decoded

Int = cython.typedef(cython.longlong)
ByteOrSymbol = cython.fused_type(cython.uchar, cython.int)

# The kinds of symbol, as in words.py.
MARK = cython.declare(Int, 0)
LETTER = cython.declare(Int, 1)
SPACE = cython.declare(Int, 3)
MARK_POINT = cython.declare(Int, 0x2581)
LONGEST_CACHED = cython.declare(Index, 32)  # longer words seldom come again
# The trie's roots.
FIRSTS = cython.declare(Index, 1)
LATERS = cython.declare(Index, 2)


def look_up_characters(
    data: cython.const[Byte][::1],
    offsets: cython.const[Int][::1],
    forms: cython.const[cython.int][::1],
    is_new: Byte[::1],
    out: cython.int[::1],
    out_offsets: Int[::1],
    stretches: Int[:, ::1],
) -> int:
    """Writes the form of each character of UTF-8 to `out`, and counts the stretches that it finds.

    A stretch is a run of characters with negative forms, and one neighbour on each side. Its row
    gets its start and stop in `data`, and then those in `out`. Characters whose form is 0 are
    flagged in `is_new`, and make the result -1.
    """
    count: Index = 0
    found: Index = 0
    has_new: cython.bint = False
    with cython.nogil:
        for row in range(len(offsets) - 1):
            at: Index = offsets[row]
            stop: Index = offsets[row + 1]
            previous: Index = at  # where the character before this one starts
            covered: Index = at  # where the last stretch stops
            is_open: cython.bint = False
            while at < stop:
                start: Index = at
                point: Index = data[at]
                at += 1
                if point >= 0x80:
                    both: Index = decoded(point, data, at)
                    point, at = both >> 2, at + (both & 3)
                form: Int = forms[point]
                if form == 0:
                    is_new[point], has_new = 1, True
                elif form < 0 or is_open:
                    if covered <= previous:
                        stretches[found, 0] = previous
                        stretches[found, 2] = count - (previous < start)
                        found += 1
                    stretches[found - 1, 1], stretches[found - 1, 3] = at, count + 1
                    covered, is_open = at, form < 0
                out[count] = form
                count += 1
                previous = start
            out_offsets[row + 1] = count
    if has_new:
        return -1
    return found


def add_pieces(
    points: cython.const[cython.int][::1],
    offsets: cython.const[Int][::1],
    ids: cython.const[Int][::1],
    root: Index,
    trie: cython.int[:, ::1],
) -> None:
    """Puts each row of code points into the trie. An empty piece matches nothing."""
    at: Index
    with cython.nogil:
        for row in range(len(ids)):
            node: Index = root
            for at in range(offsets[row], offsets[row + 1]):
                child: Index = _slot(trie, node, points[at])
                if not trie[child, 0]:
                    trie[child, 0], trie[child, 1], trie[child, 3] = node, points[at], -1
                    trie[node, 2] |= _hint(points[at])
                node = child
            if node != root:
                trie[node, 3] = ids[row]


def mark_nodes(trie: cython.const[cython.int][:, ::1], marks: Byte[::1]) -> None:
    """Sets the bit at each node's hash in `marks`, whose length is a power of two."""
    with cython.nogil:
        for node in range(len(trie)):
            if trie[node, 0] > 0:
                bit: Index = _hash(trie[node, 0], trie[node, 1])
                marks[bit >> 3 & len(marks) - 1] |= 1 << (bit & 7)


def find_pieces(
    text: cython.const[ByteOrSymbol][::1],
    offsets: cython.const[Int][::1],
    trie: cython.const[cython.int][:, ::1],
    found: Int[:, ::1],
) -> int:
    """Finds the trie's pieces in each row, the longest first from left to right, and counts them.

    Each gets a row of `found`, with its start, its stop and its id.
    """
    count: Index = 0
    with cython.nogil:
        for row in range(len(offsets) - 1):
            at: Index = offsets[row]
            stop: Index = offsets[row + 1]
            while at < stop:
                start: Index = at
                node: Index = FIRSTS
                piece: Int = -1
                at += 1
                for i in range(start, stop):
                    node = _child(trie, node, text[i])
                    if not node:
                        break
                    if trie[node, 3] >= 0:
                        piece, at = trie[node, 3], i + 1
                if piece >= 0:
                    found[count, 0], found[count, 1], found[count, 2] = start, at, piece
                    count += 1
    return count


def encode_words(
    text: cython.const[cython.int][::1],
    offsets: cython.const[Int][::1],
    model: object,
    places: cython.int[::1],
    cache: cython.int[::1],
    path_scores: cython.double[::1],
    path_pieces: Int[::1],
    out: cython.int[::1],
    out_offsets: Int[::1],
) -> None:
    """Cuts each row of symbols into words, and writes their ids to `out`.

    The `path_` arrays are scratch space for Unigram. `places` and `cache` start as zeros, and last
    from call to call. `cache` gets an entry for each short word: its numbers of symbols and of ids,
    and then those. The first entry is an empty word's, whose second number is the space in use.
    `places`, whose length is a power of two, has the start of the last entry with each hash.
    """
    trie: cython.const[cython.int][:, ::1] = model.trie
    marks: cython.const[Byte][::1] = model.marks
    scores: cython.const[cython.double][::1] = model.scores
    unknown: Int = model.unknown
    longest: Index = model.longest
    count: Index = 0
    with cython.nogil:
        for row in range(len(offsets) - 1):
            end: Index = offsets[row]
            stop: Index = offsets[row + 1]
            while end < stop:
                kind: Int = text[end] & 3
                start: Index = end + (kind == MARK)  # every word is given a mark anyway
                slot: Index = text[end] >> 2
                end += 1
                if kind == SPACE:
                    continue
                if kind in (LETTER, MARK):
                    while end < stop and text[end] & 3 == LETTER:
                        slot = (slot * 263 + (text[end] >> 2)) & 0xFFFFFFF
                        end += 1
                slot &= len(places) - 1
                size: Index = end - start
                entry: Index = places[slot]
                if 0 < size <= LONGEST_CACHED and _is_cached(cache, entry, text, start, size):
                    for i in range(cache[entry + 1]):
                        out[count] = cache[entry + 2 + size + i]
                        count += 1
                    continue
                first: Index = count
                if len(scores):
                    _find_paths(
                        text, start, size, trie, marks, scores, unknown, path_scores, path_pieces
                    )
                    count = _follow_path(path_pieces, size + 1, unknown, out, count)
                else:
                    count = _wordpiece(text, start, end, trie, unknown, longest, out, count)
                if size <= LONGEST_CACHED:
                    places[slot] = _remember(places, cache, text, start, size, out, first, count)
            out_offsets[row + 1] = count


@cython.cfunc
@cython.inline
@cython.nogil
def _remember(
    places: cython.int[::1],
    cache: cython.int[::1],
    text: cython.const[cython.int][::1],
    start: Index,
    size: Index,
    ids: cython.int[::1],
    first: Index,
    last: Index,
) -> Int:
    """Adds a word with `ids[first:last]` to the cache, and gives its entry. A full one empties."""
    if cache[1] + 4 + size + last - first > len(cache):
        for i in range(len(places)):
            places[i] = 0
        cache[1] = 0
    entry: Index = 2 + cache[1]
    cache[entry], cache[entry + 1] = size, last - first
    for i in range(size):
        cache[entry + 2 + i] = text[start + i]
    for i in range(last - first):
        cache[entry + 2 + size + i] = ids[first + i]
    cache[1] = entry + size + last - first
    return entry


@cython.cfunc
@cython.inline
@cython.nogil
def _is_cached(
    cache: cython.int[::1],
    entry: Index,
    text: cython.const[cython.int][::1],
    start: Index,
    size: Index,
) -> cython.bint:
    """Whether an entry of the cache holds the `size` symbols from `start` on."""
    if cache[entry] != size:
        return False
    i: Index = 0
    while i < size and cache[entry + 2 + i] == text[start + i]:
        i += 1
    return i == size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash(node: Int, point: Int) -> Int:
    return (node * 0x4F1BBCDD + point * 0x61C88647) >> 7


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hint(point: Int) -> Int:
    """The bit by which a node tells that it may have a child for this code point."""
    return 1 << min(point & 31, 30)


@cython.cfunc
@cython.inline
@cython.nogil
def _slot(trie: cython.const[cython.int][:, ::1], node: Int, point: Int) -> Int:
    """The row that holds the child of `node` for a code point, or else the free row that would."""
    slot: Index = _hash(node, point) >> 2
    for _ in range(len(trie)):
        slot = (slot + 1) & (len(trie) - 1)
        if (trie[slot, 0] == node and trie[slot, 1] == point) or not trie[slot, 0]:
            return slot
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
def _child(trie: cython.const[cython.int][:, ::1], node: Index, point: Int) -> Int:
    """The node that follows `node` by this code point, or 0, at which no piece ends."""
    if not trie[node, 2] & _hint(point):
        return 0
    slot: Index = _slot(trie, node, point)
    return slot if trie[slot, 0] else 0


@cython.cfunc
@cython.inline
@cython.nogil
def _wordpiece(
    text: cython.const[cython.int][::1],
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
        node: Index = FIRSTS if at == start else LATERS
        piece: Int = -1
        for i in range(at, stop):
            node = _child(trie, node, text[i] >> 2)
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
@cython.inline
@cython.nogil
@cython.exceptval(-1)
def _find_paths(
    text: cython.const[cython.int][::1],
    start: Index,
    size: Index,
    trie: cython.const[cython.int][:, ::1],
    marks: cython.const[Byte][::1],
    scores: cython.const[cython.double][::1],
    unknown: Int,
    path_scores: cython.double[::1],
    path_pieces: Int[::1],
) -> cython.int:
    """Runs Viterbi's search for Unigram, with the sums and the ties of the tokenizers library.

    A word's symbols are the mark for its start, and then its `size` characters. For the
    best path over the first n symbols, `path_scores[n]` gets its score, and `path_pieces[n]`
    gets its last piece: the start in the upper 32 bits, and the id in the lower.
    """
    for i in range(size + 2):
        path_scores[i] = scores[0]
    path_scores[0] = 0.0
    for at in range(size + 1):
        before: cython.double = path_scores[at]
        node: Index = _slot(trie, FIRSTS, text[start + at - 1] >> 2 if at else MARK_POINT)
        piece: Int = trie[node, 3] if trie[node, 0] else -1
        # A symbol that is no piece by itself is the unknown token.
        own: cython.double = scores[piece + 1 if piece >= 0 else len(scores) - 1]
        piece = piece if piece >= 0 else unknown
        end: Index = at + 1
        while True:
            # A branch on the better path would often be mispredicted.
            is_better: Int = before + own > path_scores[end]
            last: Int = cython.cast(Int, at) << 32 | piece
            path_pieces[end] ^= (path_pieces[end] ^ last) * is_better
            path_scores[end] = max(before + own, path_scores[end])
            if end > size:
                break
            point: Int = text[start + end - 1] >> 2
            bit: Index = _hash(node, point)
            has_hint: Int = (trie[node, 2] & _hint(point)) != 0
            if not (marks[bit >> 3 & len(marks) - 1] >> (bit & 7)) & has_hint:
                break
            node = _slot(trie, node, point)
            if not trie[node, 0]:
                break
            piece = trie[node, 3]
            own = scores[piece + 1]
            end += 1
    return 0  # a void function would have to take the GIL to report an error


@cython.cfunc
@cython.inline
@cython.nogil
def _follow_path(
    path_pieces: Int[::1], end: Index, unknown: Int, out: cython.int[::1], first: Index
) -> Int:
    """Writes the ids of the best path to `end` to `out[first:]`, and gives their end."""
    count: Index = first
    while end > 0:
        piece: Int = path_pieces[end] & 0x7FFFFFFF
        # A run of unknown characters is one token.
        if piece != unknown or count == first or out[count - 1] != unknown:
            out[count] = piece
            count += 1
        end = path_pieces[end] >> 32
    for i in range((count - first) // 2):  # the path was followed backwards
        out[first + i], out[count - 1 - i] = out[count - 1 - i], out[first + i]
    return count
