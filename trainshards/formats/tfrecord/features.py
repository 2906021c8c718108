"""Finds the features of many serialized tf.train.Examples at once.

All records are walked in step, as their writers lay them out. One with anything else, such as an
unpacked list or a repeated key, is first rewritten by protobuf's own parser.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainshards.core.arrays import Array, gather_ranges, offsets_of
from trainshards.formats.tfrecord.wire import delimited, repeated, tag_of

# The field numbers of a Feature.
NO_KIND, BYTES, FLOATS, INTEGERS = range(4)

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "v" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "v" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "v" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: ".Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: ".Floats" oneof_index: 0 }
  field { name: "ints" number: 3 type_name: ".Ints" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "named" number: 1 label: LABEL_REPEATED type_name: ".Features.NamedEntry" }
  nested_type {
    name: "NamedEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".Feature" }
  }
}
message_type {
  name: "Steps" field { name: "steps" number: 1 label: LABEL_REPEATED type_name: ".Feature" }
}
message_type {
  name: "Lists"
  field { name: "named" number: 1 label: LABEL_REPEATED type_name: ".Lists.NamedEntry" }
  nested_type {
    name: "NamedEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".Steps" }
  }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: ".Features" }
  field { name: "lists" number: 2 type_name: ".Lists" }
}
"""


@dataclass(frozen=True)
class Features:
    """Where the features of some records lie in `data`.

    `is_unreadable` has a flag for each record. The other arrays have an element for each feature of
    each readable record. `starts` and `stops` bound packed numbers, or the whole message of a list
    of bytes.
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
    """Finds the features of the records in these byte ranges, and flags any that is no Example."""
    features = _walk(data, starts, stops)
    unusual = np.flatnonzero(features.is_unreadable)
    if not len(unusual):
        return features
    forms = [_canonical(data[starts[i] : stops[i]].tobytes()) for i in unusual.tolist()]
    rewritten = [b"\xff" if form is None else form for form in forms]
    bounds = len(data) + offsets_of([len(form) for form in rewritten])
    starts, stops = starts.copy(), stops.copy()
    starts[unusual], stops[unusual] = bounds[:-1], bounds[1:]
    return _walk(
        np.concatenate([data, np.frombuffer(b"".join(rewritten), np.uint8)]), starts, stops
    )


def _walk(data: Array, starts: Array, stops: Array) -> Features:
    """Parses the records that have the usual layout, and flags the others as unreadable."""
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
    pairs = np.sort(entries.owners * len(names) + name_ids, kind="stable")  # nearly sorted
    is_unusual[pairs[1:][pairs[1:] == pairs[:-1]] // max(1, len(names))] = True

    kept = ~is_unusual[entries.owners] if is_unusual.any() else slice(None)
    arrays = (name_ids, entries.owners, kinds, list_starts, entries.stops)
    return Features(data, is_unusual, names, *(array[kept] for array in arrays))


def _lists(data: Array, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
    """For each Feature message: its kind, where its values start, and whether it is usual."""
    tags, list_starts, list_stops = delimited(data, starts, stops)
    has_list = (tags == tag_of(BYTES)) | (tags == tag_of(FLOATS)) | (tags == tag_of(INTEGERS))
    has_list &= list_stops == stops
    kinds, list_starts = (tags >> 3) * has_list, np.where(has_list, list_starts, stops)
    tags, packed_starts, packed_stops = delimited(data, list_starts, stops)
    is_packed = (kinds > BYTES) & (tags == tag_of(1)) & (packed_stops == stops)
    sizes = stops - packed_starts
    ends_well = (data.take(stops - 1, mode="clip") < 128) | (sizes == 0)
    is_whole = is_packed & np.where(kinds == FLOATS, sizes & 3 == 0, ends_well)
    is_usual = (starts == stops) | (has_list & ((list_starts == stops) | is_whole))
    of_bytes = np.flatnonzero(kinds == BYTES)
    is_usual[of_bytes] = ~repeated(data, list_starts[of_bytes], stops[of_bytes])[1]
    return kinds, np.where(is_packed, packed_starts, list_starts), is_usual


def _canonical(record: bytes) -> bytes | None:
    """Has protobuf rewrite a record in the usual layout. Gives None if it is no Example.

    A SequenceExample's feature list NAME becomes the features NAME and NAME_lengths.
    """
    from google.protobuf.message import DecodeError

    example = _example_class()()
    try:
        example.ParseFromString(record)
    except (DecodeError, UnicodeDecodeError):
        return None
    features = example.features.named
    for name, feature_list in sorted(example.lists.named.items()):
        kinds = {step.WhichOneof("kind") for step in feature_list.steps} - {None}
        if len(kinds) > 1 or name in features or f"{name}_lengths" in features:
            return None
        values, lengths = features[name], features[f"{name}_lengths"]
        kind = min(kinds, default="ints")
        lengths.ints.v.extend(len(getattr(step, kind).v) for step in feature_list.steps)
        for step in feature_list.steps:
            values.MergeFrom(step)
    example.ClearField("lists")
    example.DiscardUnknownFields()
    return example.SerializeToString()


@functools.cache
def _example_class() -> Any:
    """Builds the message class, in a pool of its own so that it never meets TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    nested = (inner for outer in schema.message_type for inner in outer.nested_type)
    for message in (*schema.message_type, *nested):
        for field in message.field:
            field.label = field.label or field.LABEL_OPTIONAL
            if field.type_name:
                field.type = field.TYPE_MESSAGE
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
