/* Takes one text from each of some JSON Lines. It checks all of a line, and gives up on any doubt. */

#include "common.h"

enum { DEEPEST = 32, LONGEST_NUMBER = 64, SPARE = 8 };

/* `out` is never further on than `at`, and has SPARE more bytes than the input. */
typedef struct {
    const u8 *at, *end;
    u8 *out;
} Cursor;

INLINE int takes(Cursor *cursor, u8 byte) {
    if (cursor->at == cursor->end || *cursor->at != byte) return 0;
    cursor->at++;
    return 1;
}

INLINE void pass_spaces(Cursor *cursor) {
    while (takes(cursor, ' ') || takes(cursor, '\t')) continue;
}

INLINE int takes_mark(Cursor *cursor, u8 mark) {
    pass_spaces(cursor);
    int found = takes(cursor, mark);
    pass_spaces(cursor);
    return found;
}

/* The lowest bit that is set marks the first quote, backslash, control or non-ASCII byte. */
INLINE u64 unusual_bytes(u64 eight) {
    const u64 ones = 0x0101010101010101;
    u64 quotes = (eight ^ ones * '"') - ones, slashes = (eight ^ ones * '\\') - ones;
    return (quotes | slashes | (eight - ones * ' ') | eight) & ones * 0x80;
}

/* The number in an escape such as \u00e9, or INVALID. */
static i64 code_unit(const u8 *at, const u8 *end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return INVALID;
    i64 unit = 0;
    for (int place = 2; place < 6; place++) {
        u8 digit = at[place] - '0', letter = (at[place] | 0x20) - 'a';
        if (digit > 9 && letter > 5) return INVALID;
        unit = 16 * unit + (digit <= 9 ? digit : 10 + letter);
    }
    return unit;
}

INLINE u8 *put_utf8(u8 *out, i64 code) {
    static const u8 leads[] = {0, 0xC0, 0xE0, 0xF0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = leads[more] | code >> 6 * more;
    while (more--) *out++ = 0x80 | (code >> 6 * more & 0x3F);
    return out;
}

/* The bytes of the character that starts with a byte above 127, or 0 if it is not UTF-8. */
INLINE int character_size(const u8 *at, const u8 *end) {
    u8 lead = at[0], least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    u8 most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int size = 2 + (lead >= 0xE0) + (lead >= 0xF0);
    if (lead < 0xC2 || lead > 0xF4 || end - at < size || at[1] < least || at[1] > most) return 0;
    for (int place = 2; place < size; place++)
        if ((at[place] & 0xC0) != 0x80) return 0;
    return size;
}

/* Decodes a string at `out`, which stays where it is. Gives its size, or INVALID. */
static i64 read_string(Cursor *cursor) {
    static const u8 escapes[256] = {
        ['"'] = '"', ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
        ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t',
    };
    if (!takes(cursor, '"')) return INVALID;
    const u8 *at = cursor->at, *end = cursor->end;
    u8 *out = cursor->out;
    while (at < end) {
        if (end - at >= 8) {
            u64 unusual = unusual_bytes(load(at, 0, 8));
            memcpy(out, at, 8);
            if (!unusual) {
                at += 8, out += 8;
                continue;
            }
            int usual = __builtin_ctzll(unusual) / 8;
            at += usual, out += usual;
        }
        if (*at == '\\' && end - at >= 2 && escapes[at[1]]) {
            *out++ = escapes[at[1]];
            at += 2;
        } else if (*at == '\\') {
            i64 code = code_unit(at, end);
            if (code < 0 || code >> 10 == 0xDC00 >> 10) return INVALID;
            at += 6;
            if (code >> 10 == 0xD800 >> 10) {
                i64 low = code_unit(at, end);
                if (low >> 10 != 0xDC00 >> 10) return INVALID;
                code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
                at += 6;
            }
            out = put_utf8(out, code);
        } else if (*at == '"') {
            cursor->at = at + 1;
            return out - cursor->out;
        } else {
            int size = *at < 0x80 ? *at >= ' ' : character_size(at, end);
            if (!size) return INVALID;
            while (size--) *out++ = *at++;
        }
    }
    return INVALID;
}

INLINE int pass_digits(Cursor *cursor) {
    const u8 *start = cursor->at;
    while (cursor->at < cursor->end && (u8)(*cursor->at - '0') <= 9) cursor->at++;
    return cursor->at > start;
}

static int pass_number(Cursor *cursor) {
    const u8 *start = cursor->at;
    takes(cursor, '-');
    if (!takes(cursor, '0') && !pass_digits(cursor)) return 0;
    if (takes(cursor, '.') && !pass_digits(cursor)) return 0;
    if (takes(cursor, 'e') || takes(cursor, 'E')) {
        if (!takes(cursor, '+')) takes(cursor, '-');
        if (!pass_digits(cursor)) return 0;
    }
    return cursor->at - start <= LONGEST_NUMBER;
}

INLINE int pass_word(Cursor *cursor, const char *word) {
    i64 size = strlen(word);
    if (cursor->end - cursor->at < size || memcmp(cursor->at, word, size)) return 0;
    cursor->at += size;
    return 1;
}

static int pass_value(Cursor *cursor, int depth) {
    if (cursor->at == cursor->end || depth > DEEPEST) return 0;
    u8 first = *cursor->at, last = first == '{' ? '}' : ']';
    if (first == '"') return read_string(cursor) >= 0;
    if (first != '{' && first != '[')
        return pass_word(cursor, "null") || pass_word(cursor, "true") ||
               pass_word(cursor, "false") || pass_number(cursor);
    cursor->at++;
    if (takes_mark(cursor, last)) return 1;
    do {
        if (first == '{' && !(read_string(cursor) >= 0 && takes_mark(cursor, ':'))) return 0;
        if (!pass_value(cursor, depth + 1)) return 0;
    } while (takes_mark(cursor, ','));
    return takes_mark(cursor, last);
}

/* Each of the names is its size in one byte, and then its bytes. Gives the key's rank, or INVALID. */
static i64 rank_of(const u8 *key, i64 key_size, const u8 *names, i64 size) {
    for (i64 at = 0, rank = 0; at < size && names[at] < size - at; at += 1 + names[at], rank++)
        if (names[at] == key_size && !memcmp(names + at + 1, key, key_size)) return rank;
    return INVALID;
}

/* The first name is that of the text, then come those of `id_count` ids, the preferred first, and
 * then those that no line may have. For each line, `found` gets its size, the end of its text in
 * `out`, and the bounds of its id in `data`. Gives the number of lines, or INVALID. */
i64 json_texts(const u8 *data, i64 size, const u8 *names, i64 names_size, i64 id_count, u8 *out,
               i64 out_size, i64 *found, i64 found_size) {
    if (out_size - SPARE < size) return INVALID;
    Cursor cursor = {data, data + size, out};
    i64 count = 0;
    for (; cursor.at < cursor.end; count++, found += 4) {
        const u8 *start = cursor.at;
        i64 text_size = 0, id_rank = id_count;
        if (count >= found_size / 32 || !takes_mark(&cursor, '{')) return INVALID;
        found[2] = found[3] = 0;
        do {
            i64 key_size = read_string(&cursor);
            if (key_size < 0 || !takes_mark(&cursor, ':')) return INVALID;
            i64 rank = rank_of(cursor.out, key_size, names, names_size), value = cursor.at - data;
            if (rank == 0) {
                if (text_size || (text_size = read_string(&cursor)) <= 0) return INVALID;
                cursor.out += text_size;
            } else if (rank > id_count || !pass_value(&cursor, 1)) {
                return INVALID;
            } else if (0 < rank && rank <= id_rank) {
                id_rank = rank, found[2] = value, found[3] = cursor.at - data;
            }
        } while (takes_mark(&cursor, ','));
        if (!text_size || !takes_mark(&cursor, '}')) return INVALID;
        takes(&cursor, '\r');
        found[0] = cursor.at - start, found[1] = cursor.out - out;
        if (cursor.at < cursor.end && !takes(&cursor, '\n')) return INVALID;
    }
    return count;
}
