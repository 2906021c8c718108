/* Protobuf's varints: seven bits to a byte, lowest first, and the top bit says that more follow. */

#include "common.h"

enum { LONGEST = 10 };

INLINE i64 encode_as(i64 kind, const u8 *values, i64 count, const i64 *offsets, i64 rows, u8 *out,
                     i64 out_size, i64 *out_offsets) {
    i64 widest = kind < 0 ? LONGEST : (8 * kind + 6) / 7, used = 0;
    out_offsets[0] = 0;
    for (i64 row = 0; row < rows; row++) {
        i64 start = offsets[row], stop = offsets[row + 1];
        if (!is_range(start, stop, count) || widest * (stop - start) + 4 > out_size - used)
            return INVALID;
        for (i64 index = start; index < stop; index++) {
            u64 value = (u64)load(values, index, kind);
            if (value < 1 << 21) { /* token ids, without a branch on their size */
                uint32_t second = value >= 1 << 7, third = value >= 1 << 14;
                uint32_t word = (uint32_t)((value & 0x7F) | (value << 1 & 0x7F00) |
                                           (value << 2 & 0x7F0000)) | second << 7 | third << 15;
                memcpy(out + used, &word, 4);
                used += 1 + second + third;
                continue;
            }
            for (; value > 0x7F; value >>= 7) out[used++] = (u8)(value | 0x80);
            out[used++] = (u8)value;
        }
        out_offsets[row + 1] = used;
    }
    return used;
}

i64 encode_varints(const u8 *values, i64 values_size, i64 kind, const i64 *offsets,
                   i64 offsets_size, u8 *out, i64 out_size, i64 *out_offsets,
                   i64 out_offsets_size) {
    if (offsets_size < 8 || out_offsets_size < offsets_size) return INVALID;
    RETURN_FOR_KIND(kind, encode_as(KIND, values, values_size / width_of(KIND), offsets,
                                    offsets_size / 8 - 1, out, out_size, out_offsets))
}

/* Each byte updates the number that it belongs to, so no branch depends on a number's size. */
INLINE i64 decode_as(i64 width, const u8 *data, i64 data_size, const i64 *offsets, i64 rows,
                     u8 *out, i64 room, i64 *out_offsets, u8 *is_too_long) {
    i64 count = 0;
    u64 all_bits = 0;
    out_offsets[0] = 0;
    for (i64 row = 0; row < rows; row++) {
        i64 start = offsets[row], stop = offsets[row + 1];
        if (!is_range(start, stop, data_size) || stop - start > room - count) return INVALID;
        u64 value = 0, shift = 0, longest = 0;
        for (i64 at = start; at < stop; at++) {
            u64 byte = data[at], goes_on = -(byte >> 7);
            value |= shift < 64 ? (byte & 0x7F) << shift : 0;
            longest = shift > longest ? shift : longest;
            all_bits |= value;
            memcpy(out + count * width, &value, (size_t)width);
            count += (i64)(1 + goes_on);
            value &= goes_on;
            shift = (shift + 7) & goes_on;
        }
        is_too_long[row] = longest >= 7 * LONGEST;
        out_offsets[row + 1] = count;
    }
    return width < 8 && all_bits >> 8 * (width % 8) ? TOO_NARROW : count;
}

/* Fills `out` with unsigned integers of `width` bytes, which is 2 or 8. */
i64 decode_varints(const u8 *data, i64 data_size, const i64 *offsets, i64 offsets_size, u8 *out,
                   i64 out_size, i64 width, i64 *out_offsets, i64 out_offsets_size,
                   u8 *is_too_long, i64 flags_size) {
    i64 rows = offsets_size / 8 - 1;
    if (rows < 0 || out_offsets_size < offsets_size || flags_size < rows) return INVALID;
    if (width == 2)
        return decode_as(2, data, data_size, offsets, rows, out, out_size / 2, out_offsets,
                         is_too_long);
    if (width == 8)
        return decode_as(8, data, data_size, offsets, rows, out, out_size / 8, out_offsets,
                         is_too_long);
    return INVALID;
}
