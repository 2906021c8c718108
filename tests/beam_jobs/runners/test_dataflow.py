"""Against the GCS emulator and a stand-in for Dataflow. No test reaches Google."""

import importlib.metadata
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from beam_jobs.__main__ import JOBS
from beam_jobs.cli.beam_flags import beam_parser
from tests.support.corpora import documents, write_ids
from tests.support.duplicates import dropped_in, families
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.held_jobs import WAITING, wait_until
from tests.support.inputs import write_jsonl
from tests.support.jobs import arguments, command, command_line, run
from tests.support.outputs import contents_of, ids_of
from tests.support.servers import dataflow_stand_in, download, free_port, upload
from trainshards.storage.locations import locate

pytestmark = pytest.mark.slow

TEMPLATES = Path(__file__).parents[3] / "templates"
REPLAY = """
import sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

pipeline = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in pipeline.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    del environment.dependencies[:]
FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([])).wait_until_finish()
assert sys.argv[1] in sys.modules["trainshards"].__file__
"""


def cloud_flags(gcs, endpoint=None):
    return {
        "runner": "DataflowRunner",
        "project": "test-project",
        "region": "test-region",
        "temp_location": f"{gcs}/temp",
        "staging_location": f"{gcs}/staging",
        "sdk_location": "container",
        "dataflow_endpoint": endpoint or f"http://localhost:{free_port()}",
    }


def replay(gcs, folder):
    """Runs the staged pipeline in a new process, on the code that was staged with it."""
    staged = download(f"{gcs}/staging", folder / "staged")
    (wheel,), (pipeline,) = staged.rglob("*.whl"), staged.rglob("pipeline.pb")
    zipfile.ZipFile(wheel).extractall(folder / "worker")
    line = [sys.executable, "-c", REPLAY, str(folder / "worker")]
    subprocess.run(line, input=pipeline.read_bytes(), cwd=folder / "worker", check=True)


@pytest.mark.parametrize("job", JOBS)
def test_each_template_stages_a_job_that_gives_the_local_rows(tmp_path, gcs, job):
    flags = flags_for(job, tmp_path / "in")
    run(job, **flags, output=tmp_path / "local", shuffle=True)
    parameters = {name: "true" if value is True else value for name, value in flags.items()} | {
        "command": job,
        "output": f"{gcs}/out",
        "shuffle": "true",
        "overwrite": "false",
    }
    parameters["input"] = upload(flags["input"], f"{gcs}/in/{flags['input'].name}")
    listed = json.loads((TEMPLATES / job / "metadata.json").read_text())["parameters"]
    patterns = {entry["name"]: entry.get("regexes", [""])[0] for entry in listed}
    assert all(re.match(patterns[name], str(value)) for name, value in parameters.items())
    assert {entry["name"] for entry in listed if not entry.get("isOptional")} <= set(parameters)
    parameters |= cloud_flags(gcs) | {"template_location": f"{gcs}/job", "limit": "", "newer": 1}
    line = [
        sys.executable,
        TEMPLATES / "main.py",
        "--no_auth",
        *(f"--{n}={v}" for n, v in parameters.items()),
    ]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=240)
    assert "handed over" in ended.stdout, ended.stderr
    assert json.loads(locate(f"{gcs}/job").read_bytes())["name"]
    replay(gcs, tmp_path)
    assert_same_shards(download(f"{gcs}/out", tmp_path / "remote"), tmp_path / "local")


def test_one_job_deduplicates_in_a_store_and_against_an_output_there(tmp_path, gcs):
    records = [{"text": text} for text in families(random.Random(0), 200)]
    old, new = (write_jsonl(tmp_path / f"{n}.jsonl", records[n::2]) for n in (0, 1))
    run("clean", input=old, output=f"{gcs}/old", dedup="near")
    flags = {"dedup": "near", "dedup_against": f"{gcs}/old", "max_drop_fraction": 1}
    flags["input"] = upload(new, f"{gcs}/in/new.jsonl")
    run("clean", **flags, output=tmp_path / "local")
    flags |= cloud_flags(gcs) | {"template_location": f"{gcs}/job", "output": f"{gcs}/out"}
    assert "handed over" in command("clean", **flags, no_auth=True).stdout
    replay(gcs, tmp_path)
    remote = download(f"{gcs}/out", tmp_path / "remote")
    assert contents_of(remote) == contents_of(tmp_path / "local")
    assert any("output" in entry["match"] for entry in dropped_in(remote))


def test_each_launch_of_a_recipes_template_stages_its_next_job(tmp_path, gcs):
    upload(write_ids(tmp_path / "a.jsonl", documents(9)), f"{gcs}/in/a.jsonl")
    (recipe := tmp_path / "recipe.yaml").write_text(
        "job: lm_corpus\nsources: {a: {input: a.jsonl}}"
    )
    parameters = {"command": "run", "recipe": upload(recipe, f"{gcs}/in/recipe.yaml")}
    parameters |= {"output": f"{gcs}/out", "template_location": f"{gcs}/job"}
    for launch, is_last in enumerate((False, True)):
        flags = parameters | cloud_flags(gcs) | {"staging_location": f"{gcs}/{launch}/staging"}
        words = (f"--{name}={value}" for name, value in flags.items())
        line = [sys.executable, TEMPLATES / "main.py", "--no_auth", *words]
        ended = subprocess.run(line, capture_output=True, text=True, timeout=240)
        assert "handed over" in ended.stdout, ended.stderr
        assert ("Launch it again" not in ended.stdout) == is_last
        replay(f"{gcs}/{launch}", tmp_path / str(launch))
    assert sorted(ids_of(download(f"{gcs}/out/mix", tmp_path / "remote"))) == documents(9)


@pytest.mark.parametrize("state", ["DONE", "FAILED"])
def test_the_command_submits_and_waits(tmp_path, gcs, state):
    def on_submit(job):
        packages = job["environment"]["workerPools"][0]["packages"]
        assert any(package["name"].endswith(".whl") for package in packages)
        if state == "DONE":
            replay(gcs, tmp_path)
        return f"JOB_STATE_{state}"

    database = upload(flags_for("codegeex", tmp_path / "in")["input"], f"{gcs}/db")
    with dataflow_stand_in(on_submit) as endpoint:
        flags = cloud_flags(gcs, endpoint) | {"input": database, "output": f"{gcs}/out"}
        ended = command("codegeex", **flags, no_auth=True, status=int(state == "FAILED"))
    assert "dataflow/jobs/test-region/stand-in" in ended.stderr
    assert (
        "64 read" in ended.stdout
        if state == "DONE"
        else "job failed: A file is bad." in ended.stderr
    )


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_signal_cancels_the_job_and_waits_for_its_end(tmp_path, gcs, gives_up):
    from google.cloud.dataflow_v1beta3.types import JobState

    def on_submit(_):
        launcher.terminate()  # before it knows of the job
        return "JOB_STATE_RUNNING"

    database, job = upload(flags_for("codegeex", tmp_path / "in")["input"], f"{gcs}/db"), {}
    log, lock = tmp_path / "log", locate(f"{gcs}/out/.beam-jobs/lock")
    with dataflow_stand_in(on_submit, job) as endpoint, log.open("w") as file:
        flags = cloud_flags(gcs, endpoint) | {"input": database, "output": f"{gcs}/out"}
        launcher = subprocess.Popen(command_line("codegeex", **flags, no_auth=True), stderr=file)
        try:
            wait_until(lambda: WAITING in log.read_text() and "requestedState" in job, launcher)
            assert job["requestedState"] == JobState.JOB_STATE_CANCELLED
            assert lock.is_file()
            if gives_up:
                launcher.send_signal(signal.SIGINT)
            else:
                job["currentState"] = "JOB_STATE_CANCELLED"
            assert launcher.wait(60) == 143
        finally:
            launcher.kill()
    assert ("may still write" in log.read_text()) == gives_up
    assert not lock.is_file()


@pytest.mark.parametrize("runner", ["DataflowRunner", "FlinkRunner"])
def test_local_paths_are_refused_before_submission(tmp_path, gcs, runner):
    database = upload(flags_for("codegeex", tmp_path / "in")["input"], f"{gcs}/db")
    flags = cloud_flags(gcs) | {"runner": runner, "input": database, "output": tmp_path / "out"}
    assert "cannot reach" in command("codegeex", **flags, no_auth=True, status=2).stderr
    assert [entry.name for entry in locate(gcs).iterdir()] == ["db"]


@pytest.mark.parametrize("job", [*JOBS, "run"])
def test_the_metadata_is_current_and_of_googles_type(job):
    from google.cloud.dataflow_v1beta3.types import TemplateMetadata

    text = (TEMPLATES / job / "metadata.json").read_text()
    assert json.loads(text) == runpy.run_path(str(TEMPLATES / "generate.py"))["metadata_for"](job)
    assert all(parameter.help_text for parameter in TemplateMetadata.from_json(text).parameters)


def test_the_image_has_the_installed_beam():
    version = importlib.metadata.version("apache-beam")
    assert f"_sdk:{version} " in (TEMPLATES / "Dockerfile").read_text()


@pytest.fixture
def launch(tmp_path):
    for tool in ("docker", "gcloud"):
        (tmp_path / tool).write_text(f'#!/bin/sh\necho {tool} "$@"\n')
        (tmp_path / tool).chmod(0o755)
    names = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PROJECT": "p",
        "REGION": "r",
        "BUCKET": "b",
    }

    def launch(*words, **more):
        line = [TEMPLATES / "launch.sh", "lm_corpus", *words]
        return subprocess.run(line, env=names | more, capture_output=True, text=True)

    return launch


def test_the_launch_script_passes_declared_parameters_and_gclouds_flags(launch):
    calls = launch("format=bin,megatron", "--max-workers", "9").stdout.splitlines()
    assert [call.split()[0] for call in calls] == ["docker", "docker", "gcloud", "gcloud"]
    found = re.search(r"run lm-corpus-\d.* \^\|\^(\S+) --max-workers 9$", calls[-1])
    parameters = dict(one.split("=") for one in found[1].split("|"))
    assert (parameters["command"], parameters["format"]) == ("lm_corpus", "bin,megatron")
    declared = json.loads((TEMPLATES / "lm_corpus/metadata.json").read_text())["parameters"]
    assert parameters.keys() <= {entry["name"] for entry in declared}


def test_a_value_may_hold_any_mark(launch):
    value = "system=<|im_start|>a,b;|"
    mark, parameters = re.search(r" \^(\S+?)\^(\S+)$", launch(value, "seed=1").stdout).groups()
    assert parameters.split(mark)[1:3] == [value, "seed=1"]


def test_a_parameter_after_gclouds_flags_is_refused(launch):
    assert not launch("--additional-user-labels", "team=a").returncode
    refused = launch("--max-workers", "9", "seed=1")
    assert "Put seed=1 before" in refused.stderr and refused.returncode and not refused.stdout


def test_each_build_has_a_tag_of_its_own(launch):
    first, second = (launch().stdout.splitlines()[1].split()[-1] for _ in range(2))
    assert first != second
    again = launch(SKIP_BUILD="1", IMAGE=first).stdout
    assert "docker " not in again and f"sdk_container_image={first}|" in again
    for names in ({"SKIP_BUILD": "1"}, {"IMAGE": "host:5000/x"}, {"IMAGE": "host/x:latest"}):
        refused = launch(**names)
        assert refused.returncode and "IMAGE" in refused.stderr and not refused.stdout


def test_the_templates_declare_only_options_that_exist():
    names = runpy.run_path(str(TEMPLATES / "generate.py"))["_OF_BEAM"]
    assert {f"--{name}" for name in names} <= set(beam_parser()._option_string_actions)


def test_beams_warning_of_soft_delete_is_shown(tmp_path, gcs):
    database = upload(flags_for("codegeex", tmp_path / "in")["input"], f"{gcs}/db")
    flags = cloud_flags(gcs) | {"input": database, "output": f"{gcs}/out", "no_auth": True}
    # The emulator has no such policy, and Beam checks nothing for an endpoint on this machine.
    program = (
        "from apache_beam.io.gcp.gcsio import GcsIO; from beam_jobs.__main__ import main; "
        "from apache_beam.options.pipeline_options import GoogleCloudOptions as O; "
        "O.validate = lambda o, _: o._warn_if_soft_delete_policy_enabled('temp_location') or []; "
        "GcsIO.is_soft_delete_enabled = lambda *_: True; main()"
    )
    words = ["codegeex", *arguments(flags), f"--template_location={gcs}/job"]
    line = [sys.executable, "-c", program, *words]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=240, check=True)
    assert "has soft-delete policy enabled" in ended.stderr
    assert len(ended.stderr.splitlines()) == 1, ended.stderr
