"""A sampler's state, without any framework."""

import itertools
import json
import shutil

import numpy as np
import pytest

import trainshards
from tests.support.numbered import flat, numbered, order
from tests.support.outputs import shard_paths
from trainshards import EvalSampler, JobError, TrainSampler, mix
from trainshards.loaders.order import Epoch, Order


def stopped(sampler, steps):
    """Gives the rows of so many steps, and the state after them as a checkpoint would hold it."""
    batches = itertools.chain.from_iterable(itertools.repeat(sampler))
    return flat(itertools.islice(batches, steps)), json.loads(json.dumps(sampler.state_dict()))


def resumed(rows, batch_size, state, **options):
    sampler = TrainSampler(rows, batch_size, **options)
    sampler.load_state_dict(state)
    return sampler


@pytest.mark.parametrize("batch_size", [1, 4, 7, 50])
@pytest.mark.parametrize("steps", [0, 1, 6, 9, 18])
def test_a_state_resumes_anywhere_and_the_length_never_changes(steps, batch_size):
    seen, state = stopped(TrainSampler(23, 4), steps)
    sampler, length = resumed(23, batch_size, state), -(-23 // batch_size)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        assert len(sampler) == length
        batches = list(sampler)
        if epoch == 0 and steps % 6:
            assert len(batches) == -(-(23 - steps % 6 * 4) // batch_size)
        else:
            assert len(batches) == length
        seen += flat(batches)
    assert seen == order(23, len(seen))


@pytest.mark.parametrize("consumed", [0, 12])
def test_a_look_at_a_batch_moves_nothing(forty, consumed):
    sampler = TrainSampler(mix({forty: 1}, rows=40), 4, consumed=consumed)
    assert next(iter(sampler)) == next(iter(sampler))
    seen = []
    for batch in sampler:
        seen += batch
        next(iter(sampler))
    assert seen == list(range(consumed, 40))
    assert flat(sampler) == order(40, 80)[40:]


def test_a_training_of_nothing_but_looks_is_stopped():
    sampler = TrainSampler(40, 4)
    with pytest.raises(JobError, match="only their first batch"):
        for _ in range(30):
            next(iter(sampler))


@pytest.mark.parametrize("block_size", [None, 3])
def test_after_appending_the_epoch_goes_on_and_the_next_has_all_rows(forty, grown, block_size):
    options = {"block_size": block_size}
    seen, state = stopped(TrainSampler(trainshards.open(forty), 4, **options), 13)
    for steps in (3, 20, 40):  # in the old epoch, in the next, and in the one after that
        rows, state = stopped(resumed(trainshards.open(grown), 2, state, **options), steps)
        seen += rows
    assert seen[:80] == order(40, 80, **options)
    assert seen[80:] == order(50, 198, **options)[100:]


def test_the_windows_that_are_fetched_ahead_hold_the_rows_of_a_grown_order():
    grown = Order(90, 1, 2, False, Epoch(number=3, start=120, rows=40))
    for position in range(120, 340):
        fetched = flat(run.rows for run in grown.runs_in(grown.window_of(position)))
        assert grown.rows_at(np.array([position]))[0] in fetched


def test_a_state_is_refused_after_any_other_change(forty, grown, other):
    rows = trainshards.open(forty)
    _, state = stopped(TrainSampler(rows, 4), 3)
    for data in (trainshards.open(other), 50, mix({forty: 1})):
        with pytest.raises(JobError, match="other data"):
            resumed(data, 4, state)
    with pytest.raises(JobError, match="other data"):
        resumed(rows, 4, TrainSampler(trainshards.open(grown), 4).state_dict())
    with pytest.raises(JobError, match="seed=0"):
        resumed(rows, 4, state, seed=1)
    with pytest.raises(JobError, match="block_size=None"):
        resumed(rows, 4, state, block_size=2)
    with pytest.raises(JobError, match="not the state"):
        resumed(rows, 4, EvalSampler(rows, 4).state_dict())


def test_files_without_a_manifest_are_known_by_their_rows(tmp_path):
    def bare(name, numbers):
        folder = shard_paths(numbered(tmp_path / name, numbers, format="megatron"))[0].parent
        return shutil.copytree(folder, tmp_path / f"bare-{name}")

    first = bare("first", range(9))
    seen, state = stopped(TrainSampler(trainshards.open(first), 3), 1)
    moved = trainshards.open(first.rename(tmp_path / "moved"))
    assert seen + flat(resumed(moved, 3, state)) == order(9, 9)
    with pytest.raises(JobError, match="other data"):
        resumed(trainshards.open(bare("second", range(1, 10))), 3, state)


def test_a_mixture_may_change_only_where_the_training_has_not_been(forty, grown, other):
    _, state = stopped(TrainSampler(mix({forty: 1}, rows=20), 4), 5)
    longer = mix({forty: 1}, rows=60, schedule={20: {forty: 1, other: 1}})
    assert flat(resumed(longer, 4, state)) == list(range(20, 60))
    for changed in (
        mix({forty: 1}, rows=20, seed=1),
        mix({forty: 1}, rows=16),
        mix({grown: 1}, rows=20),
        mix({forty: 1}, rows=20, schedule={8: {forty: 1, other: 1}}),
    ):
        with pytest.raises(JobError, match="other data"):
            resumed(changed, 4, state)


def test_an_evaluation_resumes_on_every_rank_from_one_state():
    _, state = stopped(EvalSampler(11, 2, world_size=2), 1)
    sampler = EvalSampler(11, 3, rank=1, world_size=2)
    sampler.load_state_dict(state)
    assert [list(sampler), list(sampler)] == [[[5, 7, 9]], [[1, 3, 5], [7, 9]]]
    with pytest.raises(JobError, match="world_size=2"):
        EvalSampler(11, 2).load_state_dict(state)


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("rows", [2, 7, 13, 18])
def test_an_evaluation_has_each_row_once_wherever_its_ranks_saved(rows, hosts):
    def ranks():
        return [EvalSampler(rows, 2, rank=rank, world_size=3, hosts=hosts) for rank in range(3)]

    done = ranks()
    whole = list(map(list, done))
    assert sorted(row for own in whole for batch in own for row in batch) == list(range(rows))
    _, midway = stopped(ranks()[0], 1)
    for old, new, batches in zip(done, ranks(), whole, strict=True):
        new.load_state_dict(old.state_dict())  # its own, though it had fewer batches than others
        assert list(new) == batches
        new.load_state_dict(midway)
        assert list(new) == (batches[1:] if rows > 6 else batches)
