"""The protocol that Flink and Spark are reached by, with Beam's own job server behind it."""

import signal
import uuid
from collections import Counter

import grpc
import psutil
import pytest
from apache_beam.portability.api import beam_job_api_pb2 as api
from apache_beam.portability.api import beam_job_api_pb2_grpc as stubs

from tests.support.every_job import flags_for
from tests.support.held_jobs import WAITING, assert_lock_outlasts_the_step, write_held_job
from tests.support.hosts import PATIENCE_SECONDS, Network, why_no_namespaces
from tests.support.jobs import arguments, run
from tests.support.outputs import contents_of, manifest_of
from tests.support.tokenizers import GPT2, reference

pytestmark = pytest.mark.slow

JOB_SERVER = "apache_beam.runners.portability.local_job_service_main"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(f"Beam's job server listens on every interface, and {reason}")
    with Network(tmp_path_factory.mktemp("hosts"), is_isolated=True) as network:
        host = network.add("localhost")  # the server gives workers its host name
        server = host.start("-m", JOB_SERVER, "--port", 8099, "--port_file", "port")
        host.wait_until((host.folder / "port").exists, server)
        yield host


def submit(host, job, **flags):
    """Gives the exit status, and what was printed."""
    flags = {"job_endpoint": "localhost:8099", "environment_type": "LOOPBACK"} | flags
    line = ["-m", f"beam_jobs.{job}", "--runner", "PortableRunner", *arguments(flags)]
    return host.start(*line, log=(log := uuid.uuid4().hex)).wait(PATIENCE_SECONDS), host.log(log)


def test_a_job_gives_the_local_bytes(tmp_path, host):
    flags = flags_for("lm_corpus", tmp_path, ballast=50_000) | {"shuffle": True, "num_shards": 4}
    reference(GPT2).save_pretrained(tmp_path / "gpt2")
    flags["tokenizer"] = tmp_path / "gpt2"
    run("lm_corpus", **flags, output=tmp_path / "local")
    status, printed = submit(host, "lm_corpus", **flags, output=tmp_path / "portable")
    assert status == 0, printed
    assert "64 read, 0 rejected" in printed
    assert contents_of(tmp_path / "portable") == contents_of(tmp_path / "local")


def test_a_workers_error_ends_the_job_with_its_own_words(tmp_path, host):
    flags = flags_for("convert", tmp_path) | {"columns": "ids,ballast", "output": tmp_path / "out"}
    status, printed = submit(host, "convert", **flags)
    assert status == 1
    assert "ERROR:" not in printed  # of Beam's log. Its worker prints one traceback regardless
    assert "\nError: The format megatron holds only lists" in printed
    assert printed.endswith("such as parquet, or select --columns.\n")


def test_no_job_server(tmp_path, host):
    flags = {"job_endpoint": "localhost:1", "job_server_timeout": 1, "output": tmp_path / "out"}
    status, printed = submit(host, "codegeex", **flags)
    assert status == 1
    assert printed.endswith("Error: No job server answers at localhost:1.\n")


def job_states():
    with grpc.insecure_channel("localhost:8099") as channel:
        jobs = stubs.JobServiceStub(channel).GetJobs(api.GetJobsRequest()).job_info
    return Counter(api.JobState.Enum.Name(job.state) for job in jobs)


def listening_addresses(pid):
    sockets = psutil.Process(pid).net_connections()
    return {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"}


def test_a_signal_cancels_the_job_before_the_lock_is_freed(host):
    write_held_job(folder := host.folder / "held")
    flags = {"runner": "PortableRunner", "job_endpoint": "localhost:8099"}
    line = ["held/held.py", *arguments(flags), "--environment_type=LOOPBACK"]
    job = host.start(*line, log="held.log")
    host.wait_until((folder / "held").exists, job)
    assert host.call(listening_addresses, job.pid) == {"127.0.0.1"}

    def printed():
        # The server only pretends to cancel, and fails the job once its worker refuses to go on.
        if WAITING in (text := host.log("held.log")) and (folder / "hold").exists():
            assert host.call(job_states)["CANCELLED"] == 1
        return text

    assert_lock_outlasts_the_step(job, folder, printed, signal.SIGHUP)
    assert host.start(*line, log="held.log").wait(PATIENCE_SECONDS) == 0, host.log("held.log")
    assert manifest_of(folder / "out")["counts"]["rows_written"] == 100
