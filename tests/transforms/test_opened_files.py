"""The files that a user's steps read decide whether earlier work still holds."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c
import pyarrow.csv
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run_pipeline
from tests.support.outputs import contents_of, manifest_of, rows_of
from trainshards import JobError
from transforms import FilterRows, ReadDocuments, WriteToParquet, two_pass

pytestmark = pytest.mark.usefixtures("many_portions")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": text} for text in "abc" * 40])
    Path("block.txt").write_text("a")


def job(predicate, version=None, **flags):
    step = FilterRows(predicate, version=version)
    return run_pipeline(lambda p: p | ReadDocuments("in") | step | WriteToParquet("out"), **flags)[
        0
    ]


def kept():
    return "".join(sorted({row["text"] for row in rows_of(Path("out"))}))


def stop_after_staging(predicate):
    def fail(*_):
        raise JobError("stopped")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(two_pass, "lay_out", fail)
        job(predicate)
    # The first chunk goes, which is the only one for which a cached read opens the file.
    min(Path("out").glob(".beam-jobs/*/chunks/*/*")).unlink()


def each_time(row):
    return row["text"] not in Path("block.txt").read_text()


@functools.cache
def blocked():
    return Path("block.txt").read_text()


def cached(row):
    return row["text"] not in blocked()


def in_a_thread(row):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(each_time, row).result()


def by_compiled_code(row):
    options = pyarrow.csv.ReadOptions(column_names=["text"])
    return row["text"] not in pyarrow.csv.read_csv("block.txt", options)["text"].to_pylist()


def test_compiled_code_and_a_path_that_is_put_together():
    folder = Path("lists")

    def predicate(row):
        return row["text"] not in pyarrow.csv.read_csv(folder / "en" / "a.csv")["w"].to_pylist()

    (folder / "en").mkdir(parents=True)
    (folder / "en/a.csv").write_text("w\na\n")
    job(predicate)
    assert not job(predicate).is_new
    (folder / "en/a.csv").write_text("w\nb\n")
    with pytest.raises(JobError, match=r"a\.csv, which a step reads, has changed"):
        job(predicate)


@pytest.mark.parametrize("predicate", [each_time, cached, in_a_thread, by_compiled_code])
def test_a_finished_output_follows_the_file(predicate):
    job(predicate)
    Path("block.txt").write_text("a")
    assert not job(predicate).is_new
    before, status = contents_of(Path("out")), os.stat("block.txt")
    Path("block.txt").write_text("b")
    os.utime("block.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    for flags in ({}, {"append": True}):
        with pytest.raises(JobError, match=r"block\.txt, which a step reads, has changed"):
            job(predicate, **flags)
    assert contents_of(Path("out")) == before
    job(predicate, overwrite=True)
    assert kept() == "ac"
    assert not job(predicate).is_new


@pytest.mark.parametrize(("content", "expected"), [("a", "bc"), ("b", "ac")])
def test_staged_chunks_follow_the_file(content, expected, capsys):
    stop_after_staging(cached)
    Path("block.txt").write_text(content)
    job(cached)
    assert kept() == expected
    assert ("Kept " in capsys.readouterr().err) == (content == "a")


def if_it_exists(row):
    return not (os.path.exists("more/b") and row["text"] == "b")


def if_it_opens(row):
    with contextlib.suppress(FileNotFoundError):
        return row["text"] not in Path("more", "b").read_text()
    return True


def by_listing(row):
    return row["text"] not in [path.name for path in Path("more").glob("*")]


@pytest.mark.parametrize("predicate", [if_it_exists, if_it_opens, by_listing])
def test_a_file_that_appears(predicate):
    Path("more").mkdir()
    job(predicate)
    assert not job(predicate).is_new
    Path("more/b").write_text("b")
    with pytest.raises(JobError, match=r"more(/b)?, which a step reads, has changed"):
        job(predicate)


def test_what_is_not_data_is_not_recorded():
    def busy(row):
        import wave  # noqa: F401

        with open("log.txt", "a") as log, tempfile.TemporaryDirectory() as folder:
            log.write(row["text"])
            Path(folder, "copy").write_text(Path("log.txt").read_text())
            return bool(
                Path(folder, "copy").read_text() + Path("/proc/self/stat").read_text() + "x"
            )

    Path("log.txt").write_text("earlier")
    job(busy)
    assert not Path("out/opened.jsonl").exists()


def test_a_file_that_changes_during_the_run(monkeypatch):
    stage = two_pass.stage_chunk

    def stage_and_edit(*arguments):
        Path("block.txt").write_text("b")
        return stage(*arguments)

    monkeypatch.setattr(two_pass, "stage_chunk", stage_and_edit)
    with pytest.raises(JobError, match=r"block\.txt, which a step reads, changed while"):
        job(each_time)
    monkeypatch.setattr(two_pass, "stage_chunk", stage)
    job(each_time)
    assert kept() == "ac"


@pytest.mark.parametrize("is_finished", [True, False])
def test_overwrite_runs_the_code_again(monkeypatch, is_finished):
    def by_environment(row):
        return row["text"] != os.environ["BLOCKED"]

    monkeypatch.setenv("BLOCKED", "a")
    (job if is_finished else stop_after_staging)(by_environment)
    monkeypatch.setenv("BLOCKED", "b")
    job(by_environment, overwrite=True)
    assert kept() == "ac"


@pytest.mark.parametrize("version", [None, 1])
def test_a_file_that_the_pipeline_function_reads(version):
    def pipeline(p):
        words = Path("block.txt").read_text()
        step = FilterRows(lambda row: row["text"] not in words, version=version)
        return p | ReadDocuments(sorted(Path("in").glob("*"))) | step | WriteToParquet("out")

    run_pipeline(pipeline)
    write_jsonl(Path("in/b.jsonl"), [{"text": "d"}])
    run_pipeline(pipeline, append=True)  # the listing of the input is no reason to refuse
    assert kept() == "bcd"
    Path("block.txt").write_text("b")
    with pytest.raises(JobError, match="has changed"):
        run_pipeline(pipeline, append=True)


SCRIPT = """
import beam_jobs
from transforms import FilterRows, ReadDocuments, WriteToParquet

EARLY = open("early" + ".txt").read()
LATE = []

def keep(row):
    if not LATE:
        LATE.append(open("".join(["block", ".txt"])).read())
    return row["text"] not in EARLY + LATE[0]

if __name__ == "__main__":
    step = FilterRows(keep, version=1)
    beam_jobs.run(lambda p: p | ReadDocuments("in") | step | WriteToParquet("out"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["DirectRunner", "DaskRunner"])
def test_a_program_with_real_workers(runner):
    def says():
        line = [sys.executable, "mine.py", f"--runner={runner}"]
        ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
        return ended.stdout + ended.stderr

    Path("mine.py").write_text(SCRIPT)
    Path("early.txt").write_text("c")
    assert "Done in" in says()
    (entry,) = manifest_of(Path("out"))["input"]["files"]
    assert int(entry["crc32c"], 16) == google_crc32c.value(Path("in/a.jsonl").read_bytes())
    lines = Path("out/opened.jsonl").read_text().splitlines()
    assert [line.split('"')[3] for line in lines] == ["block.txt", "early.txt"]
    Path("early.txt").write_text("b")
    assert "early.txt, which a step reads, has changed" in says()
