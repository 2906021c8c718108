import subprocess
from pathlib import Path

import pytest

from tests.support.every_job import flags_for
from tests.support.jobs import run
from tests.support.outputs import manifest_of, rows_of
from tests.trainshards.kernels import cases
from trainshards.kernels import build, library


@pytest.mark.parametrize("check", cases.CHECKS)
def test_a_kernel_agrees_with_its_twin(check):
    cases.run(check, range(150))


@pytest.mark.slow
def test_a_short_fuzz_under_the_sanitizers(tmp_path):
    line = ["make", "--old-file=dev", "fuzz", "SEEDS=150", f"FUZZED={tmp_path / 'fuzzed.so'}"]
    ended = subprocess.run(line, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr[-3000:]
    assert ended.stdout.count("150 cases") == len(cases.CHECKS)


def test_a_library_from_other_sources_is_not_used(monkeypatch, tmp_path):
    (path,) = build.FOLDER.glob("*.so")
    assert library.load(path)
    (tmp_path / "other.so").write_bytes(b"\x7fELF, for another machine")
    assert library.load(tmp_path / "other.so") is None
    monkeypatch.setattr(build, "source_checksum", lambda: 1)
    assert library.load(path) is None


@pytest.mark.slow
@pytest.mark.parametrize("job", ["codegeex", "tfrecord", "bert"])
def test_a_run_without_kernels_gives_the_same_shards_and_says_so_once(tmp_path, monkeypatch, job):
    flags = flags_for(job, tmp_path / "in") | {"format": "mindrecord,tfrecord"}
    fast = run(job, **flags, validation_fraction=0.3, output=tmp_path / "fast").manifest
    rows = rows_of(tmp_path / "fast")
    monkeypatch.setattr(library, "compiled", None)
    monkeypatch.setattr("trainshards.tokenizer.encoder._encoders", {})
    run(job, **flags, validation_fraction=0.3, output=tmp_path / "slow")
    slow = manifest_of(tmp_path / "slow")
    assert slow["shards"] == fast["shards"]
    assert rows_of(tmp_path / "slow") == rows_of(tmp_path / "slow", "tfrecord") == rows
    assert sorted(slow["notices"]) == sorted([*fast["notices"], library.NOT_COMPILED])
