"""Hosts and mixtures fetch about what they read, by the count of the store that sends it."""

import itertools

import numpy as np
import pytest

import trainshards
from tests.support.folder_store import folder_store
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import shard_paths
from tests.trainshards.loaders import test_resuming
from tests.trainshards.storage.test_streaming import converted, size_of
from trainshards import EvalSampler, TrainSampler
from trainshards.catalog import block_checksums, streaming
from trainshards.errors import JobError
from trainshards.formats import shard_files
from trainshards.storage import cached_file, checksums, locations
from trainshards.storage.s3 import S3

pytestmark = pytest.mark.slow

ROWS, WIDTH, BLOCK = 3001, 1000, 40
SIZE = 2 * ROWS * WIDTH


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Its outputs are checked in blocks of 4 KiB, so that a few megabytes make many."""
    folder = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch, folder_store(folder) as store:
        for module in (checksums, cached_file, shard_files, block_checksums, streaming):
            patch.setattr(module, "CHECKED_BYTES", 4096)
        patch.setattr(locations, "_configured", {"s3": S3((("endpoint_url", store.url),))})
        (folder / "long").mkdir()
        converted(folder / "long", ROWS, WIDTH, format="megatron,mindrecord", num_shards=3)
        short = [{"input_ids": [n] * (400 + n % 200)} for n in range(1000)]
        source = write_jsonl(folder / "short.jsonl", short)
        run("convert", input=source, output=folder / "short/out", format="megatron,mindrecord")
        yield store


def streamed(name, cache, limit=SIZE // 3, format="megatron"):
    url = f"s3://bucket/{name}/out"
    return trainshards.open(url, format=format, cache_dir=cache, cache_limit=limit)


def train(data, local, ranks, world_size, **options):
    """Reads an epoch as the ranks of one host do. Gives the indices, and the bytes of the rows."""
    samplers = [TrainSampler(data, 8, rank=r, world_size=world_size, **options) for r in ranks]
    indices, size = [], 0
    for batch in itertools.chain.from_iterable(zip(*samplers, strict=True)):
        found, expected = (np.concatenate(one[batch]["input_ids"]) for one in (data, local))
        assert np.array_equal(found, expected)
        indices, size = indices + batch, size + 2 * len(found)
    return indices, size


@pytest.mark.parametrize(("format", "machines"), [("megatron", 4), ("mindrecord", 2)])
def test_each_host_fetches_its_share(store, tmp_path, format, machines):
    local, seen = trainshards.open(store.folder / "long/out"), set()
    share = sum(path.stat().st_size for path in shard_paths(store.folder / "long/out", format))
    share //= machines
    for host, ranks in enumerate(np.split(np.arange(8), machines)):
        store.sent.clear()
        data = streamed("long", tmp_path / str(host), share, format)
        seen.update(train(data, local, ranks.tolist(), 8, block_size=BLOCK, hosts=4)[0])
        assert sum(store.sent) < 1.25 * share
        assert len(store.sent) < ROWS / machines / 6  # so most were fetched ahead, in runs
    assert len(seen) == ROWS


def test_in_an_evaluation_each_host_fetches_its_share(store, tmp_path):
    local = trainshards.open(store.folder / "long/out")
    store.sent.clear()
    data = streamed("long", tmp_path, SIZE)
    for rank in (2, 3):
        for batch in EvalSampler(data, 8, rank=rank, world_size=8, hosts=4):
            assert np.array_equal(data[batch]["input_ids"], local[batch]["input_ids"])
    assert SIZE / 4 <= sum(store.sent) < 1.1 * SIZE / 4


@pytest.mark.parametrize(("shares_of", "hosts", "epoch"), [("rows", 1, 0), ("tokens", 2, 1)])
def test_a_mixture_fetches_what_it_reads(store, tmp_path, shares_of, hosts, epoch):
    """The rare source stays in one window while the other passes through the whole cache."""
    options = {"shares_of": shares_of, "rows": 2801, "block_size": BLOCK // 2, "hosts": hosts}
    weights = {"long": 0.95, "short": 0.05}
    sources = {trainshards.open(store.folder / n / "out"): w for n, w in weights.items()}
    local = trainshards.mix(sources, **options)
    store.sent.clear()
    data = trainshards.mix({streamed(n, tmp_path): w for n, w in weights.items()}, **options)
    _, size = train(data, local, [0, 1], 2 * hosts, consumed=epoch * 2801)
    assert size < sum(store.sent) < 1.4 * size  # with the indexes, and the rest of each last window
    assert len(store.sent) < 2800 / hosts / 6
    assert size_of(tmp_path) <= SIZE // 3


def test_under_accelerate_a_process_fetches_for_its_own_rank(store, tmp_path):
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import ShardDataset

    rows = ShardDataset(streamed("long", tmp_path))
    loader = DataLoader(rows, batch_sampler=TrainSampler(rows, 8, block_size=BLOCK, hosts=4))
    store.sent.clear()
    assert len(list(prepare_data_loader(loader, num_processes=4, process_index=2))) == 94
    assert 0.9 < sum(store.sent) / (SIZE / 4) < 1.25


def test_trainer_has_a_mixture_fetched_ahead(store, tmp_path):
    rows = trainshards.mix({streamed("long", tmp_path): 1}, block_size=BLOCK, shares_of="rows")
    store.sent.clear()
    seen = test_resuming.train(rows, tmp_path / "run", 16, max_steps=13)
    assert len(store.sent) < len(seen) / 3
    assert seen == rows[: 16 * 13]["input_ids"][:, 0].tolist()


def test_a_mixture_that_was_written_with_a_schedule(store, tmp_path):
    source, output = store.folder / "long/out", store.folder / "staged/out"
    flags = {"weights": [1], "rows": 1600, "schedule": "800rows=1", "format": "megatron"}
    run("mix", input=source, output=output, **flags)
    local = trainshards.open(output)
    assert local.is_shuffled
    for epoch in (0, 1):
        store.sent.clear()
        data = streamed("staged", tmp_path / str(epoch))
        options = {"block_size": BLOCK, "hosts": 2, "consumed": epoch * 1600}
        indices, size = train(data, local, [2, 3], 4, **options)
        assert size < sum(store.sent) < 1.25 * size
        assert (indices == sorted(indices)) == (epoch == 0)


def test_tokens_are_not_counted_by_fetching_more_than_the_cache_holds(store, tmp_path):
    with pytest.raises(JobError, match="larger than its cache"):
        trainshards.mix({streamed("short", tmp_path, 1000, "mindrecord"): 1}, block_size=5)
    roomy = trainshards.mix({streamed("short", tmp_path, None, "mindrecord"): 1}, block_size=5)
    assert roomy.sources[0].tokens == 499_500
    store.sent.clear()
    even = trainshards.mix({streamed("long", tmp_path, 1000, "mindrecord"): 1}, block_size=5)
    assert even.sources[0].tokens == ROWS * WIDTH and sum(store.sent) < SIZE / 10
