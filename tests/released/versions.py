"""The released code and today's, each run in processes of its own."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

RELEASE = "cfdc259"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Version:
    root: Path

    def run(self, *words, cwd, status=0):
        """PYTHONPATH comes before an installed copy, so `cwd` must hold no other."""
        environment = os.environ | {
            "PYTHONPATH": str(self.root),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "COLUMNS": "1000",  # so that --help breaks no line
        }
        cwd.mkdir(parents=True, exist_ok=True)
        line = list(map(str, words))
        ended = subprocess.run(
            line, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
        )
        assert ended.returncode == status, f"{self.root}: {line}\n{ended.stdout}{ended.stderr}"
        return ended

    def python(self, *words, **options):
        return self.run(sys.executable, *words, **options)

    def command(self, name, *words, **options):
        return self.python("-m", f"beam_jobs.{name}", *words, **options)


TODAY = Version(ROOT)


def has_release():
    line = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    try:
        return subprocess.run(line, cwd=ROOT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def unpack_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder / "code", filter="data")
    release = Version(folder / "code")
    # If an installed copy won, today's code would be compared with itself.
    for version in (release, TODAY):
        for package in ("beam_jobs", "transforms", "trainshards"):
            find = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
            origin = version.python("-c", find, cwd=folder).stdout.strip()
            assert Path(origin).is_relative_to(version.root), origin
    return release


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())
