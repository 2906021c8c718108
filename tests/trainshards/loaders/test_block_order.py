import itertools
import random

import numpy as np
import pytest

from trainshards import TrainSampler
from trainshards.core.permutation import positions_of, rows_at
from trainshards.errors import UsageError
from trainshards.loaders.order import BlockOrder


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
