"""Running a command again is always safe."""

import os
import shutil

import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs import codegeex
from tests.support.inputs import codegeex_lmdb, token_rows
from tests.support.jobs import run
from tests.support.outputs import assert_manifest_describes, contents_of, ids_of
from trainshards.errors import JobError
from trainshards.inputs.lmdb.portion import LMDBPortion
from trainshards.sink.publishing.lock import locked
from transforms import two_pass


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """Five chunks of four rows."""
    monkeypatch.setattr(codegeex, "_TOKENS_PER_CHUNK", 4 * 256)
    database = codegeex_lmdb(tmp_path / "db", token_rows(20))
    return {"input": database, "output": tmp_path / "out", "seq_length": 7, "num_shards": 2}


@pytest.fixture
def undisturbed(tmp_path, flags):
    run("codegeex", **flags | {"output": tmp_path / "undisturbed"})
    return contents_of(tmp_path / "undisturbed")


@pytest.fixture
def portions_read(monkeypatch):
    seen, read = [], LMDBPortion.read
    monkeypatch.setattr(LMDBPortion, "read", lambda portion: seen.append(portion) or read(portion))
    return seen


def fail_in(step, flags):
    def fail(*_):
        raise JobError("stopped")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(two_pass, step, fail)
        run("codegeex", **flags)


def staged_chunks(flags):
    return sorted(flags["output"].glob(".beam-jobs/*/chunks/*/*"))


def test_staged_chunks_are_not_made_again(flags, undisturbed, portions_read, capsys):
    fail_in("write_shard", flags)
    staged_chunks(flags)[3].unlink()
    portions_read.clear()
    run("codegeex", **flags)
    assert len(portions_read) == 1
    assert "Kept 4 chunks with 16 records." in capsys.readouterr().err
    assert contents_of(flags["output"]) == undisturbed


@pytest.mark.parametrize("place", [0, 300, -30, -1])
@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_chunk_is_made_again(flags, undisturbed, portions_read, damage, place):
    fail_in("write_shard", flags)
    chunk = staged_chunks(flags)[1]
    content = bytearray(chunk.read_bytes())
    content[place] ^= 1
    chunk.write_bytes(content[:place] if damage == "cut" else content)
    portions_read.clear()
    run("codegeex", **flags)
    assert len(portions_read) == 1
    assert contents_of(flags["output"]) == undisturbed


def test_a_damaged_waiting_shard_is_made_again(flags, undisturbed):
    fail_in("publish", flags)
    shard = next(flags["output"].glob(".beam-jobs/*/files/train/*.mindrecord"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xaa")
    run("codegeex", **flags)
    assert contents_of(flags["output"]) == undisturbed


def test_every_step_twice_changes_nothing(flags, undisturbed, monkeypatch):
    calls = []

    def twice(step):
        def call(*arguments):
            arguments = [list(a) if hasattr(a, "__next__") else a for a in arguments]
            calls.append(step.__name__)
            first, second = step(*arguments), step(*arguments)
            assert step.__name__ == "lay_out" or first == second
            return second

        return call

    for name in ("stage_chunk", "lay_out", "write_shard", "publish"):
        monkeypatch.setattr(two_pass, name, twice(getattr(two_pass, name)))
    run("codegeex", **flags)
    assert len(set(calls)) == 4
    assert contents_of(flags["output"]) == undisturbed


def test_a_runner_that_repeats_every_bundle(flags, undisturbed):
    run("codegeex", FnApiRunner(bundle_repeat=1), **flags)
    assert contents_of(flags["output"]) == undisturbed


def test_a_finished_output_is_up_to_date(flags, portions_read):
    assert run("codegeex", **flags).is_new
    portions_read.clear()
    for more in ({}, {"direct_num_workers": 7}, {"overwrite": True}):
        assert not run("codegeex", **flags, **more).is_new
    assert not portions_read


def test_an_output_that_lost_a_shard_is_made_again(flags, undisturbed, capsys):
    run("codegeex", **flags)
    next(flags["output"].glob("train/*.db")).unlink()
    assert run("codegeex", **flags).is_new
    assert "is missing" in capsys.readouterr().err
    assert contents_of(flags["output"]) == undisturbed


def test_a_change_is_refused_and_named(flags, undisturbed):
    run("codegeex", **flags)
    with pytest.raises(JobError, match=r"--seq_length was 7, and is now 9\n.*--overwrite"):
        run("codegeex", **flags | {"seq_length": 9})
    shutil.rmtree(flags["input"])
    codegeex_lmdb(flags["input"], [[5] * 8] * 20)
    with pytest.raises(JobError, match=r"data.mdb was modified\n.*--overwrite"):
        run("codegeex", **flags)
    assert contents_of(flags["output"]) == undisturbed


def test_unfinished_work_is_never_mixed_with_other_input(flags, capsys):
    fail_in("write_shard", flags)
    shutil.rmtree(flags["input"])
    codegeex_lmdb(flags["input"], [[5] * 8] * 20)
    run("codegeex", **flags)
    assert "Not using unfinished work, since the input" in capsys.readouterr().err
    assert ids_of(flags["output"]) == [[5] * 8] * 20
    assert not (flags["output"] / ".beam-jobs").exists()


def test_overwrite_keeps_the_old_output_until_the_new_is_written(flags, undisturbed):
    run("codegeex", **flags)
    new = flags | {"format": "parquet,mindrecord", "num_shards": 3, "overwrite": True}
    fail_in("publish", new)
    now = contents_of(flags["output"])
    assert {path: now[path] for path in undisturbed} == undisturbed
    assert not run("codegeex", **flags).is_new
    assert len(staged_chunks(flags)) == 5  # asking for the old output did not discard the new work
    run("codegeex", **new)
    assert_manifest_describes(flags["output"])
    assert not (flags["output"] / "train").exists()


@pytest.mark.parametrize("name", ["thesis.tex", "train/mine.mindrecord", "manifest.json"])
def test_somebody_elses_files_are_never_cleared(flags, name):
    if name.startswith("train"):
        run("codegeex", **flags)
    (flags["output"] / name).parent.mkdir(exist_ok=True)
    (flags["output"] / name).write_text("{}")
    before = contents_of(flags["output"])
    with pytest.raises(
        JobError, match=f"{name}(, which beam-jobs did not write| is damaged, or another)"
    ):
        run("codegeex", **flags | {"seq_length": 3, "overwrite": True})
    assert contents_of(flags["output"]) == before


def test_the_input_is_never_cleared(flags, tmp_path):
    before = contents_of(tmp_path)
    for output in (flags["input"], tmp_path):
        with pytest.raises(JobError, match="the job's own input"):
            run("codegeex", **flags | {"output": output, "overwrite": True})
    assert contents_of(tmp_path) == before


def test_an_output_inside_the_input_folder_is_not_read(flags, tmp_path):
    assert run("codegeex", **flags | {"input": tmp_path}).is_new
    assert not run("codegeex", **flags | {"input": tmp_path}).is_new


def test_a_second_run_is_refused_while_the_first_lives(flags):
    with locked(flags["output"]), pytest.raises(JobError, match=f"process {os.getpid()}"):
        run("codegeex", **flags)
    assert run("codegeex", **flags).is_new
