import shutil

import pytest

from tests.support.numbered import numbered


@pytest.fixture(scope="session")
def forty(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("numbered") / "forty", range(40))


@pytest.fixture(scope="session")
def grown(forty):
    """A copy of `forty` with ten rows appended."""
    return numbered(shutil.copytree(forty, forty.with_name("grown")), range(40, 50), append=True)


@pytest.fixture(scope="session")
def other(forty):
    return numbered(forty.with_name("other"), range(100, 140))
