import pickle
import tracemalloc

import numpy as np
import pytest

from trainshards.errors import BadRecordError
from trainshards.formats.lmdb.records import PickleLoader


def load(data):
    return PickleLoader("input_ids", keep_mask=False).load(data).ids.tolist()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", ">i4", "int64", "float32", list])
def test_every_protocol_and_type(protocol, dtype):
    ids = list(range(256)) * 5
    value = [*ids, 50256, 70000, 2**40] if dtype is list else np.array(ids, dtype)
    assert load(pickle.dumps((value,), protocol)) == list(value)


@pytest.mark.parametrize(
    "data",
    [
        # (np.array([1, 2, 300], "int16"),) as NumPy 2 pickles it, at protocols 5 and 2.
        b"\x80\x05\x8c\x13numpy._core.numeric\x8c\x0b_frombuffer\x93(\x96\x06\0\0\0\0\0\0\0"
        b"\x01\0\x02\0,\x01\x8c\x05numpy\x8c\x05dtype\x93\x8c\x02i2\x89\x88\x87R(K\x03\x8c\x01<NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tbK\x03\x85\x8c\x01CtR\x85.",
        pickle.dumps((np.array([1, 2, 300], "int16"),), 2).replace(b"numpy.core", b"numpy._core"),
    ],
)
def test_numpy_2_names(data):
    assert load(data) == [1, 2, 300]


def test_one_loader_never_confuses_pickles_of_one_size():
    random = np.random.default_rng(0)
    loader = PickleLoader("input_ids", keep_mask=False)
    for _ in range(2000):
        ids = random.integers(0, 100, random.integers(1, 9)).astype(
            random.choice(["i2", "u4", "i8", "f8"])
        )
        value = [
            (ids,),
            [ids],
            ids,
            ids.tolist(),
            (ids, ids[::-1]),
            {"a": ids * 0, "input_ids": ids},
        ]
        data = pickle.dumps(value[random.integers(len(value))], int(random.integers(2, 6)))
        assert loader.load(data).ids.tolist() == ids.tolist()


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02K\x01r\xff\xff\xff\x03.",  # a huge memo index
        b"\x80\x04\x8e\xff\xff\xff\xff\x00\x00\x00\x00.",  # claims 4 GiB of bytes
        b"\x80\x02" + b"]" * 20000 + b"a" * 19999 + b".",  # deep nesting
    ],
    ids=["memo", "length", "depth"],
)
def test_small_pickles_take_little_memory(data):
    tracemalloc.start()
    with pytest.raises(BadRecordError):
        load(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


@pytest.mark.parametrize("protocol", range(6))
def test_a_damaged_pickle_is_rejected_or_read_and_raises_nothing_else(protocol):
    random = np.random.default_rng(protocol)
    sound = pickle.dumps(({"input_ids": np.arange(3), "other": [1, "a"]},), protocol)
    rejected = 0
    for _ in range(1500):
        place = random.integers(len(sound))
        try:
            load(sound[:place] + random.bytes(1) + sound[place + 1 :])
        except BadRecordError:
            rejected += 1
    assert rejected > 750
