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

A file of loops may import a part, such as utf8.py, which is then compiled into it. So it must not
define a name that the part does, and each part may reach it only once.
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
                if index + 4 <= stop:  # masks and padding take one byte for each value
                    a: Int = values[index]
                    b: Int = values[index + 1]
                    c: Int = values[index + 2]
                    d: Int = values[index + 3]
                    if not (a | b | c | d) >> 7:
                        words[at], out[codes_at] = a | b << 8 | c << 16 | d << 24, 0
                        at += 4
                        index += 4
                        continue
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


# Protobuf's length-delimited fields: a tag of one byte, a varint for the size, and the payload.


@cython.cfunc
@cython.inline
@cython.nogil
def _payload(data: cython.const[Byte][::1], at: Int, stop: Int) -> Int:
    """Gives 8 times the payload's size, plus the bytes before it, or 0 if it ends past `stop`."""
    size: Int = 0
    i: Int
    for i in range(min(4, stop - at - 1)):
        byte: Int = data[at + 1 + i]
        size |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return size << 3 | i + 2 if at + i + 2 + size <= stop else 0
    return 0


def delimited_fields(
    data: cython.const[Byte][::1],
    places: cython.const[Int][::1],
    stops: cython.const[Int][::1],
    out: Int[:, ::1],
) -> None:
    """Fills the rows of `out` with the tag, start and stop of the field at each place."""
    with cython.nogil:
        for n in range(len(places)):
            found: Int = _payload(data, places[n], stops[n])
            out[0, n] = data[places[n]] if found else 0
            out[1, n] = places[n] + (found & 7)
            out[2, n] = out[1, n] + (found >> 3)


def repeated_fields(
    data: cython.const[Byte][::1],
    starts: cython.const[Int][::1],
    stops: cython.const[Int][::1],
    out: Int[:, ::1],
    is_other: Byte[::1],
) -> int:
    """Fills the rows of `out` with the message, start and stop of each field 1, and counts them.

    It flags and leaves out each message that holds anything else. If `out` is too short, what it
    holds is of no use, but the count still is.
    """
    count: Index = 0
    with cython.nogil:
        for n in range(len(starts)):
            at: Int = starts[n]
            count_before: Index = count
            while at < stops[n]:
                found: Int = _payload(data, at, stops[n])
                if not found or data[at] != 0x0A:
                    is_other[n], count = 1, count_before
                    break
                start: Int = at + (found & 7)
                at = start + (found >> 3)
                if count < out.shape[1]:
                    out[0, count], out[1, count], out[2, count] = n, start, at
                count += 1
    return count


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
