"""Caps, whole sources and schedules, judged by the rows that the mixture then gives."""

import random

import numpy as np
import pytest

import trainshards
from tests.support.corpora import corpus, documents
from trainshards.catalog.blending import deal_for
from trainshards.core.blend import Blend
from trainshards.errors import JobError
from trainshards.inputs.mixture import draw

SIZES, NAMES = np.array([300, 40, 100]), "abc"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [
        corpus(folder / name, documents(size, 1000 * n, 10 + 20 * n), format="megatron")
        for n, (name, size) in enumerate(zip(NAMES, SIZES, strict=True))
    ]


def drawn(sources, seed=0, shares_of=None, **options):
    """Gives each row's source, its index there and its tokens, and the stages' first rows."""
    blend = Blend(**options)
    blend.check(NAMES)
    mixture = trainshards.mix(dict.fromkeys(sources, 1), seed, shares_of=shares_of, rows=1)
    deal = deal_for(mixture, blend, NAMES)
    table, owners, indices = draw(mixture._dealt(deal.phases), range(deal.rows))
    return owners, indices, np.array(list(map(len, table["input_ids"]))), deal.stage_starts


@pytest.mark.parametrize("seed", range(12))
def test_caps_and_whole_sources_hold_to_the_row(sources, seed):
    chance = random.Random(seed)
    cap, epochs = chance.choice([0.5, 1, 2]), chance.choice([1, 2])
    unit, length = chance.choice([("tokens", 40_000), ("rows", 3000)])
    owners, indices, tokens, _ = drawn(
        sources,
        seed,
        chance.choice(["tokens", "rows"]),
        weights=[chance.uniform(1, 2), chance.uniform(1, 3), None],
        max_epochs=[None, cap, None],
        epochs=[None, None, epochs],
        schedule=[f"{length // 2}{unit}=1:5:-"] if seed % 2 else [],
        **{unit: length},
    )
    assert (np.bincount(indices[owners == 2], minlength=100) == epochs).all()
    assert 40 * cap - 2 <= (owners == 1).sum() <= 40 * cap
    assert (tokens.sum() if unit == "tokens" else len(owners)) == pytest.approx(length, rel=0.01)
    for source in (2,) if seed % 2 else (1, 2):  # each lasts to the end
        assert np.flatnonzero(owners == source).mean() / len(owners) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("shares_of", ["tokens", "rows"])
def test_without_weights_each_row_comes_once(sources, shares_of):
    owners, indices, *_ = drawn(sources, shares_of=shares_of)
    assert len(set(zip(owners, indices, strict=True))) == len(owners) == SIZES.sum()


def test_the_others_keep_their_ratio_and_a_cap_that_is_not_reached_changes_nothing(sources):
    owners, _, tokens, _ = drawn(sources, weights=[6, 3, 1], max_tokens=[None, 500, 10**6])
    a, b, c = np.bincount(owners, tokens)
    assert 470 <= b <= 500 and a / c == pytest.approx(6, rel=0.02)
    assert (np.bincount(owners) >= SIZES)[[0, 2]].all()


def test_weights_change_at_a_token(sources):
    owners, _, tokens, (_, row) = drawn(
        sources, weights=[1, 1, 0], tokens=9000, schedule=["6000tokens=1:0:2"]
    )
    assert np.bincount(owners[:row], tokens[:row]) == pytest.approx([3000, 3000], abs=40)
    assert np.bincount(owners[row:], tokens[row:]) == pytest.approx([1000, 0, 2000], abs=60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, 1], "max_epochs": [1, 1, 2]}, r"need 999 rows .* only 540 \(a 300, b"),
        (
            {"weights": [1, 1, 1], "max_epochs": [None, 1, None], "schedule": ["900rows=0:1:0"]},
            "only 40",
        ),
        ({}, "`rows` is 999, and the sources without a weight give 440"),
        ({"weights": [None, 1, 1], "epochs": [4, None, None]}, "without a weight give 1,200"),
    ],
)
def test_what_cannot_hold_is_told_in_numbers(sources, options, message):
    with pytest.raises(JobError, match=message):
        drawn(sources, rows=999, **options)
