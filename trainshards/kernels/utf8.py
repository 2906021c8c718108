# mypy: ignore-errors
"""Decodes UTF-8, as a part of each file of loops that reads text. loops.py has the rules."""

import cython

Index = cython.typedef(cython.size_t)
Byte = cython.typedef(cython.uchar)


@cython.cfunc
@cython.inline
@cython.nogil
def decoded(lead: Index, data: cython.const[Byte][::1], at: Index) -> Index:
    """Decodes a character that is not ASCII, from its first byte and the others at `data[at:]`.

    Gives four times its code point, plus the number of those other bytes. A tuple would need the
    GIL for its errors, and working that number out apart slows the caller's loop by a third.
    """
    if lead < 0xE0:
        return ((lead & 0x1F) << 6 | data[at] & 0x3F) << 2 | 1
    middle: Index = (data[at] & 0x3F) << 6 | data[at + 1] & 0x3F
    if lead < 0xF0:
        return ((lead & 0x0F) << 12 | middle) << 2 | 2
    return ((lead & 0x07) << 18 | middle << 6 | data[at + 2] & 0x3F) << 2 | 3
