"""Both stores behind a proxy that refuses, stalls, resets and cuts."""

import json
import os
import pickle
import random
import signal
import subprocess
import threading
import time
import uuid
from types import SimpleNamespace

import pytest
import tenacity

import trainshards
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.faulty_proxy import FAULTS, proxy_to
from tests.support.jobs import command_line, run
from tests.support.servers import LOOPBACK, download, free_port, upload
from trainshards import storage
from trainshards.errors import JobError
from trainshards.sink.publishing import lock
from trainshards.sink.publishing.lock import locked
from trainshards.storage import gcs, locations, objects, retries
from trainshards.storage.gcs import GCS
from trainshards.storage.locations import locate
from trainshards.storage.objects import ObjectPath
from trainshards.storage.s3 import S3

pytestmark = pytest.mark.slow

CONTENT = random.Random(0).randbytes(2**20)
WITHOUT_STALLS = [fault for fault in FAULTS if "stall" not in str(fault)]


def store_at(scheme, endpoint):
    return GCS(endpoint) if scheme == "gs" else S3((("endpoint_url", endpoint),))


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(retries, "LONGEST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 20)
    monkeypatch.setattr(objects, "_answered", set())  # a port may be used again


@pytest.fixture(params=["gs", "s3"])
def scheme(request):
    return request.param


@pytest.fixture
def proxy(request, scheme, monkeypatch):
    with proxy_to(request.getfixturevalue("moto" if scheme == "s3" else "_gcs_emulator")) as proxy:
        monkeypatch.setattr(locations, "_configured", {scheme: store_at(scheme, proxy.url)})
        yield proxy


@pytest.fixture
def folder(scheme, proxy):
    return locate(f"{scheme}://bucket/{uuid.uuid4().hex}")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the retries see. A test moves it on when it makes a request fail."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 300)
    monkeypatch.setattr(retries, "_next_notices", {})
    for module in (retries, tenacity):
        monkeypatch.setattr(module, "time", clock)
    return clock


def in_turn(*faults):
    left = iter(faults)
    return lambda request: next(left, None)


def first_try_of_each(fault):
    seen = set()

    def decide(request):
        key = (request.method, request.path)
        seen.symmetric_difference_update({key})
        return fault if key in seen else None

    return decide


@pytest.mark.parametrize("fault", FAULTS)
def test_every_operation_outlasts_a_fault(tmp_path, folder, proxy, fault, monkeypatch):
    monkeypatch.setattr(retries, "READ_SECONDS", 0.3 if "stall" in str(fault) else 30)
    (source := tmp_path / "file").write_bytes(CONTENT)
    a, b, c = (folder / name for name in "abc")
    for operation, expected in [
        (lambda: a.write_bytes(CONTENT), None),
        (lambda: b.upload(source), None),
        (lambda: b.copy_to(c), None),
        (b.delete, None),
        (lambda: a.info().size, len(CONTENT)),
        (lambda: [entry.key for entry in folder.objects()], ["a", "c"]),
        (a.read_bytes, CONTENT),
        (lambda: c.read_bytes(range(5, 900_000)), CONTENT[5:900_000]),
    ]:
        proxy.fault = in_turn(fault)
        assert operation() == expected
    assert proxy.faults == [fault] * 8


def test_a_job_gives_the_same_bytes_when_a_third_of_its_requests_fail(tmp_path, folder, proxy):
    flags = flags_for("codegeex", tmp_path / "in") | {"shuffle": True, "num_shards": 2}
    run("codegeex", **flags, output=tmp_path / "local")
    chance = random.Random(1)
    proxy.fault = lambda request: chance.random() < 1 / 3 and chance.choice(WITHOUT_STALLS)
    flags["input"] = upload(flags["input"], f"{folder}/in")
    run("codegeex", **flags, output=folder / "out")
    assert_same_shards(download(f"{folder}/out", tmp_path / "remote"), tmp_path / "local")
    assert len(trainshards.open(f"{folder}/out")) == 64
    assert set(proxy.faults) == set(WITHOUT_STALLS)


@pytest.mark.parametrize("fault", [503, "reset", "lose the answer"])
def test_a_large_file_goes_on_from_the_part_that_failed(
    tmp_path, scheme, folder, proxy, fault, monkeypatch
):
    monkeypatch.setattr(gcs, "_UPLOAD_PIECE_BYTES", 2**22)
    (source := tmp_path / "file").write_bytes(CONTENT * 9)

    def is_last_part(request):
        return "partNumber=2" in request.path or "8388608-" in str(request.headers["Content-Range"])

    # Google's stand-in forgets an upload that is complete, and would hang up instead of saying so.
    is_forgotten = (scheme, fault) == ("gs", "lose the answer")
    spoil = in_turn(fault, 410) if is_forgotten else first_try_of_each(fault)
    proxy.fault = lambda request: is_last_part(request) and spoil(request)
    (folder / "a").upload(source)
    if fault != "lose the answer":
        assert sum(request.method == "PUT" for request in proxy.requests) == 3 + (scheme == "gs")
    (folder / "a").copy_to(folder / "b")
    assert (folder / "b").read_bytes() == CONTENT * 9
    assert proxy.faults


@pytest.mark.parametrize("scheme", ["s3"])
def test_an_upload_that_the_store_has_forgotten_starts_again(tmp_path, folder, proxy):
    (source := tmp_path / "file").write_bytes(CONTENT * 9)
    spoil = in_turn(None, "lose the answer", (404, "NoSuchUpload"))
    proxy.fault = lambda request: request.method == "POST" and spoil(request)
    (folder / "a").upload(source)
    assert len(proxy.faults) == 2
    assert (folder / "a").read_bytes() == CONTENT * 9


@pytest.mark.parametrize("span", [None, range(1000, 2**20 - 1000)])
def test_a_cut_body_is_fetched_again(folder, proxy, span):
    (folder / "a").write_bytes(CONTENT)
    proxy.fault = in_turn("cut", 503, "cut")
    assert (folder / "a").read_bytes(span) == (CONTENT[1000:-1000] if span else CONTENT)
    assert len(proxy.faults) == 3


@pytest.mark.parametrize("new", [CONTENT[::-1], b"short"], ids=["as long", "shorter"])
def test_a_cut_body_is_never_joined_to_another_version(scheme, folder, proxy, new):
    direct = ObjectPath(store_at(scheme, proxy.upstream), "bucket", f"{folder.key}/a")
    direct.write_bytes(CONTENT)
    proxy.fault = in_turn("cut")

    def replace_after_the_first(request, status, headers, body):
        if len(proxy.requests) == 1:
            direct.write_bytes(new)
        return status, headers, body

    proxy.edit = replace_after_the_first
    assert (folder / "a").read_bytes() == new


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "503"), ("reset", "Connection"), ("cut", "IncompleteRead")]
)
def test_an_outage_is_waited_out_for_minutes_and_then_named(
    folder, proxy, clock, caplog, fault, cause
):
    def down_for(seconds):
        end = clock.now + seconds

        def decide(request):
            clock.now += 10
            return clock.now <= end and fault

        return decide

    (path := folder / "a").write_bytes(b"1")
    proxy.fault = down_for(280)
    assert path.read_bytes() == b"1"
    notices = [one for one in caplog.messages if one.startswith(f"Waiting for {path.store.scheme}")]
    assert len(notices) == 5
    assert all(cause in notice for notice in notices)

    proxy.fault, start = down_for(1000), clock.now
    with pytest.raises(JobError, match=cause) as raised:
        path.read_bytes()
    assert "credentials" not in str(raised.value)
    assert 300 <= clock.now - start <= 330


def test_a_try_that_outlasts_the_patience_is_not_the_last(folder, proxy, clock):
    def fail_late(request):
        clock.now += 1000
        return not proxy.faults and 503

    proxy.fault = fail_late
    (folder / "a").write_bytes(b"1")
    assert proxy.faults == [503]


def test_retrying_leaves_a_trainers_seed_alone(folder, proxy):
    (folder / "a").write_bytes(b"1")
    proxy.fault, state = in_turn(503, "cut"), random.getstate()
    assert (folder / "a").read_bytes() == b"1"
    assert random.getstate() == state


def test_the_clean_up_after_a_signal_does_not_wait(folder, proxy):
    proxy.fault = lambda request: 503
    with pytest.raises(KeyboardInterrupt):
        try:
            raise KeyboardInterrupt
        finally:
            (folder / "a").delete()
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("status", [400, 403, 501])
def test_a_refusal_is_not_tried_again_and_only_some_are_about_credentials(folder, proxy, status):
    proxy.fault = lambda request: (status, "TheStoresOwnWords")
    with pytest.raises(JobError, match="TheStoresOwnWords") as raised:
        list(folder.objects())
    assert ("Check the credentials" in str(raised.value)) == (status != 501)
    assert len(proxy.requests) == 1


def test_wrong_credentials_are_named_at_once(folder, proxy):
    proxy.fault = lambda request: (401, "TheStoresOwnWords")
    with pytest.raises(JobError, match="credentials"):
        list(folder.objects())
    assert len(proxy.requests) == 1


def test_missing_credentials_are_not_waited_for():
    from botocore.exceptions import NoCredentialsError
    from google.auth.exceptions import DefaultCredentialsError

    assert not S3().is_transient(NoCredentialsError())
    assert not GCS().is_transient(DefaultCredentialsError("None"))


def test_a_wrong_endpoint_is_named(scheme, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_ANSWER_SECONDS", 0)
    port = free_port()
    path = ObjectPath(store_at(scheme, f"http://{LOOPBACK}:{port}"), "bucket", "a")
    with pytest.raises(JobError, match=f"{LOOPBACK}.*{port}") as raised:
        path.info()
    assert "credentials" not in str(raised.value)


def down_until(seconds, clock, fault):
    def decide(request):
        clock.now += 1
        return clock.now <= seconds and fault

    return decide


def test_a_job_soon_gives_up_on_a_store_that_has_never_answered(tmp_path, folder, proxy, clock):
    proxy.fault = down_until(1000, clock, "reset")
    with pytest.raises(JobError, match=r"never answered\. Check its endpoint"):
        run("codegeex", **flags_for("codegeex", tmp_path / "in"), output=folder)
    assert 10 <= clock.now <= 20


def test_a_store_that_is_busy_from_the_start_is_waited_for(folder, proxy, clock):
    proxy.fault = down_until(40, clock, 503)
    assert not (folder / "a").is_file()


def test_a_worker_that_starts_during_an_outage_waits(folder, proxy, clock):
    proxy.fault = down_until(40, clock, "reset")
    assert not pickle.loads(pickle.dumps(folder / "a")).is_file()


def test_writing_to_a_wrong_bucket_says_so_at_once(scheme, proxy):
    proxy.fault = lambda request: (404, "NoSuchBucket")
    with pytest.raises(JobError, match=f"bucket {scheme}://absent does not exist"):
        locate(f"{scheme}://absent/a").write_bytes(b"1")
    assert len(proxy.requests) == 1


def test_a_marker_whose_answer_was_lost_is_still_ours(folder, proxy):
    spoil = in_turn("lose the answer", (412, "PreconditionFailed"))
    proxy.fault = lambda request: request.method in ("PUT", "POST") and spoil(request)
    with locked(folder):
        assert len(proxy.faults) == 2
    assert not folder.exists()


def test_a_marker_that_another_run_took_over_is_left_to_it(folder, monkeypatch):
    marker = folder / ".beam-jobs/lock"
    theirs = json.dumps({"host": "other", "pids": None, "pid": 1, "run": "x", "time": time.time()})
    taken, read_json = threading.Event(), storage.read_json
    looked = threading.Event()

    def read_after_the_takeover(path):
        if threading.current_thread() is not threading.main_thread():
            taken.wait()
            looked.set()
        return read_json(path)

    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.001)
    monkeypatch.setattr(storage, "read_json", read_after_the_takeover)
    with pytest.raises(JobError, match=r"process 1 on other\) took"), locked(folder):
        marker.write_bytes(theirs.encode())
        taken.set()
        assert looked.wait(60)
    assert marker.read_bytes().decode() == theirs


def test_one_failure_ends_the_waiting_of_other_threads(folder, proxy, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", float("inf"))
    waiting = threading.Event()
    proxy.fault = lambda request: waiting.set() or 503

    def work(item):
        if item == "fails":
            waiting.wait()
            raise ValueError(item)
        (folder / item).info()

    with pytest.raises(ValueError, match="fails"):
        storage.in_threads(work, ["fails", "waits"])


def test_the_command_says_that_it_waits_and_can_be_stopped(tmp_path, scheme, folder, proxy):
    flags = flags_for("codegeex", tmp_path / "in") | {"output": folder, "format": "bin"}
    flags |= {"s3_endpoint_url": proxy.url} if scheme == "s3" else {}

    def from_the_first_chunk_on(request):
        """A worker reads it, or writes it to S3. So it is a worker that waits."""
        is_chunk = "000000-000000" in request.path
        return (is_chunk or proxy.faults) and 503

    proxy.fault = from_the_first_chunk_on
    env = os.environ | {"STORAGE_EMULATOR_HOST": proxy.url}
    line = command_line("codegeex", **flags)
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("Waiting for" in line and "503" in line for line in job.stderr)
            job.send_signal(signal.SIGTERM)
            assert job.wait(100) == 128 + signal.SIGTERM
            assert "The same command resumes" in job.stderr.read()
        finally:
            job.kill()


@pytest.mark.parametrize("body", [b"", b"{}", b"<html><body>Maintenance</body></html>"])
def test_an_answer_that_is_no_listing_does_not_end_one(folder, proxy, body):
    (folder / "a").write_bytes(b"1")
    spoiled = [body]

    def edit(request, status, headers, content):
        is_spoiled = spoiled and "prefix=" in request.path
        return status, headers, spoiled.pop() if is_spoiled else content

    proxy.edit = edit
    assert list(storage.files_under(folder)) == ["a"]
    assert not spoiled


@pytest.mark.parametrize("scheme", ["s3"])
def test_a_full_store_gets_no_advice_on_credentials_or_endpoints(folder, proxy):
    (folder / "a").write_bytes(b"1")
    proxy.fault = lambda request: (403, "QuotaExceeded")
    with pytest.raises(JobError, match="QuotaExceeded") as raised:
        (folder / "b").write_bytes(b"1")
    assert "Check the" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["s3"])
def test_a_store_that_calls_a_conditional_write_invalid_can_be_locked(folder, proxy):
    proxy.fault = lambda request: "If-None-Match" in request.headers and (400, "InvalidArgument")
    with locked(folder):
        assert list(storage.files_under(folder))
    assert proxy.faults
