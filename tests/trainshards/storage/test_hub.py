"""The hub as a store, against a stand-in that the real client is content with."""

import itertools
import pickle
import random
import time

import pytest

from tests.support.hub import SIGNATURE, TOKEN, Answer, too_many
from trainshards import storage
from trainshards.errors import JobError, UsageError
from trainshards.storage import retries
from trainshards.storage.listing import as_patterns, list_files
from trainshards.storage.locations import locate

SET = "hf://datasets/me/set"
LARGE = random.Random(0).randbytes(300_000)
FILES = {"a.txt": b"small", "data/big #1 é?.bin": LARGE, "data/deep/er/c@2.txt": b"c", "empty": b""}
FILES |= {f"many/{n}.txt": b"%d" % n for n in range(7)}
BIG = f"{SET}/data/big #1 é?.bin"


def contents(pattern):
    files = list_files(as_patterns(pattern)).files
    return {file.location.key: file.head(10**6) for file in files}


def test_the_real_client_is_content_with_the_stand_in(hub, tmp_path):
    from huggingface_hub import HfApi, HfFileSystem, errors, hf_hub_download

    commit = hub.push("me/set", FILES, access="gated").partition("@")[2]
    api, where = HfApi(hub.endpoint, token=TOKEN), {"repo_type": "dataset"}
    assert api.dataset_info("me/set", revision="main").sha == commit
    listed = api.list_repo_tree("me/set", recursive=True, **where)
    sizes = {one.path: one.size for one in listed if hasattr(one, "size")}
    assert sizes == {key: len(content) for key, content in FILES.items()}
    assert hub.count("tree") == 5
    where |= {"endpoint": hub.endpoint, "cache_dir": tmp_path}
    system = HfFileSystem(endpoint=hub.endpoint, token=TOKEN)
    for key, content in FILES.items():
        with open(hf_hub_download("me/set", key, token=TOKEN, **where), "rb") as file:
            assert file.read() == content
        with system.open(f"datasets/me/set/{key}") as file:
            file.seek(len(content) // 2)
            assert file.read(1000) == content[len(content) // 2 :][:1000]
    assert len(system.glob("datasets/me/set/**/*.txt")) == 9 and hub.count("download")
    with pytest.raises(errors.GatedRepoError):
        hf_hub_download("me/set", "a.txt", **where | {"cache_dir": tmp_path / "other"})
    with pytest.raises(errors.RevisionNotFoundError):
        api.dataset_info("me/set", revision="nope")
    with pytest.raises(errors.RepositoryNotFoundError):
        api.dataset_info("me/nope")
    hub.spoil = lambda *_: too_many(7)
    with pytest.raises(errors.HfHubHTTPError, match="Retry after 7 seconds"):
        api.dataset_info("me/set")


def test_it_lists_once_and_only_what_is_asked_for(hub):
    hub.push("me/set", FILES)
    assert set(contents(f"{SET}/data")) == {key for key in FILES if key.startswith("data/")}
    assert not any("many" in request.path for request in hub.requests)
    assert contents(SET) == FILES
    listings = hub.count("tree")
    assert list(contents(f"{SET}/m*/[12].txt")) == ["many/1.txt", "many/2.txt"]
    assert contents(f"{SET}/data/deep/er/c@2.txt") and not locate(f"{SET}/no/such").exists()
    assert hub.count("tree") == listings


def test_a_branch_is_pinned_anew_each_time_and_a_commit_takes_no_request(hub):
    first = hub.push("me/set", {"a": "1"})
    assert as_patterns([SET, f"{SET}@main/a"]) == [first, f"{first}/a"]
    assert hub.count("revision") == 1
    second = hub.push("me/set", {"a": "2"})
    for branch, typed in (("refs/convert/parquet",) * 2, ("my/branch", "my%2Fbranch")):
        assert hub.push("me/set", {"a": branch}, branch) + "/a" == str(locate(f"{SET}@{typed}/a"))
    assert as_patterns([SET, first]) == [second, first] and hub.count("revision") == 4
    assert (contents(first), contents(SET)) == ({"a": b"1"}, {"a": b"2"})


def test_ranges_ask_the_hub_once_and_again_when_the_signature_has_run_out(hub):
    hub.push("me/set", FILES)
    path = locate(BIG)
    for hub.epoch in (0, 1):
        for start in range(1, 300_000, 10_000):
            assert path.read_bytes(range(start, start + 15_000)) == LARGE[start : start + 15_000]
    assert hub.count("resolve") == 3 and hub.bytes_sent < 4 * len(LARGE)


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.push("me/set", FILES, access="private")
    hub.links_to = hub.downloads  # as a mirror passes on the hub's own link to the next page
    assert contents(SET) == FILES
    for path, content in ((BIG, LARGE), (f"{SET}/a.txt", b"small")):
        assert locate(path).read_bytes(range(2, 4)) == content[2:4]
    assert {(one.kind, one.has_token) for one in hub.requests} == {
        *itertools.product(["revision", "tree", "resolve"], [True]),
        ("download", False),
    }
    assert TOKEN.encode() not in pickle.dumps(list_files(as_patterns(SET)).files)


@pytest.mark.parametrize("seed", range(3))
def test_faults_change_no_byte(hub, seed):
    hub.push("me/set", FILES)
    dice, page = random.Random(seed), Answer(200, {}, b"<html>Please wait</html>")

    def spoil(request, answer):
        faults = [too_many(), Answer(429), Answer(503), page, answer._replace(is_cut=True)]
        return dice.choice(faults) if dice.random() < 0.3 else answer

    hub.spoil = spoil
    assert contents(SET) == FILES
    with storage.open_binary(locate(BIG)) as file:
        assert b"".join(iter(lambda: file.read(9999), b"")) == LARGE


@pytest.mark.parametrize("refusal", [too_many(1), Answer(429, {"Retry-After": 1})])
def test_it_waits_as_long_as_the_hub_asks(hub, refusal):
    hub.push("me/set", FILES)
    hub.spoil = lambda _, answer: answer if hub.requests[1:] else refusal
    start = time.monotonic()
    locate(SET)
    assert time.monotonic() - start >= 1 and len(hub.requests) == 2


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (too_many(), "goes on limiting the requests for me/set"),
        (Answer(403), "answered 403"),
        (Answer(500), "answered 500"),
        (Answer(200, {}, LARGE), "did not send the range"),
    ],
)
def test_a_lasting_fault_is_an_error_without_secrets(hub, monkeypatch, caplog, answer, words):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0)
    hub.push("me/set", FILES)
    hub.spoil = lambda request, usual: answer if request.kind == "download" else usual
    with pytest.raises(JobError, match=words) as error:
        locate(BIG).read_bytes(range(5, 10))
    assert not any(secret in f"{error.value}{caplog.text}" for secret in (TOKEN, SIGNATURE))


@pytest.mark.parametrize(
    ("path", "token", "words"),
    [
        ("me/sett", "", "no data set me/sett, or it is private.*\n.*No token was sent"),
        ("me/sett", TOKEN, "no data set me/sett, or it is private.*\n.*token that was sent"),
        ("me/private", "", "or it is private.*\n.*HF_TOKEN"),
        (f"me/private@{'0' * 40}", "", "or it is private"),
        ("me/set", "hf_old", "Invalid credentials.*\n.*token that was sent"),
        ("me/gated", "", "me/gated is gated.\nAsk for access"),
        ("me/set@v2", "", "me/set has no branch, tag or commit 'v2'"),
        (f"me/set@{'0' * 40}", "", "has no branch, tag or commit"),
        ("me/set/train", "", "No file matches .*/train.\n.*To see the choices"),
    ],
)
def test_what_cannot_be_read_is_explained(hub, monkeypatch, path, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    for access in ("set", "private", "gated"):
        hub.push(f"me/{access}", FILES, access=access)
    with pytest.raises(JobError, match=words):
        contents(f"hf://datasets/{path}")


@pytest.mark.parametrize(
    "path",
    ["me/set", "dataset/me/set", "datasets/squad", "datasets/me/set@", "datasets/me/s t", ""],
)
def test_a_mistyped_path_takes_no_request(hub, path):
    with pytest.raises(UsageError, match="hf://datasets/OWNER/NAME"):
        locate(f"hf://{path}")
    assert not hub.requests


def test_offline_mode_stops_at_once(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(JobError, match=r"HF_HUB_OFFLINE.*\.$"):
        locate(SET)


def test_nothing_is_written(hub, tmp_path):
    path = locate(hub.push("me/set", FILES)) / "a.txt"
    for change in (lambda: path.write_bytes(b""), lambda: path.upload(tmp_path), path.delete):
        with pytest.raises(UsageError, match="only read"):
            change()
