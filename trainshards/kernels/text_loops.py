# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loop that finds and hashes the words of texts. The rules at the top of loops.py hold here."""

import cython

from trainshards.kernels.utf8 import Byte, Index, decoded

Int = cython.typedef(cython.longlong)
Hash = cython.typedef(cython.ulonglong)

ALL_BITS = cython.declare(Hash, 0xFFFFFFFFFFFFFFFF)  # makes Python wrap around as C does


def hash_words(
    data: cython.const[Byte][::1],
    offsets: cython.const[Int][::1],
    first: Index,
    symbols: cython.const[Hash][::1],
    factors: cython.const[cython.uint][::1],
    out: Hash[::1],
    out_offsets: Int[::1],
) -> tuple[int, int]:
    """Hashes the words of each row of UTF-8, from the row `first` on.

    `symbols` and `factors` have a number for each code point, as `text.py` says. It stops at the
    first that has none yet, and returns its row and the code point. At the end that point is -1.
    """
    unknown: Int = -1
    row: Index = first
    with cython.nogil:
        for row in range(first, len(offsets) - 1):
            at: Index = offsets[row]
            stop: Index = offsets[row + 1]
            count: Index = out_offsets[row]
            word: Hash = 0
            while at < stop:
                point: Index = data[at]
                at += 1
                if point >= 0x80:
                    both: Index = decoded(point, data, at)
                    point, at = both >> 2, at + (both & 3)
                    symbol: Hash = symbols[point]
                    if factors[point]:  # it stands for several letters
                        word = word * factors[point] + symbol & ALL_BITS
                        continue
                    if symbol == 2:  # it is ignored
                        continue
                    if symbol == 4:
                        unknown = point
                        break
                    if symbol and not symbol & 1:  # it is a word by itself
                        out[count] = word
                        count += word != 0
                        out[count] = symbol
                        count += 1
                        word = 0
                        continue
                # A branch here would be mispredicted at every word, so the store always happens.
                symbol = symbols[point]
                goes_on: Hash = symbol & 1
                out[count] = word
                count += (word != 0) & (goes_on ^ 1)
                word = (word * 5 + symbol) & -goes_on & ALL_BITS
            if unknown >= 0:
                break
            out[count] = word
            out_offsets[row + 1] = count + (word != 0)
    return row, unknown
