"""The command as a person meets it."""

import contextlib
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from tests.support.inputs import codegeex_lmdb, padded, token_rows, write_lmdb
from tests.support.jobs import command, command_line
from tests.support.outputs import contents_of, ids_of, shard_paths


def test_one_worker_and_two_give_the_same_bytes(tmp_path, mindspore):
    rows = token_rows(5000, longest=2500)
    database = codegeex_lmdb(tmp_path / "db", rows)
    for workers in (1, 2):
        flags = {"output": tmp_path / str(workers), "direct_num_workers": workers, "num_shards": 3}
        ended = command("codegeex", "--runner=DirectRunner", code_data=database, **flags)
        assert ended.stderr == ""
    assert contents_of(tmp_path / "1") == contents_of(tmp_path / "2")
    read = np.stack([row["input_ids"] for row in mindspore.read(shard_paths(tmp_path / "2")[0])])
    assert read.dtype == np.int64
    assert np.array_equal(read, padded(rows, 2049))


@pytest.mark.slow
def test_the_summary(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", [[1], [], [1] * 6, [1] * 3])
    flags = {
        "input": database,
        "output": tmp_path / "out",
        "seq_length": 3,
        "max_reject_fraction": 1,
    }
    summary = command("codegeex", **flags).stdout
    assert "4 read, 1 rejected" in summary
    assert f"1 x the row is empty (first: {database}, key 1)" in summary
    assert "8 kept, 2 cut (20.0% of the input), 4 padding (33.3% of the output)" in summary
    assert f"{tmp_path}/out/train (1 mindrecord shard, 3 rows" in summary
    assert "is up to date" in command("codegeex", **flags).stdout


def test_with_no_input_it_runs_on_the_sample(tmp_path):
    ended = command("codegeex", options={"cwd": tmp_path})
    assert "sample" in ended.stderr
    assert f"{tmp_path}/out/codegeex/train" in ended.stdout
    assert {len(row) for row in ids_of(tmp_path / "out/codegeex")} == {2049}
    assert "is up to date" in command("codegeex", options={"cwd": tmp_path}).stdout


def test_help_has_examples_and_imports_no_beam():
    line = [sys.executable, "-X", "importtime", "-m", "beam_jobs", "codegeex", "--help"]
    ended = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "examples:\n  beam-jobs codegeex" in ended.stdout
    assert "apache_beam" not in ended.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_numpy_starts_no_threads():
    unlimited = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}

    def threads(**limit):
        program = "import beam_jobs, numpy, os; print(len(os.listdir('/proc/self/task')))"
        return subprocess.check_output([sys.executable, "-c", program], env=unlimited | limit)

    assert threads() == threads(OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seq_len", "5"], "Did you mean --seq_length?"),
        (["--ouptut=x"], "Did you mean --output?"),
        (["--job_nmae=x"], "Did you mean --job_name?"),
        (["db"], "'db' belongs to no flag"),
        (["--seq_length", "0"], "must be at least 1"),
        (["--format", "csv"], "there is no format 'csv'"),
        (["--runner", "Nope"], "cannot use --runner Nope"),
    ],
)
@pytest.mark.slow
def test_wrong_usage_exits_with_2(tmp_path, words, message):
    assert message in command("codegeex", *words, status=2, options={"cwd": tmp_path}).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_beams_options_pass_through_and_a_proxy_is_not_used(tmp_path):
    environment = os.environ | {"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}
    words = ["--job_name=mine", "--direct_running_mode=multi_processing"]
    command("codegeex", *words, output=tmp_path / "out", options={"env": environment})
    assert ids_of(tmp_path / "out")


@pytest.mark.slow
def test_the_inputs_text_is_printed_as_text(tmp_path):
    database = write_lmdb(tmp_path / "[bold]\x1b[2J", {0: {"\x1b]0;title\x07[red]": [1]}})
    error = command("codegeex", input=database, output=tmp_path / "out", status=1).stderr
    assert "\x1b" not in error
    assert r"\x1b]0;title\x07[red]" in error
    assert r"[bold]\x1b[2J" in error


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", [[1]] * 60_000)
    terminal, other_end = pty.openpty()
    line = command_line("codegeex", input=database, output=tmp_path / "out")
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(line, stdout=other_end, stderr=other_end, env=environment):
        os.close(other_end)
        shown = b""
        with contextlib.suppress(OSError):
            while part := os.read(terminal, 4096):
                shown += part
    assert all(word in shown for word in (b"Reading", b"Writing", b"/s", b" left", b"Done in"))
