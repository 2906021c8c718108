/* Records that follow their size, as in MindRecord and TFRecord, and their checksums. */

#include "common.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

/* Each record is a u64 size, that many bytes, and `extra` more. Gives the number of bounds. */
i64 record_bounds(const u8 *data, i64 data_size, i64 start, i64 stop, i64 extra, i64 *bounds,
                  i64 bounds_size) {
    if (!is_range(start, stop, data_size) || !is_range(0, extra, 64) || bounds_size < 8)
        return INVALID;
    i64 count = 1;
    bounds[0] = start;
    while (count < bounds_size / 8 && stop - start >= 8 + extra) {
        u64 size = (u64)load(data + start, 0, -8);
        if (size > (u64)(stop - start - 8 - extra)) break;
        bounds[count++] = start += 8 + extra + (i64)size;
    }
    return count;
}

#if defined(__x86_64__)
__attribute__((target("sse4.2"))) static uint32_t crc_by_instruction(const u8 *at, i64 size) {
    u64 crc = 0xFFFFFFFF;
    for (; size >= 8; size -= 8, at += 8) crc = _mm_crc32_u64(crc, (u64)load(at, 0, -8));
    for (; size > 0; size--) crc = _mm_crc32_u8((uint32_t)crc, *at++);
    return ~(uint32_t)crc;
}
#endif

/* Table t has the effect of a byte that lies t places before the end of eight. */
static void fill_tables(uint32_t tables[8][256]) {
    for (int t = 0; t < 8; t++)
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t crc = t ? tables[t - 1][byte] : byte;
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0x82F63B78 & -(crc & 1));
            tables[t][byte] = crc;
        }
}

static uint32_t crc_by_tables(uint32_t tables[8][256], const u8 *at, i64 size) {
    uint32_t crc = 0xFFFFFFFF;
    for (; size >= 8; size -= 8, at += 8) {
        u64 word = (u64)load(at, 0, -8) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= tables[7 - i][word >> 8 * i & 255];
    }
    for (; size > 0; size--) crc = crc >> 8 ^ tables[0][(crc ^ *at++) & 255];
    return ~crc;
}

/* The CRC-32C of each range. `portably` lets a test reach the tables on any machine. */
i64 range_crcs(const u8 *data, i64 data_size, const i64 *starts, i64 starts_size, const i64 *stops,
               i64 stops_size, uint32_t *out, i64 out_size, i64 portably) {
    i64 count = starts_size / 8;
    if (stops_size != starts_size || out_size / 4 < count) return INVALID;
    for (i64 i = 0; i < count; i++)
        if (!is_range(starts[i], stops[i], data_size)) return INVALID;
#if defined(__x86_64__)
    if (!portably && __builtin_cpu_supports("sse4.2")) {
        for (i64 i = 0; i < count; i++)
            out[i] = crc_by_instruction(data + starts[i], stops[i] - starts[i]);
        return count;
    }
#else
    (void)portably;
#endif
    uint32_t tables[8][256];
    fill_tables(tables);
    for (i64 i = 0; i < count; i++)
        out[i] = crc_by_tables(tables, data + starts[i], stops[i] - starts[i]);
    return count;
}
