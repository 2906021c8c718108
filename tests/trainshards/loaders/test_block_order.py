import itertools
import random

import numpy as np
import pytest

from trainshards import TrainSampler
from trainshards.core.block_order import BlockOrder
from trainshards.core.permutation import positions_of, rows_at
from trainshards.errors import JobError, UsageError
from trainshards.loaders.order import Epoch, Order


def flat(batches):
    return list(itertools.chain(*batches))


@pytest.mark.parametrize("seed", range(40))
def test_each_epoch_has_each_row_once_and_windows_know_their_rows(seed):
    chance = random.Random(seed)
    rows, size = chance.choice([1, 2, 63, 64, 500]), chance.choice([1, 4, 7, 64, 9999])
    order = BlockOrder(rows, size, seed)
    found = order.rows_at(np.arange(3 * rows)).tolist()
    assert all(sorted(found[n * rows :][:rows]) == list(range(rows)) for n in range(3))
    for window, own in itertools.groupby(range(3 * rows), order.window_of):
        positions, runs = list(own), order.runs_in(window)
        assert sorted(found[at] for at in positions) == sorted(flat(run.rows for run in runs))
        later = set(found[positions[-1] + 1 : (positions[0] // rows + 1) * rows])
        for run in runs:
            assert run.keeps_start == ((run.rows[0] - 1) % rows in later)
            assert run.keeps_end == (run.rows.stop % rows in later)


def test_a_permutation_can_be_undone():
    positions = np.arange(3000)
    rows = rows_at(positions, 1000, 5) + positions // 1000 * 1000
    assert positions_of(rows, 1000, 5).tolist() == (positions % 1000).tolist()


def test_it_resumes_on_any_world_size():
    whole = TrainSampler(1000, 12, seed=3, block_size=10)
    expected = flat(whole) + flat(whole)
    ranks = [
        TrainSampler(1000, 5, seed=3, block_size=10, rank=rank, world_size=3, consumed=240)
        for rank in range(3)
    ]
    resumed = flat(flat(step) for step in zip(*ranks, strict=True))
    assert resumed == expected[240 : 240 + len(resumed)] and len(resumed) >= 760
    assert expected[:1000] != expected[1000:2000]


def test_a_batch_mixes_distant_blocks_and_a_trillion_rows_start_at_once():
    batch = np.array(next(iter(TrainSampler(10**12, 256, block_size=1000, consumed=10**11))))
    assert np.count_nonzero(np.diff(np.sort(batch)) > 1000) == 7


def test_the_order_of_a_seed_never_changes():
    assert next(iter(TrainSampler(1000, 6, block_size=10))) == [147, 159, 968, 383, 387, 155]


def test_a_block_has_rows():
    with pytest.raises(UsageError, match="block_size"):
        TrainSampler(10, 2, block_size=0)


def test_hosts_need_blocks_and_belong_to_the_state():
    with pytest.raises(UsageError, match="needs block_size"):
        TrainSampler(10, 2, hosts=2)
    alone, shared = (TrainSampler(10, 2, block_size=2, hosts=hosts) for hosts in (1, 2))
    assert "hosts" not in alone.state_dict()  # as in the states of earlier releases
    for sampler, other in ((alone, shared), (shared, alone)):
        with pytest.raises(JobError, match=f"saved with hosts={other.hosts}"):
            sampler.load_state_dict(other.state_dict())


@pytest.mark.parametrize("seed", range(30))
def test_each_lane_fetches_just_its_own_rows(seed):
    chance = random.Random(seed)
    rows, size, lanes = chance.choice([1, 5, 131, 300]), chance.randint(1, 7), chance.randint(2, 5)
    first = chance.choice([Epoch(0, 0, rows), Epoch(2, 77, max(1, rows - 9))])
    order = Order(rows, seed, size, seed % 3 == 0, first, lanes)
    positions = range(first.start, first.start + first.rows + 2 * rows)
    found = dict(zip(positions, order.rows_at(np.array(positions)).tolist(), strict=True))
    for epoch, own in itertools.groupby(positions, order.epoch_at):
        assert sorted(map(found.get, own)) == list(range(epoch.rows))
    for window, own in itertools.groupby(positions, order.window_of):
        lane = chance.randrange(lanes)
        fetched = flat(run.rows for run in order.runs_in(window, [lane]))
        assert sorted(fetched) == sorted(found[at] for at in own if at % lanes == lane)


@pytest.mark.parametrize(("batch_size", "world_size"), [(12, 1), (3, 4), (2, 3), (1, 2)])
def test_with_hosts_the_steps_have_the_same_rows_on_any_ranks(batch_size, world_size):
    options = {"seed": 1, "block_size": 5, "hosts": 4}
    whole = TrainSampler(600, 12, **options)
    expected, state = list(whole)[10:], whole.state_dict(120)
    ranks = [
        TrainSampler(600, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for sampler in ranks:
        sampler.load_state_dict(state)
    resumed = flat(flat(step) for step in zip(*ranks, strict=True))
    assert np.array_equal(np.sort(np.reshape(resumed, (-1, 12))), np.sort(expected))


def test_each_host_mixes_eight_blocks_of_its_own():
    options = {"block_size": 1000, "hosts": 2, "world_size": 2}
    batches = [next(iter(TrainSampler(10**9, 256, rank=rank, **options))) for rank in range(2)]
    gaps = [np.count_nonzero(np.diff(np.sort(one)) > 1000) for one in (*batches, flat(batches))]
    assert gaps == [7, 7, 15]
