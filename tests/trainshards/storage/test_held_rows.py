"""A process that reads all it fetches ahead gets the rows from memory. A folder is the store."""

import collections
import itertools
import random
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.jobs import run
from tests.support.outputs import shard_paths
from trainshards import EvalSampler, TrainSampler, storage
from trainshards.catalog import block_checksums, streaming
from trainshards.catalog.opening import find_shards
from trainshards.core.block_order import RowRun
from trainshards.errors import DamagedFileError
from trainshards.formats import shard_files
from trainshards.storage import cached_file, checksums
from trainshards.storage.cache import Cache

BLOCK_BYTES, ROWS = 1024, 1201


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Two columns, whose rows are empty, lie within a block, or reach through several."""
    folder, chance = tmp_path_factory.mktemp("held"), random.Random(0)
    lengths = [chance.choice([0, 1, 256, 300, 700]) for _ in range(ROWS)]
    rows = [{"a": list(range(n, n + size)), "b": [n] * 200} for n, size in enumerate(lengths)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "in.parquet")
    with pytest.MonkeyPatch.context() as patch:
        for module in (checksums, cached_file, shard_files, block_checksums, streaming):
            patch.setattr(module, "CHECKED_BYTES", BLOCK_BYTES)
        flags = {"format": "megatron", "num_shards": 3}
        run("convert", input=folder / "in.parquet", output=folder / "out", **flags)
        yield rows, folder / "out"


class Stream:
    """Opens the output through a cache, and counts the bytes that are fetched and stored."""

    def __init__(self, written, cache, monkeypatch):
        # A copy, since the threads of an earlier test's loop may still be fetching from theirs.
        self.rows, self.folder = written[0], shutil.copytree(written[1], cache / "out")
        self.cache = cache
        self.size = sum(path.stat().st_size for path in self.folder.glob("train/*"))
        self.fetched, self.stored, self.spoilt = collections.Counter(), [], None
        read_range, add = storage.read_range, Cache.add

        def counted(path, span):
            if self.folder not in path.parents:
                return read_range(path, span)
            self.fetched.update((path.name, block) for block in cached_file.blocks_of(span))
            content = read_range(path, span).copy()
            if self.spoilt and self.spoilt[0] == path.name and self.spoilt[1] in span:
                content[self.spoilt[1] - span.start] ^= 1
            return content

        def added(cache, name, content, *, kept):
            self.stored.append(len(content))
            add(cache, name, content, kept=kept)

        monkeypatch.setattr(storage, "read_range", counted)
        monkeypatch.setattr(Cache, "add", added)

    def open(self, share=0.5):
        shards, output = find_shards(self.folder, "train", None)
        cache = Cache.at(self.cache, int(share * self.size))
        shards = streaming.through_cache(shards, output, cache)
        return trainshards.Dataset(str(self.folder), shards, output.manifest, None)

    def check(self, data, batch):
        found = [{name: ids.tolist() for name, ids in row.items()} for row in data.rows(batch)]
        assert found == [self.rows[index] for index in batch]

    @property
    def repeated(self):
        """The share of the blocks that were fetched more than once."""
        return self.fetched.total() / len(self.fetched) - 1


@pytest.fixture
def stream(written, tmp_path, monkeypatch):
    return Stream(written, tmp_path, monkeypatch)


def sampler_of(data):
    """Its batches do not end where the windows do."""
    return TrainSampler(data, 7, block_size=12)


def test_rows_that_come_again_do_not_flood_a_cache_with_room_for_all(stream):
    """A mixture repeats a small source many times in one loop."""
    data = stream.open(share=1.5)
    for rows in [range(100)] * 30 + [range(ROWS)] * 2:
        (*_, last) = data._fetch(streaming.FetchTask(RowRun(rows), bytes(16), 10**6))
        assert last.rows.stop == rows.stop
    assert stream.repeated == 0


@pytest.mark.parametrize("lag", [0, 3])
def test_rows_bypass_a_cache_that_they_have_filled_and_are_fetched_once(stream, lag):
    data, waiting = stream.open(), collections.deque()
    for step, batch in enumerate(sampler_of(data)):
        waiting.append(batch)
        if len(waiting) > lag:
            stream.check(data, waiting.popleft())
        if step % 20 == 10:  # another loop leaves this one's rows alone
            assert data[batch[0]]["a"].tolist() == stream.rows[batch[0]]["a"]
            next(iter(sampler_of(data)))
    assert stream.repeated < 0.03
    assert 0.5 * stream.size < sum(stream.stored) < 0.8 * stream.size
    assert not data._held._windows


def test_a_cache_with_room_for_all_rows_serves_a_later_run(stream):
    for is_later in (False, True):
        stream.fetched.clear()
        data = stream.open(1.1)
        for batch in EvalSampler(data, 7) if is_later else sampler_of(data):
            stream.check(data, batch)
        assert bool(stream.fetched) != is_later


def test_processes_of_one_rank_share_what_they_fetch(stream):
    """As those of a model that is split among several devices do."""
    both = stream.open(), stream.open()
    for batches in zip(*map(sampler_of, both), strict=True):
        for data, batch in zip(both, batches, strict=True):
            stream.check(data, batch)
    assert stream.repeated < 0.03


def test_rows_that_workers_read_stay_in_the_cache_despite_a_look_at_each_batch(stream):
    data, workers = stream.open(), stream.open()
    for batch in sampler_of(data):
        stream.check(data, batch[:1])
        stream.check(workers, batch)
        assert not data._held._windows
    assert stream.repeated < 0.03


def test_a_window_that_is_too_large_is_not_held(stream, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_HELD_BYTES", 50_000)
    data = stream.open()
    for batch in itertools.islice(sampler_of(data), 30):
        stream.check(data, batch)
        assert not data._held._windows


def test_a_window_that_comes_late_is_held_then(stream, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_WAIT_SECONDS", 0)
    data, pause = stream.open(), 0.005
    for batch in itertools.islice(sampler_of(data), 12):  # all in the first window
        stream.check(data, batch)
        if data._held._windows:
            return
        time.sleep(pause := pause * 2)
    pytest.fail("no rows were held")


def test_a_mixture_holds_the_runs_that_its_windows_share(stream):
    options = {"shares_of": "rows", "rows": 1750, "block_size": 6}
    data, local = (
        trainshards.mix({first: 2, trainshards.open(stream.folder): 1}, **options)
        for first in (stream.open(), trainshards.open(stream.folder))
    )
    for batch in TrainSampler(data, 7):
        assert np.array_equal(*(np.concatenate(one[batch]["a"]) for one in (data, local)))
    assert stream.repeated < 0.03


def test_a_damaged_block_is_never_held(stream):
    stream.spoilt = next(p.name for p in shard_paths(stream.folder) if p.suffix == ".bin"), 99_999
    data = stream.open(0.05)
    with pytest.raises(DamagedFileError, match="checksum"):
        for batch in sampler_of(data):
            stream.check(data, batch)
