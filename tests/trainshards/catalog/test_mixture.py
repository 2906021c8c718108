import itertools
import pickle
import random
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

import trainshards
from tests.support.corpora import EOD, corpus, documents
from tests.support.tokenizers import BERT, GPT2
from trainshards import EvalSampler, JobError, TrainSampler, mix
from trainshards.core.interleaving import Interleaving
from trainshards.core.token_interleaving import RowLengths, TokenInterleaving

CODE, WEB = documents(30), documents(100, 1000)


@pytest.fixture
def code(tmp_path):
    return corpus(tmp_path / "code", CODE, format="megatron", num_shards=3)


@pytest.fixture
def web(tmp_path):
    return corpus(tmp_path / "web", WEB, format="mindrecord")


def numbers_in(rows):
    return [int(row["input_ids"][0]) for row in rows]


@pytest.mark.parametrize("seed", range(40))
def test_every_prefix_has_each_share(seed):
    chance = random.Random(seed)
    count = chance.choice([2, 2, 3, 7, 40])
    firsts = [0, *chance.sample(range(1, 3000), chance.choice([0, 1, 20]))]
    draw = chance.choice(
        [chance.random, lambda: chance.randint(1, 9), lambda: chance.random() ** 6]
    )
    phases = {first: [draw() for _ in range(count)] for first in firsts}
    order = Interleaving(phases)
    sources, ranks = order.places(np.arange(3000))
    taken = np.cumsum(sources[:, np.newaxis] == np.arange(count), axis=0)
    weights = np.array([phases[max(f for f in firsts if f <= row)] for row in range(3000)])
    ideal = np.cumsum(weights / weights.sum(axis=1, keepdims=True), axis=0)
    assert np.abs(taken - ideal).max() <= (0.501 if count == 2 else 3)
    assert ranks.tolist() == (taken[np.arange(3000), sources] - 1).tolist()
    for stop in (1, 1234, *firsts[1:]):
        assert order.counts(stop).tolist() == taken[stop - 1].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_every_prefix_has_each_share_of_the_tokens(seed):
    chance = np.random.default_rng(seed)
    count, scale = chance.choice([1, 2, 3, 12]), chance.choice([0, 1.5])  # 0 makes ties
    lengths = [1 + chance.lognormal(scale * (n % 4), scale, 3000).astype(int) for n in range(count)]
    firsts = [0, *np.sort(chance.choice(range(1, 3000), chance.choice([0, 3]), replace=False))]
    phases = {
        int(first): np.roll([1, *chance.integers(0, 4, count - 1)], first) for first in firsts
    }
    order = TokenInterleaving(phases, [RowLengths(own, own.mean()) for own in lengths])
    sources, ranks = order.places(np.arange(3000))
    is_from = sources[:, np.newaxis] == np.arange(count)
    taken = np.cumsum(is_from, axis=0)
    assert ranks.tolist() == (taken[np.arange(3000), sources] - 1).tolist()
    for stop in (1, 256, 1234, *firsts[1:]):
        assert order.counts(stop).tolist() == taken[stop - 1].tolist()
    scattered = chance.integers(0, 3000, 9)
    assert order.places(scattered)[1].tolist() == ranks[scattered].tolist()
    tokens = is_from * np.array(lengths)[sources, ranks][:, np.newaxis]
    for start, stop in itertools.pairwise([*firsts, 3000]):
        shares, sums = phases[start] / phases[start].sum(), np.cumsum(tokens[start:stop], axis=0)
        errors = sums - sums.sum(axis=1, keepdims=True) * shares
        assert np.abs(errors).max() <= np.max(lengths)
        assert not sums[-1][shares == 0].any()


@pytest.mark.parametrize("format", ["megatron", "parquet", "mindrecord"])
def test_shares_of_the_tokens_hold_beyond_the_rows_that_are_measured(tmp_path, monkeypatch, format):
    monkeypatch.setattr("trainshards.catalog.measuring._DOCUMENTS_MEASURED", 50)
    # A sample would miss the few long documents.
    skewed = corpus(tmp_path / "a", [[0]] * 997 + [[0] * 1000] * 3, format=format, num_shards=2)
    even = corpus(tmp_path / "b", [[1] * 5] * 100, format=format)
    mixture = mix({skewed: 0.4, even: 0.6}, rows=88_000)
    tokens = np.bincount(np.concatenate(mixture[:]["input_ids"]))
    assert tokens / tokens.sum() == pytest.approx([0.4, 0.6], abs=0.01)
    assert [source.tokens for source in mixture.sources] == pytest.approx(tokens, rel=0.03)


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("shares_of", ["rows", "tokens"])
def test_by_blocks_the_shares_the_schedule_and_the_epochs_hold(code, web, shares_of, hosts):
    options = {"shares_of": shares_of, "block_size": 2, "hosts": hosts, "rows": 1001}
    mixture = mix({code: 0.25, web: 0.75}, schedule={899: {code: 1}}, **options)
    rows = mixture[:]["input_ids"]
    numbers = np.array([row[0] for row in rows])
    amounts = np.array([len(row) if shares_of == "tokens" else 1 for row in rows[:899]])
    assert amounts[numbers[:899] < 1000].sum() / amounts.sum() == pytest.approx(0.25, abs=0.01)
    assert (numbers[900:] < 1000).all()
    assert sorted(numbers[numbers >= 1000][:100]) == [document[0] for document in WEB]
    assert mixture.sources[0].rows == np.count_nonzero(numbers < 1000)
    sampler = TrainSampler(mixture, 7)
    first, second = (list(itertools.chain(*sampler)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(1001)) and first != second
    other = mix({code: 0.25, web: 0.75}, **options | {"block_size": 3})
    with pytest.raises(JobError, match="other data"):
        TrainSampler(other, 7).load_state_dict(sampler.state_dict(7))


def test_by_blocks_a_source_that_is_sorted_by_length_keeps_its_share(tmp_path, monkeypatch):
    monkeypatch.setattr("trainshards.catalog.measuring._PADDED_ROWS_MEASURED", 64)
    padded = {"seq_length": 40, "fit": "pad", "format": "megatron"}
    rising = corpus(tmp_path / "a", [[1] * (1 + n // 16) for n in range(512)], **padded)
    even = corpus(tmp_path / "b", [[2] * 5] * 100, **padded)
    mixture = mix({rising: 1, even: 1}, rows=40_000, block_size=256)
    counts = np.bincount(mixture[:]["input_ids"].ravel())
    tokens = counts[1:3] + np.array([source.rows for source in mixture.sources])  # with the EODs
    assert tokens / tokens.sum() == pytest.approx([0.5, 0.5], abs=0.02)


def test_shares_hold_after_trillions_of_rows():
    weights, stop = [0.123456789, 1 / 3, 0.7], 10**13
    exact = [Fraction(str(weight)) for weight in weights]
    for count, weight in zip(Interleaving({0: weights}).counts(stop), exact, strict=True):
        assert abs(int(count) - stop * weight / sum(exact)) < 2


def test_a_source_that_runs_out_starts_a_new_permutation(code, web):
    rows = list(mix({code: 0.3, web: 0.7}, rows=300, shares_of="rows"))
    assert all(row["input_ids"].tolist() in CODE + WEB for row in rows)
    own = [number for number in numbers_in(rows) if number < 1000]
    epochs = [own[:30], own[30:60], own[60:]]
    assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
    assert len({*map(tuple, epochs), tuple(range(30))}) == 4


def test_by_default_it_ends_when_all_are_read(code, web):
    mixture = mix({code: 1, web: 1})
    assert len(set(numbers_in(mixture))) == 130 > len(set(numbers_in(mixture)[:-1]))
    assert set(numbers_in(mix({code: 1, web: 0}))) == set(range(30))


def test_a_row_depends_on_the_seed_and_its_index_alone(code, web):
    weights = {code: 0.3, web: 0.7}
    short, endless = mix(weights, rows=200), mix(weights, rows=10**15)
    expected = numbers_in(short)
    assert numbers_in(endless.rows(range(200))) == expected
    assert numbers_in(endless[n] for n in range(199, -1, -1)) == expected[::-1]
    assert numbers_in(pickle.loads(pickle.dumps(short))) == expected
    assert numbers_in(mix({code: 3, trainshards.open(web): 7}, rows=200)) == expected
    assert numbers_in(mix(weights, seed=1, rows=200)) != expected
    assert short[-1]["input_ids"].tolist() == short[199:]["input_ids"][0].tolist()
    with pytest.raises(IndexError):
        short[200]
    far = [10**14 + n for n in (0, 1, 2**14, 2**20)]
    assert numbers_in(endless.rows(far)) == numbers_in(endless[n] for n in far)
    # Stored checkpoints rest on this order.
    by_rows = numbers_in(mix(weights, rows=6, shares_of="rows"))
    assert by_rows[:2] + by_rows[3:] == [1078, 20, 1072, 8, 1095]


def test_sources_that_are_packed_equally_full_keep_the_order_by_rows(tmp_path):
    folders = [corpus(tmp_path / f"{n}", documents(600, n), seq_length=31) for n in (0, 1000)]
    weights = dict(zip(folders, (0.3, 0.7), strict=True))
    assert numbers_in(mix(weights)) == numbers_in(mix(weights, shares_of="rows"))


def test_memory_does_not_grow(code, web):
    endless = mix({code: 1, web: 2}, rows=10**15)
    tracemalloc.start()
    for start in range(0, 40 * 2**14, 2**13):
        endless[start : start + 2]
    assert tracemalloc.get_traced_memory()[0] < 2**20
    tracemalloc.stop()


def test_a_schedule_changes_nothing_before_it(code, web, tmp_path):
    maths = corpus(tmp_path / "maths", documents(10, 2000))
    options = {"rows": 300, "shares_of": "rows"}
    plain = numbers_in(mix({code: 0.3, web: 0.7}, **options))
    schedule = {100: {maths: 1, code: 1}, 200: {web: 1}}
    changed = numbers_in(mix({code: 0.3, web: 0.7}, schedule=schedule, **options))
    assert changed[:100] == plain[:100]
    assert Counter(number // 1000 for number in changed[100:200]) == {0: 50, 2: 50}
    # A source goes on where it stopped.
    assert [n for n in changed if n // 1000 == 1] == [n for n in plain if n >= 1000][:170]


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 4), (3, 2), (8, 1)])
def test_a_sampler_keeps_its_order_and_resumes_on_any_world_size(code, web, world_size, batch_size):
    mixture = mix({code: 0.3, web: 0.7}, rows=64)
    options = {"world_size": world_size, "consumed": 16, "seed": 5}
    ranks = [TrainSampler(mixture, batch_size, rank=rank, **options) for rank in range(world_size)]
    first, second = (
        [i for step in zip(*ranks, strict=True) for b in step for i in b] for _ in "12"
    )
    assert first == list(range(16, 64))
    assert second[:64] != sorted(second[:64]) == list(range(64))
    assert list(itertools.chain(*EvalSampler(mixture, 5))) == list(range(64))


def test_it_tells_each_sources_tokens_and_repeats(tmp_path):
    folders = [
        corpus(tmp_path / name, rows, seq_length=63) for name, rows in (("a", CODE), ("b", WEB))
    ]
    mixture = mix(dict(zip(folders, (1, 3), strict=True)), rows=100)
    for source, folder, is_own in zip(mixture.sources, folders, (True, False), strict=True):
        rows = [row for row in mixture if (row["input_ids"][0] < 1000) == is_own]
        tokens = sum(row["seq_lengths"].sum() for row in rows)
        assert source == (str(folder), len(rows), tokens, len(rows) / len(trainshards.open(folder)))
    assert mixture.settings["eod_id"] == EOD


def test_sources_that_do_not_go_together(tmp_path, code):
    def made(name, rows=CODE, **flags):
        return corpus(tmp_path / name, rows, **flags)

    short, long = made("short", seq_length=15), made("long", seq_length=31)
    ended = made("ended", append_eod=True)
    for one, other, message in (
        (short, long, "are 16 long in .*short, and 32 in .*long"),
        (short, code, r"has the columns \['input_ids'\], and .*short has"),
        (
            made("gpt2", tokenizer=GPT2),
            made("bert", [[1]], tokenizer=BERT, eod_id=102),
            "different tokenizers",
        ),
        (ended, made("eod", eod_id=5, append_eod=True), "the EOD 50256, and .*eod has the EOD 5"),
        (code, ended, "code has documents without an EOD, and"),
        (*(made(f"{n}", trainer="trl", seq_length=n) for n in (16, 32)), "rows for 16 tokens, and"),
        (tmp_path / "gpt2/train", tmp_path / "bert/train", "different tokenizers"),
    ):
        with pytest.raises(JobError, match=message):
            mix({one: 1, other: 1})
    with pytest.raises(JobError, match=r"16 long in .*short, and \d+ to \d+ in .*code"):
        mix({short: 1, code: 1}, columns=["input_ids"])
    assert mix({short: 1, made("bare", seq_length=15, format="bin"): 1}, columns=["input_ids"])[:4][
        "input_ids"
    ].shape == (4, 16)


def test_wrong_arguments(code, web):
    for weights, options, message in (
        ({}, {}, "a weight above 0"),
        ({code: 0}, {}, "a weight above 0"),
        ({code: -1, web: 2}, {}, "a number from 0 up, got -1"),
        ({code: float("nan")}, {}, "got nan"),
        ({code: "1"}, {}, "got '1'"),
        ([code, web], {}, "must be a dict"),
        ({code: 1, f"{code}/": 1}, {}, "given twice"),
        ({mix({code: 1}): 1}, {}, "cannot be a source"),
        ({code: 1}, {"shares_of": "bytes"}, "tokens.*records.*rows"),
        ({code: 1}, {"rows": 0}, "rows"),
        ({code: 1}, {"schedule": {0: {web: 1}}}, "the schedule's row 0"),
        ({code: 1}, {"split": "validation"}, "no split 'validation'"),
    ):
        with pytest.raises(JobError, match=message):
            mix(weights, **options)
