"""A scheduler, three workers, a store and the driver, with no folder in common."""

import shutil
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.cluster import Cluster
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.gates import STAGING, WRITING
from tests.support.hosts import PATIENCE_SECONDS, Network, why_no_namespaces
from tests.support.inputs import write_jsonl
from tests.support.jobs import arguments, run
from tests.support.outputs import manifest_of
from tests.support.tokenizers import GPT2, reference

pytestmark = pytest.mark.slow

# The workers have neither this file nor what it defines.
OWN_PIPELINE = """
import dataclasses

import beam_jobs
from transforms import MapRows, ReadDocuments, RejectRecord, WriteToParquet

UNLUCKY = 13


@dataclasses.dataclass(frozen=True)
class Options:
    source: str
    target: str


def measured(row):
    if row["n"] == UNLUCKY:
        raise RejectRecord("it is unlucky")
    return {"n": row["n"], "length": len(row["text"])}


def pipeline(p, options):
    rows = p | ReadDocuments(options.source, keep=["n"]) | MapRows(measured)
    return rows | WriteToParquet(options.target, shuffle_seed=1, num_shards=4)


beam_jobs.run(pipeline, options=Options)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := why_no_namespaces():
        warnings.warn(f"The hosts are only processes and folders, since {reason}.", stacklevel=1)
    with Network(tmp_path_factory.mktemp("hosts"), is_isolated=not reason) as network:
        yield Cluster(network)


def upload(cluster, path, url):
    shutil.copy(path, cluster.driver.folder / "upload")
    return cluster.driver.call(servers.upload, Path("upload"), url)


def download(cluster, url, name):
    return cluster.driver.folder / cluster.driver.call(servers.download, url, Path(name))


def hold(workers, step):
    for worker in workers:
        for sign in worker.folder.glob(f"{step}.*"):
            sign.unlink()
        (worker.folder / f"{step}.hold").touch()


def release(workers, step):
    for worker in workers:
        (worker.folder / f"{step}.hold").unlink()


def first_held(cluster, job, step):
    """Gives a worker that is in the middle of `step`, and lets the others go on."""

    def held():
        return [one for one in cluster.workers if (one.folder / f"{step}.held").exists()]

    worker = cluster.driver.wait_until(held, job)[0]
    release([other for other in cluster.workers if other is not worker], step)
    return worker


def assert_succeeds(cluster, job):
    with suppress(subprocess.TimeoutExpired):
        job.wait(PATIENCE_SECONDS)
    hosts = (cluster.scheduler, *cluster.workers, cluster.driver)
    assert job.poll() == 0, "\n".join(f"{host.folder.name}:\n{host.log()}" for host in hosts)


def test_a_folder_that_only_the_driver_has_is_refused(tmp_path, cluster):
    if not cluster.network.is_isolated:
        pytest.skip(why_no_namespaces())
    cluster.top_up()
    output = cluster.driver.home / "out"  # each host has a folder of its own at this path
    flags = flags_for("codegeex", tmp_path / "in") | {"output": output} | cluster.flags
    job = cluster.driver.start("-m", "beam_jobs.codegeex", *arguments(flags))
    assert job.wait(PATIENCE_SECONDS) == 1
    assert f"cannot reach {output}" in cluster.driver.log()


def test_a_job_outlasts_a_killed_worker_and_one_that_is_cut_off_for_a_while(tmp_path, cluster):
    flags = flags_for("lm_corpus", tmp_path, ballast=50_000) | {"shuffle": True, "num_shards": 8}
    flags["tokenizer"] = cluster.driver.folder / "gpt2"
    reference(GPT2).save_pretrained(flags["tokenizer"])
    run("lm_corpus", **flags, output=tmp_path / "local")
    flags |= {
        "input": upload(cluster, flags["input"], "s3://bucket/corpus/data.jsonl"),
        "output": "s3://bucket/corpus/out",
        "tokenizer": cluster.driver.home / "gpt2",
    }
    hold(workers := cluster.top_up(), STAGING)
    hold(workers, WRITING)
    job = cluster.driver.start("-m", "beam_jobs.lm_corpus", *arguments(flags | cluster.flags))

    cluster.kill(first_held(cluster, job, STAGING))
    unlucky = first_held(cluster, job, WRITING)
    with unlucky.cut_off():
        release([unlucky], WRITING)
        cluster.wait_for_silence_of(unlucky, seconds=4)
        assert not (unlucky.folder / f"{WRITING}.left").exists()
        assert job.poll() is None

    assert_succeeds(cluster, job)
    assert_same_shards(download(cluster, flags["output"], "corpus"), tmp_path / "local")


def test_a_users_pipeline_ends_without_a_worker_that_comes_back_too_late(tmp_path, cluster):
    driver = cluster.driver
    (driver.folder / "own.py").write_text(OWN_PIPELINE)
    records = [{"text": "x" * (30_000 + n), "n": n} for n in range(100)]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    flags = {"source": upload(cluster, source, "s3://bucket/own/in.jsonl")}
    flags["max_reject_fraction"] = 0.1
    local = driver.start("own.py", *arguments(flags | {"target": "local"}))
    hold(cluster.top_up(), STAGING)
    assert_succeeds(cluster, local)
    assert manifest_of(driver.folder / "local")["counts"]["rows_written"] == 99

    line = ["own.py", *arguments(flags | {"target": "s3://bucket/own/out"} | cluster.flags)]
    job = driver.start(*line)
    late = first_held(cluster, job, STAGING)
    with late.cut_off():
        assert_succeeds(cluster, job)
    release([late], STAGING)
    late.wait_until(lambda: (late.folder / f"{STAGING}.left").exists() or late.is_idle())
    cluster.kill(late)

    # It may have staged a chunk after the end. That harms no shard, and the next run removes it.
    assert_succeeds(cluster, driver.start(*line))
    assert "up to date" in driver.log()
    assert_same_shards(download(cluster, "s3://bucket/own/out", "own"), driver.folder / "local")
