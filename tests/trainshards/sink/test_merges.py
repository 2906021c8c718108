"""A large shuffle, with its sizes scaled down."""

import random

import numpy as np
import pytest

from beam_jobs import codegeex
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import run
from tests.support.outputs import contents_of, rows_of
from trainshards import storage
from trainshards.core.arrays import Ragged
from trainshards.core.chunk import Chunk, ChunkKey, Places
from trainshards.core.columns import make_table, token_column
from trainshards.errors import JobError
from trainshards.formats import formats_named
from trainshards.sink import shuffle
from trainshards.sink.layout.merges import merge
from trainshards.sink.layout.plan import lay_out
from trainshards.sink.layout.tally import tally_group
from trainshards.sink.provenance.identity import make_identity
from trainshards.sink.staging.chunks import stage_chunk
from trainshards.sink.target import Target
from trainshards.sink.writing import tables_of
from transforms import two_pass


def staged(folder, lengths_by_chunk, shards):
    """Each row is its own number, repeated."""
    target = Target(folder, formats_named("megatron"), make_identity("test", {}), shards, 3)
    receipts, first = [], 0
    for number, lengths in enumerate(lengths_by_chunk):
        ids = np.arange(first, first := first + len(lengths))
        rows = Ragged.from_lengths(np.repeat(ids, lengths), lengths)
        table = make_table({token_column("input_ids"): rows.to_arrow()})
        chunk = Chunk(table, Places.within("in", "line", ids), key=ChunkKey((number, 0)))
        receipts.append(stage_chunk(target, chunk))
    return target, receipts


def shuffled(target, receipts):
    """Gives the rows' numbers, and how often they were merged."""
    layout = lay_out(target, [tally_group(target, 0, [one.name for one in receipts])])
    for task in layout.merges:
        merge(target, task)
    tables = (table for task in layout.tasks for table in tables_of(target, task))
    rows = (Ragged.from_arrow(table["input_ids"]) for table in tables)
    order = np.concatenate([values[offsets[1:] - 1] for values, offsets in rows])
    return order.tolist(), max((task.level for task in layout.merges), default=0)


def scale_down(monkeypatch, section, window):
    monkeypatch.setattr(shuffle, "SECTION_BYTES", section)
    monkeypatch.setattr(shuffle, "WINDOW_BYTES", window)


@pytest.mark.parametrize("seed", range(20))
def test_merges_keep_the_order(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(shuffle, "_BLOCK_ROWS", chance.choice([50, 2**20]))
    monkeypatch.setattr("trainshards.sink.layout.merges._ROWS_PER_MAP", chance.choice([30, 2**22]))
    counts = [60, 60, *chance.choices([1, 2, 15, 60], k=chance.choice([3, 8, 30]))]
    lengths = [chance.choices([1, 3, 20, 400], [9, 9, 9, 1], k=count) for count in counts]
    target, receipts = staged(tmp_path, lengths, chance.choice([1, 3, 40]))
    expected, merges = shuffled(target, receipts)
    assert sorted(expected) == list(range(sum(counts))) and not merges
    scale_down(monkeypatch, 64, chance.choice([512, 1024]))
    order, merges = shuffled(target, receipts)
    assert order == expected and merges


@pytest.mark.slow
@pytest.mark.parametrize(("chunks", "merges"), [(12, 0), (120, 1), (1200, 2)])
def test_the_cost_for_each_byte_is_bounded(tmp_path, monkeypatch, chunks, merges):
    """Sections of 16 KiB stand for 128, and the widest fan-in is 16 instead of 256."""
    scale_down(monkeypatch, section := 2**14, window := 2**20)
    target, receipts = staged(tmp_path, [[500] * 128] * chunks, 1 + chunks // 16)
    size = sum(one.stats.size + one.origin_bytes for one in receipts)
    reads, read_range = [], storage.read_range
    assert size > window

    def counted(path, span):
        reads.append(len(span))
        return read_range(path, span)

    monkeypatch.setattr(storage, "read_range", counted)
    order, merged = shuffled(target, receipts)
    assert (sorted(order), merged) == (list(range(128 * chunks)), merges)
    assert size < sum(reads) < 4.1 * size  # each of these small sections repeats the schema
    # Two requests find a chunk's receipt. Each pass makes four for the eight sections of a "MiB".
    assert len(reads) - 2 * chunks < (1 + merges) * 4 * size / (8 * section)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setattr(codegeex, "_TOKENS_PER_CHUNK", 16 * 256)
    database = codegeex_lmdb(tmp_path / "db", [[n] * 8 for n in range(200)])
    flags = {"input": database, "seq_length": 7, "shuffle": True, "validation_fraction": 0.3}
    flags |= {"format": "mindrecord,megatron", "num_shards": 3}
    run("codegeex", **flags, output=tmp_path / "direct")
    scale_down(monkeypatch, 32, 256)
    return flags | {"output": tmp_path / "out"}


def test_a_stopped_job_keeps_its_sound_merges_and_gives_the_same_bytes(tmp_path, flags):
    def stop(*_):
        raise JobError("stopped")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(two_pass, "write_shard", stop)
        run("codegeex", **flags)
    cut, gone, *kept = sorted(tmp_path.glob("out/.beam-jobs/*/merges/*/[12]-*/*"))
    cut.write_bytes(b"\0" * 9 + cut.read_bytes()[9:])
    gone.unlink()
    written, write = [], storage.write_atomically
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            storage, "write_atomically", lambda p, *a, **k: written.append(p) or write(p, *a, **k)
        )
        run("codegeex", **flags)
    assert {cut, gone} == set(written) & {cut, gone, *kept}
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "direct")


@pytest.mark.slow
def test_numbered_columns(tmp_path, monkeypatch, many_portions):
    records = [{"context": [n] * 9, "completion": [n]} for n in range(100)]
    flags = {"input": write_jsonl(tmp_path / "in", records), "max_seq_length": 12, "shuffle": True}
    run("finetune", **flags, output=tmp_path / "direct")
    scale_down(monkeypatch, 32, 256)
    run("finetune", **flags, output=tmp_path / "merged")
    assert rows_of(tmp_path / "merged") == rows_of(tmp_path / "direct")
