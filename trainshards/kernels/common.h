/* What all kernels share.
 *
 * A kernel is a plain C function, which ctypes calls without the GIL. Each array comes as an
 * address and a size in bytes. No size, offset or content is trusted. A kernel allocates nothing,
 * keeps no state, and returns a count or one of the errors below.
 */

#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian machine."
#endif

typedef int64_t i64;
typedef uint64_t u64;
typedef uint8_t u8;

enum { INVALID = -1, TOO_NARROW = -2 };

#define INLINE static inline __attribute__((always_inline))

/* `kind` is an integer type's size in bytes, and negative if the type is signed. */
INLINE i64 width_of(i64 kind) { return kind < 0 ? -kind : kind; }

#define LOAD(type)                                              \
    {                                                           \
        type value;                                             \
        memcpy(&value, values + index * sizeof value, sizeof value); \
        return (i64)value;                                      \
    }

INLINE i64 load(const u8 *values, i64 index, i64 kind) {
    switch (kind) {
    case 1: LOAD(uint8_t)
    case -1: LOAD(int8_t)
    case 2: LOAD(uint16_t)
    case -2: LOAD(int16_t)
    case 4: LOAD(uint32_t)
    case -4: LOAD(int32_t)
    default: LOAD(int64_t)
    }
}

/* Returns `call` with KIND a constant, so that each type gets a loop of its own. */
#define RETURN_FOR_KIND(kind, call)                \
    switch (kind) {                                \
    case 1: { enum { KIND = 1 }; return call; }    \
    case -1: { enum { KIND = -1 }; return call; }  \
    case 2: { enum { KIND = 2 }; return call; }    \
    case -2: { enum { KIND = -2 }; return call; }  \
    case 4: { enum { KIND = 4 }; return call; }    \
    case -4: { enum { KIND = -4 }; return call; }  \
    case 8:                                        \
    case -8: { enum { KIND = -8 }; return call; }  \
    default: return INVALID;                       \
    }

INLINE int is_range(i64 start, i64 stop, i64 size) {
    return 0 <= start && start <= stop && stop <= size;
}
