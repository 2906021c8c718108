"""The last release, taken from git's history."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "7d3a6a9"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def has_release():
    """A copy of the source may lack the history."""
    line = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    try:
        return subprocess.run(line, cwd=ROOT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def changed_pages():
    """The pages of its manual that have since been edited, moved or removed."""
    line = ["git", "diff", "--name-only", "--no-renames", "--diff-filter=MD", RELEASE, "--", "*.md"]
    return subprocess.check_output(line, cwd=ROOT, text=True).splitlines() if has_release() else []


def unpack_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run_script(code, name, *words, **variables):
    """Runs a script of this folder on the packages in the folder `code`. Gives what it prints."""
    line = [sys.executable, HERE / name, *words]
    environment = os.environ | {"PYTHONPATH": str(code)} | variables
    ended = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout
