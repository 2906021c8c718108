# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True, cdivision=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loops of deduplication, which sketches.py explains. The rules in loops.py hold here too."""

import cython

Int = cython.typedef(cython.longlong)
Index = cython.typedef(cython.size_t)
Byte = cython.typedef(cython.uchar)
Hash = cython.typedef(cython.ulonglong)
Shingle = cython.typedef(cython.uint)

ALL_BITS = cython.declare(Hash, 0xFFFFFFFFFFFFFFFF)  # makes Python wrap around as C does
BEYOND_SHINGLES = cython.declare(Hash, 0x100000000)
FACTOR = cython.declare(Hash, 0x9E3779B97F4A7C15)
OTHER_FACTOR = cython.declare(Hash, 0xBF58476D1CE4E5B9)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def scrambled(number: Hash) -> Hash:
    """Makes the upper half of a number depend on all its bits."""
    return (number ^ number >> 32) * OTHER_FACTOR & ALL_BITS


@cython.cfunc
@cython.nogil
@cython.exceptval(-1)
def sort_distinct(scratch: Shingle[:, ::1], picked: Index, limit: Hash) -> Int:
    """Sorts the first `picked` hashes of `scratch[0]` without their repeats, and counts them."""
    # Hashes are spread evenly, so counting them into slots all but sorts them.
    scale: Hash = picked * BEYOND_SHINGLES // limit
    for slot in range(picked + 1):
        scratch[1, slot] = 0
    for at in range(picked):
        scratch[1, 1 + (scratch[0, at] * scale >> 32)] += 1
    for slot in range(picked):
        scratch[1, slot + 1] += scratch[1, slot]
    for at in range(picked):
        slot = scratch[0, at] * scale >> 32
        scratch[2, scratch[1, slot]] = scratch[0, at]
        scratch[1, slot] += 1
    found: Index = 0
    for at in range(picked):
        shingle: Shingle = scratch[2, at]
        place: Index = found
        while place and scratch[0, place - 1] > shingle:
            place -= 1
        if not place or scratch[0, place - 1] != shingle:
            for _ in range(found - place + 1):
                shingle, scratch[0, place] = scratch[0, place], shingle
                place += 1
            found += 1
    return found


def sketch_rows(
    words: cython.const[Hash][::1],
    offsets: cython.const[Int][::1],
    width: Index,
    most: Index,
    scratch: Shingle[:, ::1],
    out: Shingle[::1],
    out_offsets: Int[::1],
) -> None:
    """Gives each row the `most` smallest distinct hashes of its runs of `width` words, sorted.

    `scratch` has three rows, each longer than the longest row of words.
    """
    with cython.nogil:
        leaving: Hash = 1  # the factor that a word has when it leaves the run
        for _ in range(width):
            leaving = leaving * FACTOR & ALL_BITS
        for row in range(len(offsets) - 1):
            start: Index = offsets[row]
            stop: Index = offsets[row + 1]
            # Only the hashes under a limit are sorted. Usually enough of them are distinct.
            wanted: Hash = most + most // 4
            found: Index = 0
            limit: Hash = 0
            while start < stop and found < most and limit < BEYOND_SHINGLES:
                limit = min(BEYOND_SHINGLES, BEYOND_SHINGLES // (stop - start) * wanted)
                wanted *= 3
                run: Hash = 0
                for at in range(start, min(stop, start + width)):
                    run = run * FACTOR + words[at] & ALL_BITS
                shingle: Hash = scrambled(run) >> 32
                scratch[0, 0] = shingle
                picked: Index = shingle < limit
                for at in range(start + width, stop):
                    run = run * FACTOR + (words[at] - words[at - width] * leaving) & ALL_BITS
                    shingle = scrambled(run) >> 32
                    scratch[0, picked] = shingle
                    picked += shingle < limit
                found = sort_distinct(scratch, picked, limit)
            first: Index = out_offsets[row]
            for at in range(min(found, most)):
                out[first + at] = scratch[0, at]
            out_offsets[row + 1] = first + min(found, most)


def hash_bands(
    sketches: cython.const[Shingle][::1],
    offsets: cython.const[Int][::1],
    bins: Hash[::1],
    out: Hash[:, ::1],
) -> None:
    """Fills each row of `out` with the hashes of a sketch's bands, which share `bins` equally.

    The shingles are thrown at the bins, round after round, and each bin keeps the first to hit it.
    """
    with cython.nogil:
        count: Hash = len(bins)
        bands: Index = out.shape[1]
        per_band: Index = count // bands
        for row in range(len(offsets) - 1):
            start: Index = offsets[row]
            stop: Index = offsets[row + 1]
            for bin in range(count):
                bins[bin] = ALL_BITS
            empty: Index = count
            turn: Hash = 0
            at: Index = start
            while empty and start < stop:
                throw: Hash = turn | sketches[at]  # each is larger than the one before
                bin = (scrambled(throw * FACTOR & ALL_BITS) >> 32) * count >> 32
                held: Hash = bins[bin]
                empty -= held == ALL_BITS
                bins[bin] = min(held, throw)
                at += 1
                if at == stop:
                    at = start
                    turn += BEYOND_SHINGLES
            for band in range(bands):
                key: Hash = band
                for bin in range(band * per_band, (band + 1) * per_band):
                    key = scrambled(key * FACTOR + bins[bin] & ALL_BITS)
                out[row, band] = key


def compare_sketches(
    sketches: cython.const[Shingle][::1],
    offsets: cython.const[Int][::1],
    rows: cython.const[Int][::1],
    others: cython.const[Shingle][::1],
    other_offsets: cython.const[Int][::1],
    other_rows: cython.const[Int][::1],
    most: Index,
    out: cython.double[::1],
) -> None:
    """Gives the Jaccard similarity of each pair of a row and another row."""
    with cython.nogil:
        for pair in range(len(rows)):
            at: Index = offsets[rows[pair]]
            stop: Index = offsets[rows[pair] + 1]
            other_at: Index = other_offsets[other_rows[pair]]
            other_stop: Index = other_offsets[other_rows[pair] + 1]
            size: Index = stop - at
            other_size: Index = other_stop - other_at
            union: Index = 0
            while at < stop and other_at < other_stop:
                mine: Shingle = sketches[at]
                theirs: Shingle = others[other_at]
                at += mine <= theirs
                other_at += theirs <= mine
                union += 1
            left: Index = stop - at
            other_left: Index = other_stop - other_at
            shared: cython.double = size - left + other_size - other_left - union
            # What lies beyond the end of a full sketch may be in its text or not.
            union += left * (other_size < most) + other_left * (size < most)
            out[pair] = shared / union if union else 0.0


def drop_in_order(
    records: cython.const[Int][::1], twins: cython.const[Int][::1], is_dropped: Byte[::1]
) -> None:
    """Sets the bit of each record whose twin's bit is clear. The records must be sorted."""
    with cython.nogil:
        for pair in range(len(records)):
            record: Index = records[pair]
            twin: Index = twins[pair]
            if not is_dropped[twin >> 3] >> (twin & 7) & 1:
                is_dropped[record >> 3] |= 1 << (record & 7)
