"""Stores that speak S3's protocol without Amazon's later additions."""

import multiprocessing
import re
import uuid
from argparse import ArgumentParser

import pytest

import trainshards
from beam_jobs.cli.beam_flags import parse_beam_flags
from beam_jobs.cli.stores import configure_stores
from tests.support.every_job import assert_same_shards, flags_for
from tests.support.faulty_proxy import proxy_to
from tests.support.jobs import run
from tests.support.servers import download, free_port
from trainshards.errors import JobError
from trainshards.storage import locations, s3
from trainshards.storage.locations import locate

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _new_clients(monkeypatch):
    monkeypatch.setattr(locations, "_configured", {})
    s3._client.cache_clear()
    yield
    s3._client.cache_clear()


@pytest.fixture
def proxy(moto, monkeypatch):
    with proxy_to(moto) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def folder(proxy):
    return locate(f"s3://bucket/{uuid.uuid4().hex}")


def refuse_what_is_new(request):
    """As Aliyun OSS, Huawei OBS and Tencent COS are reported to, between them."""
    if re.search("checksum|aws-chunked|x-amz-trailer|STREAMING-", str(request.headers), re.I):
        return 400, "InvalidArgument"
    if "?delete" in request.path and not request.headers["Content-MD5"]:
        return 400, "MissingContentMD5"
    return request.headers["If-None-Match"] and (501, "NotImplemented")


def test_a_job_sends_nothing_that_they_refuse(tmp_path, folder, proxy):
    flags = flags_for("codegeex", tmp_path / "in")
    run("codegeex", **flags, output=tmp_path / "local")
    proxy.fault = refuse_what_is_new
    run("codegeex", **flags, output=folder / "out")
    assert_same_shards(download(f"{folder}/out", tmp_path / "remote"), tmp_path / "local")
    (tmp_path / "large").write_bytes(bytes(9 * 2**20))
    (folder / "a").upload(tmp_path / "large")
    (folder / "a").copy_to(folder / "b")
    assert (folder / "b").info().size == 9 * 2**20
    assert proxy.faults == [(501, "NotImplemented")]  # for the marker


def test_checksums_can_be_asked_for(folder, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    (folder / "a").write_bytes(b"1")
    assert proxy.requests[-1].headers["x-amz-checksum-crc32"]


@pytest.mark.parametrize("has_token", [False, True])
def test_a_listing_has_all_its_pages(folder, proxy, has_token):
    """Huawei OBS leaves the token out, and boto3's paginator then ends after one page."""
    names = ["a", "b 中/1", "b 中/2", "c/1", "d", "e", "f"]
    for name in names:
        (folder / name).write_bytes(b"1")
    events = folder.store._client.meta.events
    events.register("provide-client-params.s3", lambda params, **_: params.update(MaxKeys=2))
    if not has_token:
        token = re.compile(b"<NextContinuationToken>.*</NextContinuationToken>")
        proxy.edit = lambda _, status, headers, body: (status, headers, token.sub(b"", body))
    faults = iter([None, 503, "cut"])
    proxy.fault = lambda request: next(faults, None)
    assert [entry.key for entry in folder.objects()] == names
    assert [path.name for path in folder.iterdir()] == ["a", "b 中", "c", "d", "e", "f"]


def test_amazons_own_endpoints_are_told_by_their_host():
    assert s3.is_amazon("https://s3.eu-west-1.amazonaws.com")
    assert s3.is_amazon("https://s3.cn-north-1.amazonaws.com.cn:443/")
    assert not s3.is_amazon("https://s3.amazonaws.com.example/s3.amazonaws.com")


def url_of_a_request(path, request=None):
    """Stops it before it is sent."""

    def stop(request, **_):
        raise JobError(request.url)

    path.store._client.meta.events.register("before-send", stop)
    with pytest.raises(JobError) as raised:
        (request or path.info)()
    return str(raised.value)


@pytest.mark.parametrize(
    ("style", "url"),
    [("virtual", "http://bucket.localhost:{}/a"), ("path", "http://localhost:{}/bucket/a")],
)
def test_the_flag_for_the_addressing_style_reaches_a_worker(style, url):
    port = free_port()
    flags = ["--s3_endpoint_url", f"http://localhost:{port}", "--s3_addressing_style", style]
    configure_stores(parse_beam_flags(flags, ArgumentParser()))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(url_of_a_request, [locate("s3://bucket/a")]) == url.format(port)


def test_the_library_takes_the_addressing_style_from_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{free_port()}")
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtual")
    url = url_of_a_request(locate("s3://bucket"), lambda: trainshards.open("s3://bucket/out"))
    assert url.startswith("http://bucket.localhost:")
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "host")
    with pytest.raises(JobError, match="must be path or virtual"):
        trainshards.open("s3://bucket/out")


@pytest.mark.parametrize("refusal", [(403, "PathStyleDomainForbidden"), (404, "NoSuchKey")])
def test_a_store_that_refuses_the_style_gets_advice(tmp_path, folder, proxy, refusal):
    proxy.fault = lambda request: refusal
    with pytest.raises(JobError, match="set AWS_S3_ADDRESSING_STYLE=virtual"):
        run("codegeex", **flags_for("codegeex", tmp_path / "in"), output=folder)
