"""Operations on ragged rows, beside the same on lists."""

import random

import numpy as np
import pytest

from trainshards.core.arrays import Ragged, narrowed, surrounded


@pytest.mark.parametrize("seed", range(30))
def test_each_row_is_surrounded(seed):
    chance = random.Random(seed)
    lists = [
        chance.choices(range(chance.choice([9, 999, 99_999])), k=chance.choice([0, 0, 1, 3]))
        for _ in range(chance.randint(2, 9))
    ]
    before, after, *rows = (narrowed(np.array(ids, np.int64)) for ids in lists)
    found = surrounded(Ragged.from_rows(rows), before, after)
    assert found.to_arrow().to_pylist() == [lists[0] + row + lists[1] for row in lists[2:]]
