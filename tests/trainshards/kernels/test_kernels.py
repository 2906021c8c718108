import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.every_job import flags_for
from tests.support.jobs import run
from tests.support.outputs import manifest_of, rows_of
from tests.trainshards.kernels import cases
from trainshards.kernels import library


@pytest.mark.parametrize("check", cases.CHECKS)
def test_a_kernel_on_sound_and_damaged_input(check):
    cases.run(check, range(150))


@pytest.mark.slow
def test_a_short_fuzz():
    line = [
        "make",
        "--old-file=.venv/.core",
        "fuzz",
        "SEEDS=20",
        f"BIN={Path(sys.executable).parent}",
    ]
    ended = subprocess.run(line, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr[-3000:]
    assert ended.stdout.count("20 cases") == len(cases.CHECKS)


def test_the_compiled_loops_check_their_indices():
    memory = np.zeros(100, np.uint8)
    values, offsets = np.full(50, 300, np.uint16), np.array([0, 50])
    words = library.words_of(memory[:20])
    with pytest.raises(IndexError):
        library.compiled.encode_varints(values, offsets, words, np.zeros(2, np.int64))
    assert memory[:20].any() and not memory[20:].any()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "loops.py", "utf8.py", "machine"])
def test_only_a_build_of_this_source_for_this_machine_is_used(tmp_path, change):
    package = shutil.copytree(Path(library.__file__).parents[1], tmp_path / "trainshards")
    if change.endswith(".py"):
        with open(package / "kernels" / change, "a") as file:
            file.write("# changed\n")
    if change == "machine":
        built = package / "kernels" / Path(library.compiled.files[0]).name
        built.write_bytes(b"\x7fELF, for another machine")
    code = "from trainshards.kernels import library; print(library.loops().files[0])"
    found = subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path, text=True)
    assert Path(found.strip()).parent == package / "kernels"
    assert Path(found.strip()).suffix == (".so" if change == "none" else ".py")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["codegeex", "tfrecord", "bert"])
def test_a_run_without_a_compiler_gives_the_same_shards_and_says_so_once(
    tmp_path, monkeypatch, job
):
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
