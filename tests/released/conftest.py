import pytest

from tests.released.release import RELEASE, has_release, unpack_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder of the release's source."""
    if not has_release():
        pytest.skip(f"needs the git history, back to the release {RELEASE}")
    return unpack_release(tmp_path_factory.mktemp("release"))
