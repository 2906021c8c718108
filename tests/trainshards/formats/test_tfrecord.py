"""Our decoder and encoder against protobuf's own parser."""

import struct

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError

from tests.support.examples import entry, field, parsed, read_tfrecord, varint
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.tables import plain, random_rows, random_schema, write_rows
from trainshards.core.arrays import Ragged, offsets_of
from trainshards.core.columns import Column
from trainshards.core.errors import DamagedFileError
from trainshards.formats import FORMATS
from trainshards.formats.tfrecord import framing
from trainshards.formats.tfrecord.columns import decode_columns
from trainshards.formats.tfrecord.features import find_features

pytestmark = pytest.mark.slow

COLUMNS = [
    Column("b", "bytes", (-1,)),
    Column("f", "float32", (-1,)),
    Column("整数", "int64", (-1,)),
]
UNKNOWN_FIELDS = [varint(9 << 3) + varint(300), field(15, b"abc"), varint(7 << 3 | 5) + bytes(4)]


def decode(records):
    bounds = offsets_of([len(record) for record in records])
    data = np.frombuffer(b"".join(records) + bytes(4), np.uint8)
    features = find_features(data, bounds[:-1], bounds[1:])
    table, reasons = decode_columns(features, COLUMNS, allow_others=False)
    rows = iter(table.to_pylist())
    return [None if number in reasons else next(rows) for number in range(len(records))]


def random_example(random, oddness):
    def sometimes():
        return random.random() < oddness

    def noise():
        return UNKNOWN_FIELDS[random.integers(3)] if sometimes() else b""

    def numbers(values, wire_type):
        if sometimes():
            return b"".join(varint(1 << 3 | wire_type) + value for value in values)
        cuts = sorted(random.integers(0, len(values) + 1, 2 * sometimes()))
        pieces = zip([0, *cuts], [*cuts, len(values)], strict=True)
        return b"".join(field(1, b"".join(values[a:b])) + noise() for a, b in pieces)

    def count():
        return int(random.choice([0, 1, 3, 150]))

    def integers():
        values = random.integers(-(2**63), 2**63, count()) >> random.choice([0, 20, 45, 57, 63])
        values = np.abs(values) if random.random() < 0.5 else values
        return entry("整数", 3, numbers([varint(int(value)) for value in values], 0))

    entries = [
        entry("b", 1, b"".join(field(1, random.bytes(count())) + noise() for _ in range(count()))),
        entry("f", 2, numbers([struct.pack("<f", v) for v in random.normal(size=count())], 5)),
        *(integers() for _ in range(1 + sometimes())),
    ]
    entries = [entries[i] + noise() for i in random.permutation(len(entries))]
    if sometimes():
        return b"".join(field(1, one) for one in entries)
    return noise() + field(1, b"".join(entries)) + noise()


@pytest.mark.parametrize("oddness", [0, 0.02, 0.3])
@pytest.mark.parametrize("seed", range(4))
def test_valid_examples_decode_as_protobuf_does(seed, oddness):
    random = np.random.default_rng(seed)
    records = [random_example(random, oddness) for _ in range(120)]
    assert decode(records) == list(map(parsed, records))


@pytest.mark.parametrize("seed", range(6))
def test_a_changed_byte_is_never_read_otherwise_than_by_protobuf(seed):
    random = np.random.default_rng(seed)
    records = []
    for _ in range(400):
        record = bytearray(random_example(random, 0))
        record[random.integers(min(len(record), random.choice([30, 10**6])))] = random.integers(256)
        records.append(bytes(record))
    outcomes = decode(records)
    assert 40 < outcomes.count(None) < 360
    for record, ours in zip(records, outcomes, strict=True):
        try:
            theirs = parsed(record)
        except DecodeError:
            theirs = None
        assert ours is None or repr(sorted(ours.items())) == repr(sorted(theirs.items()))


def test_odd_records():
    rest = entry("b", 1, b"") + entry("f", 2, b"")
    no_kind = field(1, field(1, "整数".encode()) + field(2, b""))
    too_long = entry("整数", 3, field(1, b"\x80" * 11 + b"\1"))
    cut = entry("整数", 3, field(1, b"\x80"))
    sequence = field(1, rest + no_kind) + field(2, entry("steps", 1, b""))
    records = [
        field(1, rest + no_kind),
        field(1, rest + too_long),
        field(1, rest + cut),
        b"",
        sequence,
    ]
    assert decode(records) == [{"b": [], "f": [], "整数": []}, None, None, None, None]


@pytest.mark.parametrize("seed", range(12))
def test_tensorflow_reads_what_we_write(tmp_path, seed):
    random = np.random.default_rng(seed)
    schema = {
        name: kind | {"type": kind["type"].replace("float64", "float32")}
        for name, kind in random_schema(random).items()
    }
    rows = random_rows(random, schema, 60, 200)
    path = write_rows(FORMATS["tfrecord"], tmp_path, rows, batch=17)

    def as_list(value):
        if isinstance(value, str | bytes):
            return [value.encode() if isinstance(value, str) else value]
        return plain([{"": value}])[0][""]

    assert read_tfrecord([path]) == [{k: as_list(v) for k, v in row.items()} for row in rows]


def test_tensorflows_sequence_examples_are_read(tmp_path):
    import tensorflow as tf

    steps, path = [[[1, 2], [], [-3]], [[4]], []], tmp_path / "in.tfrecord"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for label, own in enumerate(steps):
            example = tf.train.SequenceExample()
            example.context.feature["label"].int64_list.value.append(label)
            ids, scores = (example.feature_lists.feature_list[n].feature for n in ("ids", "scores"))
            for step in own:
                ids.add().int64_list.value.extend(step)
                scores.add().float_list.value.append(0.5)
            writer.write(example.SerializeToString())
    run("convert", input=path, output=tmp_path / "out", format="jsonl")
    assert rows_of(tmp_path / "out") == [
        {
            "label": [label],
            "ids": [value for step in own for value in step],
            "ids_lengths": list(map(len, own)),
            "scores": [0.5] * len(own),
            "scores_lengths": [1] * len(own),
        }
        for label, own in enumerate(steps)
    ]


def frames_of(payloads):
    return framing.framed([Ragged.from_arrow(pa.array(payloads, pa.large_binary()))]).tobytes()


def test_sound_frames_pass_the_check_of_their_whole_block(monkeypatch):
    random = np.random.default_rng(0)
    payloads = [random.bytes(size) for size in random.choice([0, 1, 3, 4, 700], 300)]
    content = frames_of(payloads)
    monkeypatch.setattr(framing, "check_payloads", None)  # which only has to find a damaged one
    batches = framing.read_batches(iter([content[:5000], content[5000:]]), "file")
    read = [
        batch.data[start:stop].tobytes()
        for batch in batches
        for start, stop in zip(batch.starts, batch.stops, strict=True)
    ]
    assert read == payloads


def test_any_changed_bit_is_found_in_its_own_frame():
    payloads = [b"abcde", b"", bytes(9), b"x"]
    content, bounds = frames_of(payloads), offsets_of([16 + len(one) for one in payloads])
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        start = bounds[np.searchsorted(bounds, bit // 8, "right") - 1]
        with pytest.raises(DamagedFileError, match=rf"byte {start}\b"):
            list(framing.read_batches(iter([bytes(damaged)]), "file"))
