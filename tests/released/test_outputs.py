"""What the release stored opens whole."""

import pickle

import pytest

from tests.released.release import run_script
from tests.released.store import rows_in
from trainshards.audit.verification import faults_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output


@pytest.mark.slow
def test_its_outputs_give_the_rows_that_its_own_reader_gives(release, tmp_path):
    """One test for all, so that parallel workers do not each have the release write them."""
    run_script(release, "store.py", tmp_path, BEAM_JOBS_CACHE=str(tmp_path / "cache"))
    expected = pickle.loads((tmp_path / "rows.pickle").read_bytes())
    assert {"lm_corpus", "formats", "appended"} < expected.keys()
    for name, rows in expected.items():
        output = tmp_path / "outputs" / name
        assert all(rows.values()), name
        assert rows_in(output) == rows, name
        assert faults_of(Output(output, read_manifest(output)), None) == [], name
