"""Finds the features of many serialized tf.train.Examples at once.

All records are walked in step, as their writers lay them out. One with anything else, such as an
unpacked list or a repeated key, is first rewritten by protobuf's own parser.
"""

from dataclasses import dataclass

import numpy as np

from trainshards.core.arrays import Array, gather_ranges, offsets_of
from trainshards.formats.tfrecord.canonical import canonical
from trainshards.formats.tfrecord.wire import delimited, repeated, tag_of

# The field numbers of a Feature.
NO_KIND, BYTES, FLOATS, INTEGERS = range(4)


@dataclass(frozen=True)
class Features:
    """Each array but `is_unreadable` has an element for each feature of each readable record.

    `starts` and `stops` bound packed numbers, or the whole message of a list of bytes.
    """

    data: Array
    is_unreadable: Array
    names: list[str]
    name_ids: Array
    records: Array
    kinds: Array
    starts: Array
    stops: Array


def find_features(data: Array, starts: Array, stops: Array) -> Features:
    """Takes each record's byte range. One that is no Example is flagged, and does not raise."""
    features = _walk(data, starts, stops)
    unusual = np.flatnonzero(features.is_unreadable)
    if not len(unusual):
        return features
    forms = [canonical(data[starts[i] : stops[i]].tobytes()) for i in unusual.tolist()]
    rewritten = [b"\xff" if form is None else form for form in forms]
    bounds = len(data) + offsets_of([len(form) for form in rewritten])
    starts, stops = starts.copy(), stops.copy()
    starts[unusual], stops[unusual] = bounds[:-1], bounds[1:]
    return _walk(
        np.concatenate([data, np.frombuffer(b"".join(rewritten), np.uint8)]), starts, stops
    )


def _walk(data: Array, starts: Array, stops: Array) -> Features:
    tags, inner_starts, inner_stops = delimited(data, starts, stops)
    is_filled = (tags == tag_of(1)) & (inner_stops == stops)
    entries, is_unusual = repeated(data, np.where(is_filled, inner_starts, stops), stops)
    is_unusual |= ~is_filled & (starts < stops)

    tags, key_starts, key_stops = delimited(data, entries.starts, entries.stops)
    key_stops = np.where(tags == tag_of(1), key_stops, entries.starts)  # an empty key is left out
    tags, value_starts, value_stops = delimited(data, key_stops, entries.stops)
    is_usual = (tags == tag_of(2)) & (value_stops == entries.stops)
    kinds, list_starts, list_is_usual = _lists(data, value_starts, entries.stops)
    is_unusual[entries.owners[~(is_usual & list_is_usual)]] = True

    keys = gather_ranges(data, np.minimum(key_starts, key_stops), (key_stops - key_starts).clip(0))
    encoded = keys.to_binary().dictionary_encode()
    name_ids, spellings = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
    names = [spelling.decode(errors="replace") for spelling in spellings]
    is_garbled = np.array([n.encode() != s for n, s in zip(names, spellings, strict=True)], bool)
    is_unusual[entries.owners[is_garbled[name_ids]]] = True
    pairs = np.sort(entries.owners * len(names) + name_ids)
    is_unusual[pairs[1:][pairs[1:] == pairs[:-1]] // max(1, len(names))] = True

    kept = ~is_unusual[entries.owners]
    arrays = (name_ids, entries.owners, kinds, list_starts, entries.stops)
    return Features(data, is_unusual, names, *(array[kept] for array in arrays))


def _lists(data: Array, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
    """For each Feature message: its kind, where its values start, and whether it is usual."""
    tags, list_starts, list_stops = delimited(data, starts, stops)
    has_list = np.isin(tags, [tag_of(kind) for kind in (BYTES, FLOATS, INTEGERS)])
    has_list &= list_stops == stops
    kinds, list_starts = (tags >> 3) * has_list, np.where(has_list, list_starts, stops)
    tags, packed_starts, packed_stops = delimited(data, list_starts, stops)
    is_packed = (kinds > BYTES) & (tags == tag_of(1)) & (packed_stops == stops)
    sizes = stops - packed_starts
    ends_well = (data.take(stops - 1, mode="clip") < 128) | (sizes == 0)
    is_whole = is_packed & np.where(kinds == FLOATS, sizes % 4 == 0, ends_well)
    is_usual = (starts == stops) | (has_list & ((list_starts == stops) | is_whole))
    of_bytes = np.flatnonzero(kinds == BYTES)
    is_usual[of_bytes] = ~repeated(data, list_starts[of_bytes], stops[of_bytes])[1]
    return kinds, np.where(is_packed, packed_starts, list_starts), is_usual
