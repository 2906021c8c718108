import gc
import os
import sys
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path

import pytest

# Cloud clients probe metadata addresses and real hosts unless told not to, before their import.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    CLOUDSDK_CONFIG=os.path.join(tempfile.gettempdir(), "beam-jobs-no-cloud-config"),
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    no_proxy=",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("no_proxy")])),
    BEAM_JOBS_CACHE=os.path.join(tempfile.gettempdir(), "beam-jobs-test-cache"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TF_CPP_MIN_LOG_LEVEL="3",
    # pytest's workers fill the cores, and threads that spin for a further one starve them.
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
# Container images often set this, and each of hundreds of commands would compile our source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

QUICK_TESTS_PER_FILE = 4


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("BEAM_JOBS_TEST_DATA")
    if not folder:
        pytest.skip("BEAM_JOBS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def mindspore():
    from tests.support.mindspore_peer import MindSporePeer

    with MindSporePeer() as peer:
        yield peer


@pytest.fixture(scope="session")
def _gcs_emulator(tmp_path_factory):
    from tests.support.servers import LOOPBACK, free_port, serving

    port = free_port()
    flags = ("--host", LOOPBACK, "--port", port, "--in-memory", "--default-bucket", "bucket")
    with serving(port, "gcp_storage_emulator", "start", *flags, cwd=tmp_path_factory.mktemp("gcs")):
        yield f"http://{LOOPBACK}:{port}"


@pytest.fixture
def gcs(_gcs_emulator, monkeypatch, tmp_path):
    """A new folder in the emulator."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", _gcs_emulator)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where copies are kept
    return f"gs://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """The endpoint of a real store that speaks S3, with the bucket "bucket"."""
    from tests.support.seaweedfs import seaweedfs

    with seaweedfs(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in that hf:// paths go to, with no token. Tokenizers do not go there."""
    from tests.support.hub import stand_in
    from trainshards.storage import locations
    from trainshards.storage.hub import Hub

    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr("trainshards.storage.retries.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("trainshards.storage.hub._folders", {})  # a port may come again
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where copies are kept
    with stand_in() as server:
        monkeypatch.setitem(locations._configured, "hf", Hub(server.endpoint))
        yield server


@pytest.fixture
def many_portions(monkeypatch):
    """Has even a small file cut into several."""
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 500)


@pytest.fixture(autouse=True)
def _resolve_tokenizers_once(monkeypatch):
    from tests.support.tokenizers import resolve_once

    monkeypatch.setattr("trainshards.tokenizer.saved.resolve_tokenizer", resolve_once)


@pytest.fixture(autouse=True)
def _faster_jobs(monkeypatch):
    from beam_jobs.runners.shortcuts import taking_shortcuts
    from beam_jobs.runners.worker import sample_often

    sample_often()
    monkeypatch.setattr(os, "fsync", os.fstat)  # for speed; test_syncs.py checks the calls
    with taking_shortcuts():
        yield


@pytest.fixture(autouse=True)
def _one_program_for_each_test():
    """A step that states a version depends on all files that its program has read."""
    from trainshards.ops.user.watch import PROGRAM

    PROGRAM.uses.clear()


def pytest_addoption(parser):
    told = f"run only the first {QUICK_TESTS_PER_FILE} tests of each file that are not slow"
    parser.addoption("--quick", action="store_true", help=told)


def pytest_configure(config):
    if config.getoption("quick"):
        # Where these are installed, other libraries spend seconds on importing them.
        sys.modules.update(dict.fromkeys(["torch", "tensorflow", "mindspore"]))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"mindspore", "real_data", "gcs", "seaweed"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    if config.getoption("quick"):
        kept = set(_sample_of(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _sample_of(items):
    """The first tests of each file that are not slow, in their first case or once for each job."""
    files = defaultdict(lambda: defaultdict(dict))
    for item in items:
        if not item.get_closest_marker("slow"):
            job = item.callspec.params.get("job") if hasattr(item, "callspec") else None
            files[item.path][item.originalname].setdefault(job, item)
    for tests in files.values():
        for cases in list(tests.values())[:QUICK_TESTS_PER_FILE]:
            yield from cases.values()


def pytest_collection_finish():
    """Spares the garbage collector its walks over all the modules, several times in each job."""
    gc.freeze()
    gc.set_threshold(50_000)
