import os
import tempfile
from pathlib import Path

import pytest

# Cloud clients probe metadata addresses and real hosts unless told not to, before their import.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    CLOUDSDK_CONFIG=os.path.join(tempfile.gettempdir(), "beam-jobs-no-cloud-config"),
    TF_CPP_MIN_LOG_LEVEL="3",
)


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


@pytest.fixture(autouse=True)
def _resolve_tokenizers_once(monkeypatch):
    from tests.support.tokenizers import resolve_once

    monkeypatch.setattr("trainshards.tokenizer.saved.resolve_tokenizer", resolve_once)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"mindspore", "real_data"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
