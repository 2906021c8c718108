import subprocess
import sys
from importlib import metadata

import pytest

from beam_jobs.runners.wheel import build_wheel


@pytest.mark.slow
def test_pip_installs_the_wheel_with_what_workers_need(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, build_wheel(tmp_path)], check=True)
    (installed,) = metadata.distributions(path=[str(site)])
    assert f"tokenizers=={metadata.version('tokenizers')}" in installed.requires
    assert not [line for line in installed.requires if line.startswith(("transformers", "wheel"))]
    assert (site / "trainshards/storage/__init__.py").is_file()
    code = "from trainshards.kernels import library; print(library.compiled.files)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=site, text=True)
    assert str(site / "trainshards/kernels") in found
