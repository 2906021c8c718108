"""Runs a script beside a real trainer, which `make test-trainers` installs in a folder of its own.

That folder comes first on the script's path, so the trainer's pins hide those of the tests. PyTorch
and MindSpore are shared, since each is a gigabyte.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.trainers import check_for_trainer

SCRIPTS = Path(__file__).with_name("scripts")
_OFFLINE = {
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
}


def installed(trainer):
    folder = Path(sys.prefix, "trainers", trainer)
    assert folder.is_dir(), f"run `make test-trainers`, which installs {folder}"
    return folder


def printed_settings(trainer, output):
    """The text that a job and `verify` print, and that the job saves."""
    found = check_for_trainer(trainer, Output(output, read_manifest(output)))
    assert found.faults == []
    return found.text


def run_script(trainer, script, request, folder):
    """The script reads `request` from request.json in `folder`, and writes result.json there."""
    (folder / "request.json").write_text(json.dumps(request, default=str))
    own = {"PYTHONPATH": str(installed(trainer)), "HF_HOME": str(folder / "hub")}
    ended = subprocess.run(
        [sys.executable, SCRIPTS / script],
        cwd=folder,
        env=os.environ | _OFFLINE | own,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stdout[-4000:] + ended.stderr[-8000:]
    return json.loads((folder / "result.json").read_text())
