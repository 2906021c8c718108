"""A real scheduler and two worker processes."""

import asyncio
import collections
import os
import random
import signal
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import apache_beam as beam
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs.__main__ import JOBS
from tests.support import servers
from tests.support.duplicates import dropped_in, families
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.held_jobs import assert_lock_outlasts_the_step, wait_until, write_held_job
from tests.support.hub import files_in
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run, run_pipeline
from tests.support.large_jobs import WAYS, treat_as_large
from tests.support.outputs import contents_of
from trainshards.errors import JobError
from transforms import ApplyStep, FilterRows, ReadDocuments, Step, WriteToParquet

pytestmark = pytest.mark.slow

QUIET = (
    "--host",
    servers.LOOPBACK,
    "--no-dashboard",
    "--dashboard-address",
    f"{servers.LOOPBACK}:0",
)


@pytest.fixture(scope="module")
def cluster():
    """Yields a function that tops the workers up to two, and gives a client."""
    import distributed

    port, workers = servers.free_port(), []
    address = f"tcp://{servers.LOOPBACK}:{port}"

    def ready():
        workers[:] = [worker for worker in workers if worker.poll() is None]
        while len(workers) < 2:
            options = ("--nthreads", 1, "--no-nanny", "--preload", "transforms")
            workers.append(servers.start("dask", "worker", address, *options, *QUIET))
        client.wait_for_workers(2, timeout=120)
        return client

    with (
        servers.serving(port, "dask", "scheduler", "--port", port, *QUIET),
        distributed.Client(address, set_as_default=False) as client,
    ):
        yield ready
        for worker in workers:
            worker.kill()
            worker.wait()


def on_dask(client, job, **flags):
    """Returns, for each kind of event, the workers that reported it."""
    earlier = set(client.get_events())
    run(job, "DaskRunner", {"dask_client_address": client.scheduler.address}, **flags)
    workers = collections.defaultdict(set)
    for topic, events in client.get_events().items():
        if topic.startswith("beam-jobs") and topic not in earlier:
            for _, event in events:
                workers[event["event"]].add(event["worker"])
    return workers


def run_locally(job, folder):
    flags = flags_for(job, folder, ballast=100_000) | {"num_shards": 32, "shuffle": True}
    run(job, **flags, output=folder / "local")
    return flags


@pytest.mark.parametrize("job", JOBS)
def test_each_job_gives_the_local_bytes(tmp_path, cluster, job):
    workers = on_dask(cluster(), job, **run_locally(job, tmp_path), output=tmp_path / "dask")
    assert contents_of(tmp_path / "dask") == contents_of(tmp_path / "local")
    assert len(workers["staged"]) == len(workers["written"]) == 2


def test_cleaning_gives_the_local_bytes(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("transforms.first_pass._MOST_BYTES_FOR_ONE_WORKER", 0)
    records = [{"text": text, "n": n % 9} for n, text in enumerate(families(random.Random(0), 900))]
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", records), "dedup": "near"}
    run("clean", **flags, output=tmp_path / "local")
    workers = on_dask(cluster(), "clean", **flags, output=tmp_path / "dask")
    assert contents_of(tmp_path / "dask") == contents_of(tmp_path / "local")
    assert workers["compared"] and len(dropped_in(tmp_path / "dask")) > 200


@pytest.mark.parametrize(
    ("job", "step"),
    [("lm_corpus", "stage_chunk"), ("mix", "stage_chunk"), ("squad", "write_shard")],
)
def test_a_killed_worker_changes_no_byte(tmp_path, cluster, job, step):
    flags, client = run_locally(job, tmp_path), cluster()

    def die_after(step):
        from transforms import two_pass

        real = getattr(two_pass, step)
        setattr(two_pass, step, lambda *a: (real(*a), os.kill(os.getpid(), signal.SIGKILL)))

    client.run(die_after, step, workers=[min(client.nthreads())])
    on_dask(client, job, **flags, output=tmp_path / "killed")
    assert len(client.nthreads()) == 1
    assert contents_of(tmp_path / "killed") == contents_of(tmp_path / "local")


@pytest.mark.parametrize("way", WAYS)
def test_a_large_job_is_spread_over_the_workers_and_resumes(tmp_path, cluster, monkeypatch, way):
    records = [{"text": "x" * 200_000, "n": n} if n % 9 else {} for n in range(100)]
    flags = {"input": write_jsonl(tmp_path / "in", records), "format": "parquet", "shuffle": True}
    run("convert", **flags, max_reject_fraction=0.2, output=tmp_path / "local")
    treat_as_large(monkeypatch, way)
    with pytest.raises(JobError, match="12 of 100 records"):
        on_dask(cluster(), "convert", **flags, output=tmp_path / "dask")
    workers = on_dask(
        cluster(), "convert", **flags, max_reject_fraction=0.2, output=tmp_path / "dask"
    )
    # Checking the chunks is so quick that one worker may do it all.
    assert workers["kept"] and not workers["staged"]
    assert len(set().union(*workers.values())) == 2
    assert contents_of(tmp_path / "dask") == contents_of(tmp_path / "local")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_workers_read_the_hub_at_the_launchers_endpoint(tmp_path, cluster, hub, name):
    records = [{"text": os.urandom(10_000).hex()} for _ in range(100)]
    path = write_jsonl(tmp_path / name, records)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=10)
    hub.push("me/set", files_in(path))
    run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "local"))
    run_pipeline(
        lambda p: p | ReadDocuments("hf://datasets/me/set") | WriteToParquet(tmp_path / "dask"),
        "DaskRunner",
        {"dask_client_address": cluster().scheduler.address},
    )
    assert_same_shards(tmp_path / "dask", tmp_path / "local")
    assert (hub.count("revision"), hub.count("tree")) == (1, 1)


def test_the_command_has_a_summary_and_short_errors(tmp_path, cluster):
    flags = flags_for("convert", tmp_path) | {"output": tmp_path / "out", "runner": "DaskRunner"}
    flags["dask_client_address"] = cluster().scheduler.address
    failed = command("convert", **flags | {"columns": "ids,ballast"}, status=1)
    assert failed.stderr.startswith("Error: The format megatron holds only lists")
    assert "64 read, 0 rejected" in command("convert", **flags).stdout


def test_a_users_pipeline_with_two_sources_and_two_sinks(tmp_path, cluster):
    records = [{"text": "x" * 20_000, "n": n} for n in range(100)]
    paths = [write_jsonl(tmp_path / name, records) for name in "ab"]

    def pipeline(p, folder):
        read = [p | ReadDocuments(path, keep=["n"]) for path in paths] | beam.Flatten()
        read | WriteToParquet(folder / "all", shuffle_seed=1)
        read | FilterRows(lambda row: row["n"] < 5) | WriteToParquet(folder / "few")

    run_pipeline(lambda p: pipeline(p, tmp_path / "local"))
    address = {"dask_client_address": cluster().scheduler.address}
    results = run_pipeline(lambda p: pipeline(p, tmp_path / "dask"), "DaskRunner", address)
    assert [result.manifest["counts"]["rows_written"] for result in results] == [200, 10]
    assert contents_of(tmp_path / "dask") == contents_of(tmp_path / "local")


def test_no_scheduler(tmp_path):
    place = {"dask_client_address": f"tcp://{servers.LOOPBACK}:{servers.free_port()}"}
    with pytest.raises(JobError, match="No Dask scheduler answers"):
        run("codegeex", "DaskRunner", place | {"dask_connection_timeout": 1}, output=tmp_path)


@contextmanager
def held_job(folder, *flags):
    write_held_job(folder)
    line = [sys.executable, folder / "held.py", "--runner=DaskRunner", *flags]
    with open(folder / "log", "w") as log, psutil.Popen(line, stdout=log, stderr=log) as job:
        try:
            yield job
        finally:
            (folder / "hold").unlink(missing_ok=True)


def test_a_signal_frees_the_lock_only_when_the_workers_have_stopped(tmp_path, cluster):
    client = cluster()
    with held_job(tmp_path, f"--dask_client_address={client.scheduler.address}") as job:
        assert_lock_outlasts_the_step(job, tmp_path, (tmp_path / "log").read_text)
    assert not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values())


def test_the_cluster_that_a_job_starts_serves_nobody_without_its_key(tmp_path):
    import distributed

    with held_job(tmp_path, "--direct_num_workers=1") as job:
        wait_until((tmp_path / "held").exists, job)
        processes = (job, *job.children(recursive=True))
        sockets = (one for process in processes for one in process.net_connections())
        addresses = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
        assert {address.ip for address in addresses} == {servers.LOOPBACK}

        async def identity(address):
            async with distributed.rpc(f"tcp://{address.ip}:{address.port}", timeout=0.3) as server:
                return await server.identity()

        for address in addresses:
            with pytest.raises(OSError):
                asyncio.run(asyncio.wait_for(identity(address), 1))
            with suppress(ConnectionError), closing(HTTPConnection(*address, timeout=20)) as web:
                web.request("GET", "/health")
                assert web.getresponse().status == 404
    assert job.returncode == 0, (tmp_path / "log").read_text()


def test_a_step_is_set_up_once_in_each_worker(tmp_path, cluster, many_portions):
    log = tmp_path / "setups.log"

    class Counting(Step):
        def setup(self):
            with log.open("a") as file:
                print(os.getpid(), file=file)

        def process(self, row):
            self.count("rows")
            return row

    source = write_jsonl(tmp_path / "in.jsonl", [{"text": f"Page {n}."} for n in range(2000)])
    steps = ReadDocuments(source), ApplyStep(Counting()), WriteToParquet(tmp_path / "out")
    flags = {"dask_client_address": cluster().scheduler.address}
    (result,) = run_pipeline(lambda p: p | steps[0] | steps[1] | steps[2], "DaskRunner", flags)
    assert result.manifest["counts_by_step"]["Counting"]["rows"] == 2000
    workers = log.read_text().split()
    assert 0 < len(workers) == len(set(workers))


def test_an_input_that_is_closed_to_the_workers_is_refused(tmp_path, cluster):
    client, flags = cluster(), flags_for("codegeex", tmp_path / "in")

    def close_off(folder):  # permissions would not stop a test that runs as root
        os.unpatched_stat = stat = os.stat

        def refusing(path, **options):
            if str(path).startswith(folder):
                raise PermissionError(13, "Permission denied", str(path))
            return stat(path, **options)

        os.stat = refusing

    client.run(close_off, str(tmp_path / "in"))
    try:
        with pytest.raises(JobError, match="cannot reach"):
            on_dask(client, "codegeex", **flags, output=tmp_path / "out")
    finally:
        client.run(lambda: setattr(os, "stat", vars(os).pop("unpatched_stat")))
