"""The file in which a job saves its trainer's settings."""

import subprocess

from beam_jobs.cli.summary import show_advice
from tests.support.corpora import EOD, documents, write_ids
from tests.support.jobs import run
from tests.support.outputs import manifest_of
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output


def finished(tmp_path, trainer, out, **flags):
    """Runs the job, and its last step, which prints and saves the settings."""
    (tmp_path / "in").mkdir(exist_ok=True)
    write_ids(tmp_path / "in/a.jsonl", documents(20))
    run("lm_corpus", input=tmp_path / "in", output=out, trainer=trainer, eod_id=EOD, **flags)
    show_advice(Output(out, manifest_of(out)), (), trainer)
    return sorted(path.name for path in out.glob("settings-*"))


def words_in(path):
    script = 'source "$0"; printf "%s\\0" "${DATA_ARGS[@]}"'
    return subprocess.check_output(["bash", "-c", script, path], text=True).split("\0")[:-1]


def test_bash_reads_it_and_it_follows_an_appended_part(tmp_path):
    out = tmp_path / "a b'$c`d`"
    assert finished(tmp_path, "megatron", out) == ["settings-for-megatron.sh"]
    saved = out / "settings-for-megatron.sh"
    assert words_in(saved)[:2] == ["--data-path", f"{out}/train/part-00000-of-00001"]
    write_ids(tmp_path / "in/b.jsonl", [[1, 2, 3]])
    finished(tmp_path, "megatron", out, append=True)
    assert sum(word.startswith(f"{out}/train/") for word in words_in(saved)) == 2


def test_it_is_no_stray_and_goes_with_its_output(tmp_path):
    out = tmp_path / "out"
    finished(tmp_path, "megatron", out)
    assert faults_of(Output(out, manifest_of(out)), None) == []
    assert not (out / ".beam-jobs").exists()
    run("convert", input=out, output=tmp_path / "copy", format="parquet")
    assert not (tmp_path / "copy/skipped.jsonl").exists()
    assert finished(tmp_path, "nanogpt", out, overwrite=True) == ["settings-for-nanogpt.py"]
    (out / "settings-for-llmc.sh").touch()
    assert "is a stray file" in faults_of(Output(out, manifest_of(out)), None)[0]
