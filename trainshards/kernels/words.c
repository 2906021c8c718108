/* WordPiece and Unigram, for words of plain ASCII. words.py describes the trie and the classes. */

#include "common.h"

enum { OTHER, SPACE, LETTER, ALONE };
enum { FIRST_ROOT, LATER_ROOT };
enum { WORD_START = 0, LONGEST_UNIGRAM_WORD = 510 };
enum { CACHE_BITS = 13, CACHE_ENTRIES = 1 << CACHE_BITS };

typedef struct {
    u64 symbols[2];          /* a bit for each child */
    int32_t first_child[2];  /* of each half; the others follow in order */
    i64 id;                  /* of the piece that ends here, or -1 */
} Node;

/* A short word, padded with zeros and ended by its size, with its ids. */
typedef struct {
    u64 word[3];
    int32_t count, ids[9];
} Entry;

typedef struct {
    Entry *cache; /* of CACHE_ENTRIES, each of which is the last word with its hash */
    const Node *nodes;
    const u8 *classes, *symbols;
    const double *scores; /* by id, and last that of an unknown character; none for WordPiece */
    i64 node_count, score_count, unknown, longest;
} Model;

INLINE i64 bits_in(u64 word) {
    word -= word >> 1 & 0x5555555555555555;
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
    return (i64)(((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56);
}

INLINE const Node *child(const Model *model, const Node *node, u8 symbol) {
    int half = symbol >> 6 & 1;
    u64 bit = (u64)1 << (symbol & 63);
    if (!(node->symbols[half] & bit)) return 0;
    i64 index = node->first_child[half] + bits_in(node->symbols[half] & (bit - 1));
    return (u64)index < (u64)model->node_count ? model->nodes + index : 0;
}

/* The longest piece at each place. A word that fails, or is too long, is one unknown token. */
INLINE i64 wordpiece(const Model *model, const u8 *word, i64 size, int32_t *out) {
    i64 count = 0;
    for (i64 at = 0; at < size && size <= model->longest;) {
        const Node *node = model->nodes + (at ? LATER_ROOT : FIRST_ROOT);
        i64 end = at;
        for (i64 i = at; i < size && (node = child(model, node, model->symbols[word[i]])); i++)
            if (node->id >= 0) out[count] = (int32_t)node->id, end = i + 1;
        if (end == at) break;
        count++;
        if ((at = end) == size) return count;
    }
    out[0] = (int32_t)model->unknown;
    return 1;
}

/* The best path, with the sums and the ties of the tokenizers library. */
INLINE i64 unigram(const Model *model, const u8 *word, i64 size, int32_t *out) {
    struct { double score; int32_t id, start; } best[LONGEST_UNIGRAM_WORD + 2];
    u8 symbols[LONGEST_UNIGRAM_WORD + 1] = {WORD_START};
    for (i64 i = 0; i < size; i++) symbols[i + 1] = model->symbols[word[i]];
    size++;
    for (i64 i = 0; i <= size; i++) best[i].score = 0, best[i].start = -1;
#define OFFER(end, piece, own)                                                  \
    if (best[end].start < 0 || (own) + before > best[end].score)                \
        best[end].score = (own) + before, best[end].id = (int32_t)(piece),      \
        best[end].start = (int32_t)at;
    for (i64 at = 0; at < size; at++) {
        const Node *node = model->nodes + FIRST_ROOT;
        double before = best[at].score;
        int is_known = 0;
        for (i64 i = at; i < size && (node = child(model, node, symbols[i])); i++)
            if ((u64)node->id < (u64)model->score_count) {
                OFFER(i + 1, node->id, model->scores[node->id])
                is_known |= i == at;
            }
        if (!is_known) OFFER(at + 1, model->unknown, model->scores[model->score_count - 1])
    }
    i64 count = 0;
    for (i64 at = size; at > 0; at = best[at].start)
        if (!count || best[at].id != model->unknown || out[count - 1] != model->unknown)
            out[count++] = best[at].id; /* a run of unknown characters is one token */
    for (i64 i = 0, j = count - 1; i < j; i++, j--) {
        int32_t id = out[i];
        out[i] = out[j], out[j] = id;
    }
    return count;
}

/* Most words have just been seen, and finding one takes a fraction of the search for its path. */
INLINE i64 cached_unigram(const Model *model, const u8 *word, i64 size, int32_t *out) {
    u64 key[3] = {0};
    if (size >= (i64)sizeof key) return unigram(model, word, size, out);
    memcpy(key, word, (size_t)size);
    key[2] |= (u64)size << 56;
    const u64 odd = 0x9E3779B97F4A7C15;
    u64 hash = ((key[2] * odd + key[1]) * odd + key[0]) * odd;
    Entry *entry = model->cache + (hash >> (64 - CACHE_BITS));
    if (!memcmp(entry->word, key, sizeof key)) {
        for (int i = 0; i < entry->count; i++) out[i] = entry->ids[i];
        return entry->count;
    }
    i64 count = unigram(model, word, size, out);
    if (4 * count <= (i64)sizeof entry->ids) {
        memcpy(entry->word, key, sizeof key);
        memcpy(entry->ids, out, 4 * (size_t)count);
        entry->count = (int32_t)count;
    }
    return count;
}

/* A stretch starts after a space or a line end, unless what follows could combine with that. */
INLINE int starts_stretch(const u8 *at) {
    return (at[-1] == ' ' || at[-1] == '\n') && *at != ' ' && *at != '\n' && *at < 128;
}

/* Encodes the stretch at `*position`, and moves to its end. Gives INVALID if it is not plain. */
INLINE i64 encode_stretch(const Model *model, const u8 *data, i64 *position, i64 stop,
                          int32_t *out) {
    i64 at = *position, count = 0;
    do {
        u8 class = model->classes[data[at]];
        i64 end = at + 1;
        while (class == LETTER && end < stop && model->classes[data[end]] == LETTER) end++;
        if (class == OTHER || (model->score_count && end - at > LONGEST_UNIGRAM_WORD)) {
            while (end < stop && !starts_stretch(data + end)) end++;
            *position = end;
            return INVALID;
        }
        if (class != SPACE)
            count += model->score_count ? cached_unigram(model, data + at, end - at, out + count)
                                        : wordpiece(model, data + at, end - at, out + count);
        at = end;
    } while (at < stop && !starts_stretch(data + at));
    *position = at;
    return count;
}

/* Gives the number of stretches left out, and for each its start, its stop, its text, and the
 * number of ids before it. `tables` has each byte's class, and then its symbol. */
i64 encode_words(const u8 *data, i64 data_size, const i64 *bounds, i64 bounds_size,
                 const Node *nodes, i64 nodes_size, const u8 *tables, i64 tables_size,
                 const double *scores, i64 scores_size, i64 unknown, i64 longest, int32_t *out,
                 i64 out_size, i64 *out_bounds, i64 out_bounds_size, i64 *others,
                 i64 others_size, Entry *cache, i64 cache_size) {
    i64 node_count = nodes_size / (i64)sizeof(Node), count = 0, other_count = 0;
    if (bounds_size < 8 || out_bounds_size < bounds_size || node_count < 2 || tables_size < 512)
        return INVALID;
    if (cache_size < CACHE_ENTRIES * (i64)sizeof *cache) return INVALID;
    memset(cache, 0, CACHE_ENTRIES * sizeof *cache);
    Model model = {
        cache, nodes, tables, tables + 256, scores, node_count, scores_size / 8, unknown, longest,
    };
    out_bounds[0] = 0;
    for (i64 text = 0; text < bounds_size / 8 - 1; text++) {
        i64 at = bounds[text], stop = bounds[text + 1];
        if (!is_range(at, stop, data_size) || 2 * (stop - at) > out_size / 4 - count)
            return INVALID;
        while (at < stop) {
            i64 start = at, ids = encode_stretch(&model, data, &at, stop, out + count);
            if (ids >= 0) {
                count += ids;
                continue;
            }
            if (other_count >= others_size / 32) return INVALID;
            i64 entry[4] = {start, at, text, count};
            memcpy(others + 4 * other_count++, entry, sizeof entry);
        }
        out_bounds[text + 1] = count;
    }
    return other_count;
}
