"""The packages, installed outside the checkout with nothing but what they declare."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.inputs import token_rows, write_jsonl
from tests.support.jobs import run
from tests.support.outputs import SHARDED, ids_of, shard_paths
from tests.support.pythons import install_python

ROOT = Path(__file__).parents[1]
FOLDERS = ["beam_jobs", "transforms", "trainshards", "reader"]
BUILT = ["build", "__pycache__", "*.so"]
FILES = ["setup.py", "pyproject.toml", "LICENSE"]

pytestmark = pytest.mark.slow


@pytest.fixture
def call(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*line, cwd=tmp_path):
        ended = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    return call


@pytest.fixture
def clone(tmp_path, call):
    source = tmp_path / "source"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(*BUILT))
    for name in FILES:
        shutil.copy(ROOT / name, source)
    call("git", "init", "-q", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "all", cwd=source)
    return source


def test_from_a_wheel_and_from_git(tmp_path, call, clone):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
    call(sys.executable, "-m", "venv", "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/beam-jobs"
    (wheel,) = tmp_path.glob("*.whl")
    call(pip, "install", "--no-compile", wheel)
    assert not {"mindspore", "tensorflow", "torch"} & set(call(pip, "list").lower().split())
    call(command, "codegeex", "--output", "alone")
    assert len(ids_of(tmp_path / "alone")[0]) == 2049
    call(pip, "uninstall", "--yes", "beam-jobs")

    call(pip, "install", f"git+{clone.as_uri()}")
    call(pip, "install", clone / "reader")  # the two share the files of trainshards
    call(pip, "check")
    call(command, "codegeex", "--output", "both")
    assert ids_of(tmp_path / "both") == ids_of(tmp_path / "alone")
    shutil.rmtree(tmp_path / "venv")


def test_the_reader_installs_without_a_compiler_and_reads(tmp_path, call, clone):
    ids = [row.tolist() for row in token_rows(9)]
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": row} for row in ids])
    run("convert", input=source, output=tmp_path / "out", format="mindrecord,tfrecord")
    install = ["install", "--no-deps", "--no-compile", "--target", "site", clone / "reader"]
    call("env", "CC=/no/compiler", sys.executable, "-m", "pip", *install)
    code = """
import trainshards
from trainshards.kernels import library

assert library.compiled is None and "/site/" in trainshards.__file__
for format in ("mindrecord", "tfrecord"):
    rows = trainshards.open("../out", format=format)
    print([rows[index]["input_ids"].tolist() for index in range(len(rows))])
"""
    assert call(sys.executable, "-c", code, cwd=tmp_path / "site") == f"{ids}\n" * 2


def test_the_reader_alone_on_python_3_10(tmp_path, call, clone):
    ids = [row.tolist() for row in token_rows(9)]
    source = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": row} for row in ids])
    out = tmp_path / "out"
    run("convert", input=source, output=out, format=",".join(SHARDED))
    sources = [(str(out), format) for format in SHARDED]
    for format in ("mindrecord", "megatron", "bin"):  # and without a manifest
        folder = shutil.copytree(shard_paths(out, format)[0].parent, tmp_path / format)
        sources.append((str(folder), None))

    call(install_python("3.10", tmp_path / "python"), "-m", "venv", "venv")
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"

    def assert_it_reads():
        call(pip, "check")
        read = call(python, "-I", ROOT / "tests/support/reader_alone.py", json.dumps(sources))
        assert json.loads(read) == [ids] * len(sources)
        return set(call(pip, "list", "--format=freeze").lower().split())

    call(pip, "install", "--no-compile", f"git+{clone.as_uri()}#subdirectory=reader")
    names = {line.partition("==")[0] for line in assert_it_reads()}
    assert "trainshards" in names
    assert names.isdisjoint({"apache-beam", "beam-jobs", "tokenizers", "transformers"})
    call(pip, "uninstall", "--yes", "trainshards")

    pins = {"numpy==1.26.4", "transformers==4.57.1"}  # as MindFormers needs
    call(pip, "install", "--no-compile", *pins)
    call(pip, "wheel", "--no-deps", clone / "reader")
    call(pip, "install", *tmp_path.glob("trainshards-*.whl"))
    assert pins <= assert_it_reads()
    for folder in ("venv", "python"):
        shutil.rmtree(tmp_path / folder)
