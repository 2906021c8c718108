import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["gpt2_mindrecord", "gpt2_bin", "bert_qa", "t5_dialog", "mindspore_lm"]
)
def test_the_loss_falls(tmp_path, name):
    script = Path(__file__).parents[1] / f"examples/{name}.py"
    line = [sys.executable, script, "--steps", "12", "--folder", tmp_path]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-2000:]
    losses = list(map(float, re.findall(r"loss (\S+)", ended.stdout)))
    assert len(losses) == 12
    assert sum(losses[-3:]) < 0.95 * sum(losses[:3])
