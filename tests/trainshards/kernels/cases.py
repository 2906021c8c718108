"""Seeded inputs for the kernels: round trips, other people's readers, and damage.

Each loop runs both compiled and as plain Python, and must do the same in both forms.
"""

import json
import pickle
import random
from contextlib import suppress
from unittest import mock

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor_pb2 import UninterpretedOption
from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from tests.support.duplicates import jaccard, shingles
from trainshards.core.arrays import Ragged, pad_rows
from trainshards.formats.lmdb.pickles import evaluate
from trainshards.formats.tfrecord import wire
from trainshards.kernels import library, overlap, packing, prose, records, sketches, words
from trainshards.kernels.json_texts import cut_texts
from trainshards.kernels.text import word_hashes
from trainshards.tokenizer.word_models import word_model

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "i8", ">i4"]


def plain(value):
    if value is None:
        return None
    if isinstance(value, tuple):
        return [plain(part) for part in value]
    return value.tolist()


def outcome(function, *arguments, **options):
    try:
        return plain(function(*arguments, **options))
    except ValueError as error:
        return str(error)


def both(function, *arguments, **options):
    """Gives what the compiled loop and its source agree on."""
    assert library.compiled
    found = outcome(function, *arguments, **options)
    with mock.patch.object(library, "compiled", library.interpreted()):
        assert found == outcome(function, *arguments, **options)
    return found


def integers(chance):
    """Many lie at the edge of a width."""
    kind = np.dtype(chance.choice(TYPES))
    low, high = np.iinfo(kind).min, np.iinfo(kind).max
    bits = chance.choice([7, 16, 64])

    def one():
        number = chance.choice([-1, 1, 1, 1]) * 2 ** chance.randrange(bits) + chance.randint(-2, 1)
        return min(max(number, low), high)

    lengths = [chance.choice([0, 1, 3, 4, 5, 33, 70]) for _ in range(chance.randint(1, 5))]
    return Ragged.from_lengths(np.array([one() for _ in range(sum(lengths))], kind), lengths)


def damaged(chance, content):
    """Changes a few bytes, and may cut off the end."""
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 3]) if content else 0):
        content[chance.randrange(len(content))] = chance.choice([0, 255, chance.randrange(256)])
    return np.array(
        content[: chance.choice([None, None, chance.randint(0, len(content))])], np.uint8
    )


def check_packing(chance):
    rows = integers(chance)
    data, offsets = map(np.array, both(packing.pack, rows, chance.choice(["<u8", ">u8"])))
    starts, sizes = offsets[:-1] + 8, np.diff(offsets) - 8
    assert both(packing.unpack, data.astype(np.uint8), starts, sizes) == plain(rows)
    broken = damaged(chance, data.astype(np.uint8).tobytes())
    whole = starts + sizes <= len(broken)
    both(packing.unpack, broken, starts[whole], sizes[whole] - chance.choice([0, 0, 1]))


def check_padding(chance):
    rows, width = integers(chance), chance.choice([1, 4, 40])
    kept = np.minimum(rows.lengths, width)
    found = pad_rows(rows.values, rows.offsets[:-1], kept, width, 9).tolist()
    assert found == [(row.tolist() + [9] * width)[:width] for row in rows.views(range(len(kept)))]


def protobufs_reading(row):
    """The integers that protobuf finds in packed varints, or None if it refuses them."""
    ends = np.flatnonzero(row < 128)[:-1] + 1
    try:
        return [
            # Field 5 of this message is an int64.
            UninterpretedOption.FromString(b"\x28" + varint.tobytes()).negative_int_value
            for varint in (np.split(row, ends) if len(row) else [])
        ]
    except DecodeError:
        return None


def check_varints(chance):
    rows = integers(chance)
    data, offsets = both(packing.encode_varints, rows)
    packed = Ragged(np.array(data, np.uint8), np.array(offsets))
    assert protobufs_reading(packed.values) == rows.values.tolist()
    assert both(packing.decode_varints, packed) == [plain(rows), [False] * len(rows.lengths)]
    noise = [[*chance.choices([128, 255, 131, 5], k=chance.randrange(25)), 1] for _ in range(3)]
    noise = [np.array(row, np.uint8) for row in noise]
    (values, offsets), is_too_long = both(packing.decode_varints, Ragged.from_rows(noise))
    for index, row in enumerate(noise):
        found = None if is_too_long[index] else values[offsets[index] : offsets[index + 1]]
        assert found == protobufs_reading(row)


def check_fields(chance):
    """Up to 20 payloads to a message, which is more than the first walk has room for."""
    sizes = [0, 1, 127, 128, 2**14]
    payloads = [chance.randbytes(chance.choice(sizes)) for _ in range(chance.choice([0, 1, 3, 20]))]
    content = b"".join(wire.header(1, len(payload)) + payload for payload in payloads)
    whole = np.frombuffer(content, np.uint8), np.array([0]), np.array([len(content)])
    (_, starts, stops), is_other = both(wire.repeated, *whole)
    assert [content[start:stop] for start, stop in zip(starts, stops, strict=True)] == payloads
    assert is_other == [False]
    data = damaged(chance, content[:300])
    places, stops = np.arange(len(data) + 1), np.full(len(data) + 1, len(data))
    (_, _, ends), _ = both(wire.repeated, data, places, stops)
    assert max([0, *ends, *both(wire.delimited, data, places, stops)[2]]) <= len(data)


def check_records(chance):
    extra = chance.choice([0, 8])
    sizes = [chance.randrange(40) for _ in range(chance.randrange(6))]
    content = b"".join(n.to_bytes(8, "little") + chance.randbytes(n + extra) for n in sizes)
    data = np.array(bytearray(content), np.uint8)
    assert len(both(records.bounds_of, data, range(len(data)), extra=extra)) == 1 + len(sizes)
    data = damaged(chance, content)
    start, stop = sorted(chance.choice([0, len(data), chance.randint(0, len(data))]) for _ in "ab")
    both(records.bounds_of, data, range(start, stop), extra=extra, most=chance.choice([None, 2]))
    digits = np.frombuffer(content + b"123456789", np.uint8)
    crcs = records.crcs_of(digits, np.array([len(content), 0]), np.array([len(digits), 0]))
    assert crcs.tolist() == [0xE3069283, 0]  # the check value of CRC-32C, and that of no bytes


def check_pickles(chance):
    length = chance.choice([0, 1, 2, 30, 30, 30, 1001, 2000] + [40_000] * (chance.random() < 0.02))
    ids = [chance.choice([5, 255, 256, 65_535, 65_536, -1, 2**31 - 1]) for _ in range(length)]
    content = pickle.dumps(chance.choice([ids, (ids,)]), chance.randint(2, 5))
    found = both(packing.unpickle_lists, [content, pickle.dumps([7]), content])
    assert found == [[*ids, 7, *ids], [0, length, length + 1, 2 * length + 1]]
    for other in ((ids, ids), [ids], {"a": ids}, [*ids, 2**31], [*ids, 1.0], [*ids, True]):
        assert packing.unpickle_lists([content, pickle.dumps(other)]) is None
    for _ in range(10):
        broken = damaged(chance, content[:200]).tobytes()
        if found := both(
            packing.unpickle_lists, [broken, *chance.choice([[], [pickle.dumps([])]])]
        ):
            assert evaluate(broken)[0] in (found[0], (found[0],))


def random_tokenizer(chance):
    def pieces(prefix):
        texts = ("".join(chance.choices("aab.á中", k=chance.randint(1, 3))) for _ in range(9))
        return sorted({chance.choice(["", prefix]) + text for text in texts})

    if chance.random() < 0.5:
        vocabulary = {piece: id for id, piece in enumerate(["[UNK]", *pieces("##")])}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=8))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        scored = [(piece, -chance.choice([0.1, 0.2, 0.3, 7.7])) for piece in pieces("▁")]
        tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), *scored], 0))
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = chance.choice([normalizers.NFKC, normalizers.BertNormalizer])()
    tokenizer.encode_special_tokens = True
    return tokenizer


def check_words(chance):
    parts = [*"ab.   \né\0中😀▁\u0301ﬁ", "ab", "a" * chance.choice([9, 9, 600])]
    texts = ["".join(chance.choices(parts, k=chance.randrange(20))) for _ in range(4)]
    rows = Ragged.from_rows([np.frombuffer(text.encode(), np.uint8) for text in texts])
    tokenizer = random_tokenizer(chance)
    added = ["ba", "中b", AddedToken("é ", normalized=False)]
    tokenizer.add_tokens(chance.sample(added, chance.randrange(4)))
    ids, offsets = both(lambda: words.encode(rows, word_model(tokenizer)))
    found = [ids[offsets[index] : offsets[index + 1]] for index in range(len(texts))]
    assert found == [tokenizer.encode(text).ids for text in texts]


def check_overlaps(chance):
    """A text is found whole wherever it stands whole, and never where it has no run of five."""
    vocabulary = ["é", "中", "7", *(f"w{n}" for n in range(chance.choice([2, 50])))]

    def some(least, most):
        return chance.choices(vocabulary, k=chance.randint(least, most))

    def as_rows(texts):
        return Ragged.from_rows([np.frombuffer(" ".join(t).encode(), np.uint8) for t in texts])

    texts = [some(20, 30) for _ in range(3)]
    edited = [word for word in texts[1] if chance.random() < 0.9]
    rows = [some(0, 9) + texts[0] + some(0, 9), [], some(0, 3) + edited, some(0, 60), texts[2][:4]]
    index = overlap.index_texts(as_rows(texts), np.arange(3), np.zeros(3, int))
    found = both(lambda: np.array(overlap.overlaps(index, as_rows(rows), 0.1)).round(4))
    assert [0, 0, 1] in found
    assert all(record not in (1, 4) and share <= 1 for record, _, share in found)


def _cut_records(lines):
    """The records as the kernel and a parser of the rest give them together, or None."""
    cut = cut_texts(lines, "text")
    with suppress(ValueError):
        if cut and len(rest := json.loads(cut.rest.decode())) == len(cut.texts):
            assert np.diff(cut.offsets).tolist() == [len(n) + 1 for n in lines.split(b"\n")[:-1]]
            pairs = zip(rest, cut.texts.to_pylist(), strict=True)
            sound = (json.dumps(record | {"text": text}) for record, text in pairs)
            return np.array(["odd" if is_odd else next(sound) for is_odd in cut.is_odd])
    return None


def check_json_texts(chance):
    """Python's json is the judge. A damaged line may be refused, and must never be misread."""

    def record():
        letters = ["plain words ", *'a"\\/\n\0\x7f\x80é\u07ff\u0800中\ud7ff\ue000😀\U0010ffff{]:,']
        text, other = ("".join(chance.choices(letters, k=chance.randint(1, 9))) for _ in "ab")
        fields = [("text", text), (other, "text"), ("texts", [{"text": other}, 1]), ("id", None)]
        chosen = [fields[0], *chance.sample(fields[1:], chance.randrange(4))]
        return dict(chance.sample(chosen, len(chosen)))

    sound = [record() for _ in range(chance.randint(1, 4))]
    lines = "\n".join(json.dumps(one, ensure_ascii=chance.random() < 0.5) for one in sound).encode()
    assert both(_cut_records, lines + b"\n") == list(map(json.dumps, sound))
    pieces = [b"", b"\\ud83d", b"\\udE00", b"\\u00", b'"text":', b',"te\\u0078t":1', b"},{"]
    pieces += [bytes([byte]) for byte in b'"\\\n\t\r{}[]:,u \xff\xc3\x80']
    for _ in range(8):
        at = chance.randrange(len(lines) + 1)
        damaged = lines[:at] + chance.choice(pieces) + lines[at + chance.randrange(3) :]
        if found := both(_cut_records, damaged + b"\n"):
            for record, line in zip(found, damaged.split(b"\n"), strict=True):
                if record != "odd" or line in lines.split(b"\n"):  # its neighbours are still taken
                    assert record == json.dumps(json.loads(line.decode()))


def check_prose(chance):
    """Whatever the marks, each character but white space is in a word, and CRLF counts as LF."""
    pieces = [*"  \n\n.,'’-/:#(_…+%é中😀\U000e0041\0a5", "...", "--", "://", "n't", "The", "km"]
    texts = ["".join(chance.choices(pieces, k=chance.choice([0, 1, 3, 40]))) for _ in range(3)]
    found = both(prose.measure, Ragged.from_arrow(pa.array(texts)))
    for text, count in zip(texts, prose.Measures(*found).words, strict=True):
        assert len(text.split()) <= count <= len("".join(text.split()))
    backwards = pa.array([text.replace("\n", "\r\n") for text in reversed(texts)])
    assert found == [one[..., ::-1].tolist() for one in prose.measure(Ragged.from_arrow(backwards))]


def check_wrong_arguments(chance):
    """Also calls each compiled loop with arrays that are too short, or hold wild positions."""
    real = library.compiled

    def wrong(argument):
        if not isinstance(argument, memoryview | np.ndarray):
            return argument
        array = np.array(argument)
        if chance.random() < 0.7:
            return array
        if array.dtype == np.int64 and array.size and chance.random() < 0.6:
            array.flat[chance.randrange(array.size)] = chance.choice([-1, -(2**63), 2**63 - 1, 99])
            return array
        return array[: chance.randint(0, len(array))].copy()

    class Careless:
        def __getattr__(self, name):
            def call(*arguments):
                with suppress(IndexError, ValueError, OverflowError):
                    getattr(real, name)(*map(wrong, arguments))
                return getattr(real, name)(*arguments)

            return call

    with mock.patch.object(library, "compiled", Careless()):
        chance.choice(CHECKS[:-1])(chance)


def check_sketches(chance):
    """Words and similarities against sets, on texts that repeat themselves too."""
    pieces = ["a", "B", "é", "E\u0301", "7", "中", "文", "\U00020000", "Ж", "ж", "💡", "_", "\n"]
    pieces = chance.sample(pieces, chance.randint(1, len(pieces))) + [" "] * chance.randint(0, 5)
    whole = chance.choices(pieces, k=chance.choice([0, 3, 30, 300, 3000]))
    texts = ["".join(whole[chance.randint(0, len(whole) // 4) :]) for _ in range(3)]
    rows = Ragged.from_arrow(pa.array(texts))
    both(word_hashes, rows)
    hashed = word_hashes(rows)
    both(sketches.sketches_of, hashed)
    own, sets = sketches.sketches_of(hashed), list(map(shingles, texts))
    assert own.lengths.tolist() == [min(len(one), sketches.SKETCH_SIZE) for one in sets]
    bands = both(sketches.band_hashes, own, 2, 3)
    assert bands[0] == bands[1] or sets[0] != sets[1]
    found = both(sketches.similarities, own, np.array([0, 0]), own, np.array([1, 2]))
    error = 0.1 * (own.lengths.max() == sketches.SKETCH_SIZE)
    assert all(abs(found[n] - jaccard(sets[0], sets[n + 1])) <= error for n in (0, 1))


CHECKS = [
    check_packing,
    check_padding,
    check_varints,
    check_fields,
    check_records,
    check_pickles,
    check_words,
    check_prose,
    check_overlaps,
    check_sketches,
    check_json_texts,
    check_wrong_arguments,
]


def run(check, seeds):
    for seed in seeds:
        try:
            check(random.Random(seed))
        except Exception as error:
            raise AssertionError(f"{check.__name__} fails with the seed {seed}") from error
