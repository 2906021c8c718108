"""A Beam that has changed its internals fails only the runner that patches them, and clearly."""

import subprocess
import sys
from types import SimpleNamespace

import apache_beam as beam
import grpc
import pytest
from apache_beam.runners.worker import sdk_worker, worker_pool_main
from apache_beam.transforms import userstate
from apache_beam.transforms.userstate import get_dofn_specs  # from before any test patches it

from beam_jobs.runners.shortcuts import taking_shortcuts
from tests.beam_jobs.runners.test_dataflow import cloud_flags
from tests.support.inputs import write_jsonl
from tests.support.jobs import arguments, run
from tests.support.outputs import rows_of
from tests.support.servers import LOOPBACK, free_port, upload
from trainshards import JobError
from trainshards.storage.locations import locate

PROGRAM = """
import sys, types, grpc
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import sdk_worker, statesampler

def server_on_loopback(*arguments, **options):
    server = grpc.server(*arguments, **options)
    bind = server.add_insecure_port
    server.add_insecure_port = lambda _: bind("127.0.0.1:0")
    return server

def bind_in_another_way(self, *arguments, usual=worker_handlers.GrpcServer.__init__):
    worker_handlers.grpc = types.SimpleNamespace(server=server_on_loopback)
    usual(self, *arguments)

change, source, output, *flags = sys.argv[1:]
exec(change)

import beam_jobs
from transforms import MapRows, ReadDocuments, WriteToParquet

beam_jobs.run(lambda p: p | ReadDocuments(source) | MapRows(dict) | WriteToParquet(output), flags)
assert not {f"beam_jobs.runners.{name}" for name in ("local", "workers")} & sys.modules.keys()
"""
WITHOUT_INTERNALS = (
    "del sdk_worker.SdkHarness, statesampler.StateSampler, worker_handlers.GrpcWorkerHandler"
)
ROWS = [{"text": "a"}, {"text": "b"}]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", ROWS)


def run_on_changed_beam(change, source, output, **flags):
    line = [sys.executable, "-c", PROGRAM, change, source, output, *arguments(flags)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240)


def test_a_renamed_method_stops_a_portable_runner_before_there_is_a_job(tmp_path, monkeypatch):
    monkeypatch.delattr(sdk_worker.SdkHarness, "_execute")
    with pytest.raises(
        JobError, match=r"does not work with Beam .*SdkHarness\._execute\.\nInstall"
    ):
        submit_to_no_server(tmp_path)


def test_a_method_with_other_arguments_is_not_overridden(tmp_path, monkeypatch):
    monkeypatch.setattr(sdk_worker.SdkHarness, "_execute", lambda self, request, task: None)
    with pytest.raises(JobError, match="_execute takes other arguments"):
        submit_to_no_server(tmp_path)


def test_a_worker_pool_that_binds_in_another_way_is_refused(tmp_path, monkeypatch):
    pool = worker_pool_main.BeamFnExternalWorkerPoolServicer
    monkeypatch.setattr(pool, "start", lambda: ("nowhere", SimpleNamespace(stop=lambda _: None)))
    with pytest.raises(JobError, match=r"could not be moved to 127\.0\.0\.1"):
        submit_to_no_server(tmp_path)
    assert worker_pool_main.grpc is grpc and worker_pool_main.sdk_worker is sdk_worker


def submit_to_no_server(output):
    flags = {"job_endpoint": f"{LOOPBACK}:{free_port()}", "environment_type": "LOOPBACK"}
    run("codegeex", "PortableRunner", flags | {"job_server_timeout": 1}, output=output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "trouble"),
    [
        ("del worker_handlers.GrpcWorkerHandler.port_from_worker", ".port_from_worker."),
        ("worker_handlers.GrpcServer.__init__ = bind_in_another_way", "moved to Unix sockets."),
        ("del sdk_worker.SdkHarness._execute", "SdkHarness._execute."),
        ("statesampler.StateSampler.__init__ = lambda self, period=1: None", "could not be set."),
    ],
    ids=["handler", "sockets", "worker", "profiler"],
)
def test_the_local_runner_names_the_patch_that_failed(tmp_path, source, change, trouble):
    ended = run_on_changed_beam(change, source, tmp_path / "out", direct_num_workers=1)
    problem, remedy = ended.stderr.splitlines()
    assert problem.startswith("Error: This runner does not work with Beam")
    assert problem.endswith(trouble) and remedy.startswith("Install a release of Beam")
    assert ended.returncode == 1 and not (tmp_path / "out/manifest.json").exists()


@pytest.mark.slow
def test_dask_needs_none_of_those_internals(tmp_path, source):
    flags = {"runner": "DaskRunner", "direct_num_workers": 1}
    ended = run_on_changed_beam(WITHOUT_INTERNALS, source, tmp_path / "out", **flags)
    assert ended.returncode == 0, ended.stderr
    assert rows_of(tmp_path / "out") == ROWS


@pytest.mark.slow
def test_dataflow_needs_none_of_those_internals(source, gcs):
    flags = cloud_flags(gcs) | {"no_auth": True, "template_location": f"{gcs}/job"}
    url = upload(source, f"{gcs}/in.jsonl")
    ended = run_on_changed_beam(WITHOUT_INTERNALS, url, f"{gcs}/out", **flags)
    assert ended.returncode == 0, ended.stderr
    assert locate(f"{gcs}/job").is_file()


@pytest.mark.slow
def test_dataflow_stops_if_it_cannot_go_without_credentials(tmp_path, gcs, monkeypatch):
    monkeypatch.delattr("apache_beam.internal.gcp.auth._Credentials._credentials_init")
    with pytest.raises(JobError, match=r"it has no .*_credentials_init"):
        run("codegeex", "DataflowRunner", cloud_flags(gcs) | {"no_auth": True}, output=tmp_path)


def test_the_shortcuts_find_the_state_that_beam_finds():
    spec = userstate.BagStateSpec("seen", beam.coders.VarIntCoder())

    class Stateful(beam.DoFn):
        def process(self, element, seen=beam.DoFn.StateParam(spec)):  # noqa: B008
            yield element

    dofns = [Stateful(), *(beam.FlatMap(one).fn for one in (Stateful().process, Stateful.process))]
    with taking_shortcuts():
        found = list(map(userstate.get_dofn_specs, dofns))
    assert found == list(map(get_dofn_specs, dofns)) and len(found[0][0]) == 1
