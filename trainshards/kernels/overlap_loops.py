# cython: language_level=3, boundscheck=True, wraparound=False, infer_types=True
# cython: show_performance_hints=False
# mypy: ignore-errors
"""The loop that finds known texts within records. The rules at the top of loops.py hold here."""

import cython

Int = cython.typedef(cython.longlong)
Index = cython.typedef(cython.size_t)
Byte = cython.typedef(cython.uchar)
Small = cython.typedef(cython.uint)
Hash = cython.typedef(cython.ulonglong)

EVERY_BIT = cython.declare(Hash, 0xFFFFFFFFFFFFFFFF)  # makes Python wrap around as C does


def find_overlaps(  # noqa: C901 - a call would copy each view, in the hottest loop
    record_words: cython.const[Hash][::1],
    record_offsets: cython.const[Int][::1],
    before: Int,
    words: cython.const[Hash][::1],
    offsets: cython.const[Int][::1],
    halves: cython.const[Byte][::1],
    weights: cython.const[cython.float][::1],
    sieve: cython.const[Hash][::1],
    buckets: cython.const[Small][::1],
    seeds: cython.const[Small][::1],
    mixer: Hash,
    least_halves: Int,
    least_share: cython.double,
    marks: Byte[::1],
    progress: cython.double[::1],
) -> dict:
    """Gives the share of a text that a record holds, by the pair of their numbers.

    `overlap.py` describes the method and the arrays. `marks` flags the texts' words that are found,
    and `progress` has three numbers for each text: where it was last seen, and the size and the
    weight of its marked words. Both start as zeros, and serve again for the following records, if
    `before` counts the words that came earlier.
    """
    found = {}
    one: Hash = 1
    last_bucket: Hash = len(sieve) - 1
    for record in range(len(record_offsets) - 1):
        start: Int = record_offsets[record]
        stop: Int = record_offsets[record + 1]
        key: Hash = 0
        end: Index
        for end in range(start, stop):
            key = (key << 13 ^ record_words[end]) & EVERY_BIT  # the sixth word back drops out
            mixed: Hash = key * mixer & EVERY_BIT
            bucket: Index = (mixed >> 32) * (last_bucket + 1) >> 32
            bits: Hash = one << (mixed >> 26 & 63) | one << (mixed >> 20 & 63)
            if sieve[bucket] & bits != bits:
                continue
            here: Int = end
            seed: Index
            for seed in range(buckets[bucket], buckets[bucket + 1]):
                if seeds[3 * seed] != mixed >> 16 & 0xFFFFFFFF or here < start + 4:
                    continue
                there: Int = seeds[3 * seed + 1]
                text: Index = seeds[3 * seed + 2]
                same: Int = 0
                while same < 5 and record_words[here - same] == words[there - same]:
                    same += 1
                if same < 5:
                    continue

                # Pieces add up only if they lie near each other, in one record.
                first: Int = offsets[text]
                last: Int = offsets[text + 1]
                if progress[3 * text] <= before + max(start, here - (last - first) - 32):
                    for word in range(first, last):
                        marks[word] = 0
                    progress[3 * text + 1] = 0
                    progress[3 * text + 2] = 0
                progress[3 * text] = before + here
                if marks[there] and marks[there - 4]:
                    continue

                step: Int
                for step in range(-1, 2, 2):
                    at: Int = here
                    own: Int = there
                    while start <= at < stop and first <= own < last:
                        if record_words[at] == words[own]:
                            if not marks[own]:
                                marks[own] = 1
                                progress[3 * text + 1] += halves[own]
                                progress[3 * text + 2] += weights[own]
                            at += step
                            own += step
                            continue
                        # An edit. Take the shortest way past it, of up to five words in all.
                        # Beyond one word on each side, it takes two equal words to go on.
                        skip: Int
                        for skip in range(1, 36):
                            added: Int = skip % 6
                            removed: Int = skip // 6 - added
                            next_at: Int = at + step * added
                            next_own: Int = own + step * removed
                            ahead: Int = step * (added > 1 or removed > 1)
                            if (
                                removed >= 0
                                and start <= next_at + ahead < stop
                                and first <= next_own + ahead < last
                                and record_words[next_at] == words[next_own]
                                and record_words[next_at + ahead] == words[next_own + ahead]
                            ):
                                break
                        else:
                            break
                        at, own = next_at, next_own
                share: cython.double = progress[3 * text + 2]
                if share >= least_share and progress[3 * text + 1] >= least_halves:
                    found[record, text] = max(share, found.get((record, text), 0.0))
    return found
