"""beam_jobs.run: a pipeline of one's own has all that a job has."""

import functools
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import apache_beam as beam
import pytest

import beam_jobs
from beam_jobs.__main__ import JOBS
from tests.support.every_job import flags_for
from tests.support.inputs import write_jsonl
from tests.support.jobs import arguments, run, run_pipeline, written
from tests.support.outputs import contents_of, manifest_of, rows_of
from trainshards import JobError
from trainshards.sink.publishing.lock import locked
from transforms import (
    FilterRows,
    MapRows,
    ReadDocuments,
    SplitValidation,
    WriteToParquet,
    WriteToShards,
)

SCRIPT = """
import os, sys, apache_beam as beam, beam_jobs
from transforms import MapRows, ReadDocuments, WriteToParquet

def mark(row):
    if row["n"] == int(os.environ.get("FAIL", -1)):
        raise KeyError("unlucky")
    return {"n": row["n"], "pid": os.getpid()}

def pipeline(p, name="out"):
    return p | ReadDocuments("in.jsonl", keep=["n"]) | MapRows(mark) | WriteToParquet(name)
"""


@pytest.fixture
def source(tmp_path, many_portions):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "n": n} for n in range(200)])


@pytest.fixture
def script(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "a" * 9000, "n": n} for n in range(400)])

    def call(ending, *words, status=0):
        (tmp_path / "mine.py").write_text(SCRIPT + ending)
        line = [sys.executable, "mine.py", *words]
        ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended

    return call


@pytest.mark.slow
def test_workers_summary_status_and_up_to_date(tmp_path, script, monkeypatch):
    ending = "beam_jobs.run(pipeline); print('and on')"
    monkeypatch.setenv("FAIL", "399")
    failed = script(ending, "--direct_num_workers=1", status=1)
    assert failed.stderr.startswith(
        f"Error: The step 'mark' failed on {tmp_path}/in.jsonl, line 400:"
    )
    assert "KeyError: 'unlucky'" in failed.stderr
    assert "and on" not in failed.stdout
    monkeypatch.delenv("FAIL")
    resumed = script(ending)
    assert re.search("Kept [1-9]", resumed.stderr)
    assert "400 read, 0 rejected" in resumed.stdout
    assert resumed.stdout.endswith("and on\n")
    assert [row["n"] for row in rows_of(tmp_path / "out")] == list(range(400))
    assert "is up to date" in script(ending).stdout
    assert "Did you mean --overwrite?" in script(ending, "--overwirte", status=2).stderr


@pytest.mark.slow
def test_several_runs_in_one_process_use_every_worker(tmp_path, script):
    ending = """
beam_jobs.run(pipeline, ["--direct_num_workers=2"])
beam_jobs.run(lambda p: pipeline(p, "second"), ["--direct_num_workers=2"])
with beam.Pipeline(beam_jobs.LocalRunner(2)) as p:
    pipeline(p, "plain")
"""
    assert script(ending).stderr == ""
    for name in ("out", "second", "plain"):
        assert len({row["pid"] for row in rows_of(tmp_path / name)}) == 2


@pytest.mark.slow
def test_the_local_runner_serves_a_test_pipeline():
    from apache_beam.testing.test_pipeline import TestPipeline
    from apache_beam.testing.util import assert_that, equal_to

    def check(expected):
        with TestPipeline(beam_jobs.LocalRunner(1), argv=[]) as p:
            assert_that(p | beam.Create([1, 2]) | beam.Map(str), equal_to(expected))

    check(["1", "2"])
    with pytest.raises(RuntimeError, match="Failed assert"):
        check(["1"])


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_copy_of_a_job_takes_a_step(tmp_path, job):
    flags = flags_for(job, tmp_path / "in") | {"validation_fraction": 0.3, "shuffle": True}
    original = run(job, **flags, output=tmp_path / "original")
    code = Path(beam_jobs.__file__).with_name(f"{job}.py").read_text()
    step = '| __import__("transforms").FilterRows(lambda row: True) | WriteToShards('
    (tmp_path / "mine.py").write_text(code.replace("| WriteToShards(", step))
    line = [sys.executable, tmp_path / "mine.py", *arguments(flags | {"output": tmp_path / "copy"})]
    subprocess.run(line, check=True, capture_output=True)
    copy = manifest_of(tmp_path / "copy")
    steps = sorted([*original.manifest["counts_by_step"], "FilterRows"])
    assert (copy["job"], sorted(copy["counts_by_step"])) == ("pipeline", steps)
    assert copy["shards"] == original.manifest["shards"]


def shifted(source, amount, fail_at, **options):
    """`fail_at` is a file, so that the step stays the same when it is gone."""

    def shift(row):
        if row["n"] == 150 and fail_at.exists():
            raise OSError("stopped")
        return row | {"n": row["n"] + amount}

    return lambda p: (
        p
        | ReadDocuments(source, keep=["n"])
        | SplitValidation(0.2, by="place")
        | MapRows(shift, **options)
    )


def numbers_in(out):
    return sorted(
        row["n"] for split in ("train", "validation") for row in rows_of(out, split=split)
    )


@pytest.mark.parametrize(("amount", "message"), [(1, "Kept "), (2, "code of shift")])
def test_only_an_unchanged_step_resumes(tmp_path, source, capsys, amount, message):
    (stop := tmp_path / "stop").touch()
    with pytest.raises(JobError, match="stopped"):
        written(shifted(source, 1, stop), tmp_path / "out")
    stop.unlink()
    out = written(shifted(source, amount, stop), tmp_path / "out")
    assert message in capsys.readouterr().err
    assert numbers_in(out) == list(range(amount, 200 + amount))
    assert contents_of(out) == contents_of(
        written(shifted(source, amount, stop), tmp_path / "fresh")
    )


def test_a_changed_step_is_another_output(tmp_path, source):
    out, stop = tmp_path / "out", tmp_path / "stop"
    written(shifted(source, 1, stop), out)
    with pytest.raises(JobError, match=r"code of shift, or a value that it uses.*\n.*--overwrite"):
        written(shifted(source, 2, stop), out)
    with pytest.raises(JobError, match=r"the steps were ReadDocuments \| SplitValidation \| shift"):
        written(lambda p: p | ReadDocuments(source), out)
    assert numbers_in(written(shifted(source, 2, stop, version=1), out, overwrite=True))[0] == 2
    assert numbers_in(written(shifted(source, 3, stop, version=1), out))[0] == 2
    with pytest.raises(JobError, match="in shift, version was 1, and is now 2"):
        written(shifted(source, 3, stop, version=2), out)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (beam.Map(lambda chunk: chunk), "is not one of our steps"),
        (FilterRows(lambda row: eval("True")), "it uses eval()"),
    ],
)
def test_what_cannot_be_described_is_never_up_to_date(tmp_path, source, capsys, step, cause):
    def pipeline(p):
        return p | ReadDocuments(source) | step | WriteToParquet(tmp_path / "out")

    assert run_pipeline(pipeline)[0].manifest["counts"]["rows_written"] == 200
    assert cause in capsys.readouterr().err
    with pytest.raises(JobError, match="--overwrite"):
        run_pipeline(pipeline)
    assert run_pipeline(pipeline, overwrite=True)[0].is_new


def test_a_correction_is_named(tmp_path, source, monkeypatch):
    written(lambda p: p | ReadDocuments(source), tmp_path / "out")
    monkeypatch.setattr(ReadDocuments, "revision", 1)
    with pytest.raises(JobError, match="corrects the rows of ReadDocuments"):
        written(lambda p: p | ReadDocuments(source), tmp_path / "out")


def test_the_lock_and_the_output_among_the_input(tmp_path, source):
    def pipeline(p):
        return p | ReadDocuments(tmp_path) | WriteToShards(tmp_path / "out", "jsonl")

    with locked(tmp_path / "out"), pytest.raises(JobError, match="Another run"):
        run_pipeline(pipeline)
    assert [run_pipeline(pipeline)[0].is_new for _ in range(2)] == [True, False]


def test_a_pipeline_without_our_sink(tmp_path, source):
    with pytest.raises(JobError, match="writes nothing"):
        run_pipeline(lambda p: p | ReadDocuments(source))
    run_pipeline(lambda p: p | beam.Create(["a"]) | beam.Map((tmp_path / "seen").write_text))
    assert (tmp_path / "seen").read_text() == "a"


def test_a_function_that_cannot_reach_the_workers(tmp_path, source):
    numbers = (n for n in range(3))
    with pytest.raises(JobError, match="'MapRows' cannot be sent to the workers"):
        written(
            lambda p: p | ReadDocuments(source) | MapRows(lambda row: {"n": next(numbers)}),
            tmp_path / "out",
        )


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["DirectRunner", "DaskRunner"])
def test_the_workers_see_what_the_program_set_in_a_module(tmp_path, script, runner):
    (tmp_path / "rules.py").write_text("LEAST = 0\ndef is_good(row): return row['n'] >= LEAST")
    ending = """
import rules, transforms
def strict(p):
    rules.LEAST = 390
    rows = p | ReadDocuments("in.jsonl", keep=["n"])
    return rows | transforms.FilterRows(rules.is_good) | WriteToParquet("out")
beam_jobs.run(strict)
"""
    assert "390 filtered" in script(ending, f"--runner={runner}").stdout


def test_options_of_ones_own(tmp_path, source):
    @dataclass(frozen=True)
    class Options:
        weights: list[float]
        mode: Literal["a", "b"] = "a"
        overwrite: bool = False
        least: int = 0
        verbose: bool = beam_jobs.option(False, effect="none")
        token: str = beam_jobs.option("", effect="unrecorded")

    def pipeline(p, options, **version):
        keep = FilterRows(lambda row: row["n"] >= options.least, **version)
        return p | ReadDocuments(source, keep=["n"]) | keep | WriteToParquet(tmp_path / "out")

    def result(function=pipeline, **flags):
        return run_pipeline(function, options=Options, weights="1,1", mode="b", **flags)[0]

    settings = result(token="secret").manifest["settings"]
    assert (settings["weights"], settings["mode"], "token" in settings) == ([1, 1], "b", False)
    assert not result(verbose=True).is_new
    versioned = functools.partial(pipeline, version=1)
    assert result(versioned, overwrite=True).manifest["counts"]["rows_written"] == 200
    assert result(versioned, overwrite=True, least=50).manifest["counts"]["rows_written"] == 150


def test_a_shared_flag_that_the_pipeline_ignores_is_refused(tmp_path, source):
    def pipeline(p, options):
        return p | ReadDocuments(options.input) | WriteToShards(options.output, options.format)

    flags = {"input": source, "output": tmp_path / "out", "format": "jsonl", "shuffle": True}
    with pytest.raises(JobError, match="--shuffle is given, and the pipeline does not pass"):
        run_pipeline(pipeline, options=beam_jobs.JobOptions, **flags)
