"""A user's subclass of Step: its set-up, its files, its counters and its rows' sources."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import apache_beam as beam
import pyarrow.compute as pc
import pyarrow.csv
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import new_pipeline, run_pipeline
from tests.support.outputs import manifest_of, rows_of
from trainshards import JobError
from trainshards.errors import UsageError
from transforms import (
    ApplyStep,
    FilterRows,
    FilterWhere,
    FitToSeqLen,
    MapRows,
    ReadDocuments,
    RejectRecord,
    Step,
    WriteToParquet,
)

pytestmark = pytest.mark.usefixtures("many_portions")

CHANCE = random.Random(0)
TEXTS = {name: CHANCE.choices("abcx", [9, 9, 9, 1], k=150) for name in ("one.jsonl", "two.jsonl")}
JOBS_COUNTS = {"records_filtered", "records_rejected", "rows_filtered"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, texts in TEXTS.items():
        write_jsonl(tmp_path / "in" / name, [{"text": text} for text in texts])


def job(step, version=None, **flags):
    def pipeline(p):
        return p | ReadDocuments("in") | ApplyStep(step, version=version) | WriteToParquet("out")

    return run_pipeline(pipeline, max_reject_fraction=0.5, **flags)[0]


def counters(name):
    counts = manifest_of(Path("out"))["counts_by_step"][name]
    return {key: count for key, count in counts.items() if key not in JOBS_COUNTS}


class ByRow(Step):
    def setup(self):
        self.dropped = "a"
        with open("setups.log", "a") as log:
            print(os.getpid(), file=log)

    def process(self, row):
        if os.environ.get("FAIL_IN", "no file") in self.source_file():
            raise RuntimeError("stopped")
        if row["text"] == "x":
            raise RejectRecord("an x")
        self.count(f"{row['text']} in {Path(self.source_file()).name}")
        return row["text"] != self.dropped


class ByTable(Step):
    def process_table(self, table):
        texts = table["text"].to_pylist()
        for text, path in zip(texts, self.source_files(table), strict=True):
            self.count(f"{text} in {Path(path).name}")
        if "x" in texts:
            raise RejectRecord("an x")
        return table.filter(pc.not_equal(table["text"], "a"))


def assert_exact(name):
    texts = [(text, file) for file, own in TEXTS.items() for text in own]
    assert [row["text"] for row in rows_of(Path("out"))] == [t for t, _ in texts if t in "bc"]
    assert counters(name) == Counter(f"{text} in {file}" for text, file in texts if text != "x")
    counts, letters = manifest_of(Path("out"))["counts"], Counter(text for text, _ in texts)
    assert (counts["records_filtered"], counts["records_rejected"]) == (letters["a"], letters["x"])


@pytest.mark.parametrize("step", [ByRow, ByTable])
def test_rows_counters_and_sources(step):
    job(step())
    assert_exact(step.__name__)
    assert not job(step()).is_new


def test_it_is_set_up_once_and_not_in_the_callers_object():
    step = ByRow()
    job(step)
    assert len(Path("setups.log").read_text().split()) == 1
    assert not vars(step)


def test_it_works_in_a_plain_pipeline():
    with new_pipeline() as p:
        sink = WriteToParquet("out", max_reject_fraction=0.5)
        p | ReadDocuments("in") | ApplyStep(ByRow()) | sink
    assert_exact("ByRow")
    assert len(Path("setups.log").read_text().split()) == 1


def test_counters_survive_a_resume(monkeypatch):
    monkeypatch.setenv("FAIL_IN", "two.jsonl")
    with pytest.raises(JobError, match="stopped"):
        job(ByRow())
    monkeypatch.setenv("FAIL_IN", "one.jsonl")  # whose rows must not be read again
    job(ByRow())
    assert_exact("ByRow")


def test_counters_add_up_over_appended_parts():
    os.rename("in/two.jsonl", "two.jsonl")
    job(ByTable())
    os.rename("two.jsonl", "in/two.jsonl")
    job(ByTable(), append=True)
    assert_exact("ByTable")


@dataclass
class Blocking(Step):
    """Only compiled code opens its list, under a name that is none of its values."""

    files: list
    version: str = "of the list"

    def setup(self):
        options = pyarrow.csv.ReadOptions(column_names=["text"])
        self.blocked = pyarrow.csv.read_csv("vsc.tsil/stsil"[::-1], options)["text"].to_pylist()

    def process(self, row):
        return False if row["text"] in self.blocked else row


@dataclass
class Around(Step):
    inner: Step

    def setup(self):
        self.inner.setup()
        open("lists/list.csv", "a+").close()  # which alone would make it the step's own file
        Path("lists/lock.mdb").write_text(str(time.time()))

    def process(self, row):
        return self.inner.process(row)


@pytest.mark.parametrize("wrap", [lambda step: step, Around])
@pytest.mark.parametrize("declared", ["lists", "lists/list.csv"])
def test_a_change_in_a_declared_file_is_a_change_of_the_step(declared, wrap):
    step = wrap(Blocking([Path(declared)]))
    Path("lists/.cache").mkdir(parents=True)
    Path("lists/list.csv").write_text("a\n")
    job(step)
    Path("lists/.cache/record").write_text("of a download")
    assert not job(step).is_new
    Path("lists/list.csv").write_text("b\n")
    with pytest.raises(JobError, match=r"list\.csv"):
        job(step)
    job(step, overwrite=True)
    assert {row["text"] for row in rows_of(Path("out"))} == set("acx")


class Evaluating(Around):
    def process(self, row):
        return eval("self.inner.process(row)")


def test_an_inner_steps_files_count_although_the_outer_has_no_digest():
    step = Evaluating(Blocking([Path("lists")]))
    Path("lists").mkdir()
    Path("lists/list.csv").write_text("a\n")
    job(step, version=1)
    assert not job(step, version=1).is_new
    Path("lists/list.csv").write_text("b\n")
    with pytest.raises(JobError, match=r"list\.csv"):
        job(step, version=1)


@pytest.mark.parametrize("kind", ["broken link", "file", "folder"])
def test_what_cannot_be_read_in_a_declared_folder_is_an_error(kind):
    (path := Path("lists/closed")).parent.mkdir()
    if kind == "broken link":
        path.symlink_to("absent")
    elif os.geteuid() == 0:
        pytest.skip("root can read everything")
    else:
        (path.touch if kind == "file" else path.mkdir)(0)
    with pytest.raises(UsageError, match="depends on 'lists/closed', which this machine cannot"):
        job(Blocking(["lists"]))


def test_a_packed_row_has_no_source_file():
    def pipeline(p):
        ids = p | ReadDocuments("in") | MapRows(lambda row: {"input_ids": [1, 2]})
        packed = ids | FitToSeqLen(64, eod_id=0, method="pack")
        return packed | ApplyStep(ByRow()) | WriteToParquet("out")

    with pytest.raises(JobError, match="records of several files"):
        run_pipeline(pipeline)


@pytest.mark.parametrize("labelled", [lambda step: step, lambda step: "mine" >> step])
def test_a_step_without_apply_step_is_told_to_use_it(labelled):
    def pipeline(p):
        return p | ReadDocuments("in") | labelled(ByRow()) | WriteToParquet("out")

    with pytest.raises(UsageError, match=r"ByRow is a Step .* ApplyStep\(ByRow\("):
        run_pipeline(pipeline)
    with pytest.raises(UsageError, match="ApplyStep"):
        pipeline(new_pipeline())


def step_with(**members):
    return type("Mine", (Step,), members)()


def unchanged(self, row):
    return row


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (ByRow, "takes an instance"),
        (step_with(), "either process or process_table"),
        (step_with(process=unchanged, process_table=unchanged), "either process or"),
    ],
)
def test_a_malformed_step_is_refused_at_once(step, message):
    with pytest.raises(UsageError, match=message):
        ApplyStep(step)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"files": ["absent.bin"]}, r"Mine depends on 'absent\.bin'"),
        ({"files": "model.bin"}, "must be a list of paths"),
        ({"files": [None]}, "must be a list of paths"),
        ({"setup": lambda self: setattr(self, "files", ["in"])}, "too late"),
        ({"setup": lambda self: 1 / 0}, r"(?s)set-up of the step 'Mine' failed.*ZeroDivisionError"),
        ({"setup": lambda self: self.count("a")}, "call count within process"),
        ({"process": lambda self, row: None}, r"one\.jsonl.*it gave NoneType, not a dict"),
        ({"process": lambda self, row: self.count("a", 0.5)}, "cannot be interpreted as an int"),
        ({"process": lambda self, row: self.count("records_filtered")}, "a counter's name"),
        ({"process": lambda self, row: [self.count(str(n)) for n in range(1001)]}, "1,000 count"),
    ],
)
def test_a_fault_in_a_step_names_its_cause(members, message):
    with pytest.raises(JobError, match=message):
        job(step_with(**{"process": unchanged} | members))
    assert not Path("out/manifest.json").exists()


PROGRAM = """
import json, os
import beam_jobs
from transforms import ApplyStep, ReadDocuments, Step, WriteToParquet

class Letters(Step):
    def setup(self):
        with open("setups.log", "a") as log:
            print(os.getpid(), file=log)

    def process(self, row):
        self.count(row["text"][0])
        return row

def pipeline(p):
    rows = p | ReadDocuments("large") | ApplyStep(Letters())
    rows | "first" >> WriteToParquet("out/first")
    rows | "second" >> WriteToParquet("out/second", num_shards=3)

manifests = beam_jobs.run(pipeline, ["--direct_num_workers=2"])
print(json.dumps([len(manifest["shards"]) for manifest in manifests]))
"""


@pytest.mark.slow
def test_a_program_sets_up_each_worker_once_and_gets_the_manifests(tmp_path):
    for name in "abcd":
        write_jsonl(tmp_path / f"large/{name}.jsonl", [{"text": name * 10_000}] * 1000)
    Path("program.py").write_text(PROGRAM)
    for headline in ("Done in", "is up to date"):
        ended = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        assert headline in ended.stdout
        assert "Letters: 0 filtered, 0 rejected; a 1,000, b 1,000, c 1,000, d 1,000" in ended.stdout
        assert json.loads(ended.stdout.splitlines()[-1]) == [1, 3]
    workers = Path("setups.log").read_text().split()
    assert len(set(workers)) == len(workers) <= 2


def test_a_step_that_no_row_reaches_is_listed_with_zeros():
    def pipeline(p):
        other = p | "Other" >> ReadDocuments("in")
        none = p | ReadDocuments("in") | FilterRows(lambda row: False) | ApplyStep(ByRow())
        return (other, none) | beam.Flatten() | WriteToParquet("out")

    (result,) = run_pipeline(pipeline)
    assert result.manifest["counts_by_step"]["ByRow"] == dict.fromkeys(JOBS_COUNTS, 0)


def name_of_file(step):
    return Path(step.source_file()).name


class ThroughHelper(Step):
    def process(self, row):
        return name_of_file(self) == "three.jsonl"


@pytest.mark.parametrize("step", [ByRow, ByTable, ThroughHelper])
def test_a_step_that_asks_for_the_file_stops_at_a_copy(step):
    shutil.copy("in/one.jsonl", "in/three.jsonl")
    with pytest.raises(JobError, match=r"three.jsonl is a copy of \S+one.jsonl"):
        job(step())


def test_a_step_from_an_installed_package_stops_at_a_copy_too(monkeypatch):
    monkeypatch.setattr("trainshards.ops.user.digest.library_digest", lambda _: "installed")
    shutil.copy("in/one.jsonl", "in/three.jsonl")
    with pytest.raises(JobError, match="is a copy of"):
        job(ByTable())


@pytest.mark.parametrize("step", [ApplyStep(ByRow()), FilterWhere("file() like '%three%'")])
def test_a_plain_pipeline_stops_at_a_copy_too(step):
    shutil.copy("in/one.jsonl", "in/three.jsonl")
    with pytest.raises(JobError, match="is a copy of"):
        new_pipeline() | ReadDocuments("in") | step


def test_a_file_that_has_moved_outdates_the_rows_of_a_step_that_asks_for_it():
    job(ByTable())
    os.rename("in", "2024")
    os.renames("2024", "in/2024")
    with pytest.raises(JobError, match="overwrite"):
        job(ByTable())


def test_a_call_for_the_file_that_cannot_be_foreseen_stops_the_job():
    class Hidden(Step):
        method = "source_file"

        def process(self, row):
            return self.method is None or bool(getattr(self, self.method)())

    shutil.copy("in/one.jsonl", "in/three.jsonl")
    with pytest.raises(JobError, match="could not see"):
        job(Hidden())
    Hidden.method = None
    assert job(Hidden()).manifest["counts"]["records_read"] == 300
