"""The package, installed outside the checkout with nothing but what it declares."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.outputs import ids_of

ROOT = Path(__file__).parents[1]
SOURCES = ["beam_jobs", "transforms", "trainshards", "setup.py", "pyproject.toml", "LICENSE"]


@pytest.mark.slow
def test_from_a_wheel_and_from_git(tmp_path):
    def call(*line, **options):
        ended = subprocess.run(line, capture_output=True, text=True, **{"cwd": tmp_path} | options)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    source = tmp_path / "source"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    call("git", "init", "-q", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "all", cwd=source)
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    call(sys.executable, "-m", "venv", "venv")
    pip = tmp_path / "venv/bin/pip"
    for number, package in enumerate([*tmp_path.glob("*.whl"), f"git+{source.as_uri()}"]):
        call(pip, "install", package)
        assert not {"mindspore", "tensorflow", "torch"} & set(call(pip, "list").lower().split())
        call(tmp_path / "venv/bin/beam-jobs", "codegeex", "--output", f"out{number}")
        assert len(ids_of(tmp_path / f"out{number}")[0]) == 2049
        call(pip, "uninstall", "--yes", "beam-jobs")
    assert number == 1
    shutil.rmtree(tmp_path / "venv")
