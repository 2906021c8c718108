"""Flags that cannot apply, and flags that change no row."""

import pytest

import trainshards
from tests.support.every_job import flags_for
from tests.support.jobs import run
from tests.support.outputs import contents_of

NEEDS_A_TOKENIZER = pytest.mark.slow


def shards_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("part-*")}


@pytest.mark.parametrize(
    ("job", "ballast", "flag", "value"),
    [
        ("codegeex", 0, "megatron_dtype", "int32"),
        ("codegeex", 0, "sliding_stride", 7),
        ("codegeex", 0, "seed", 7),
        ("codegeex", 0, "text_field", "code"),
        ("convert", 0, "keep_loss_mask", True),
        pytest.param("lm_corpus", 0, "documents", "lines", marks=NEEDS_A_TOKENIZER),
        ("tfrecord", 0, "megatron_dtype", "int64"),
        pytest.param("codegeex", 1, "keep_loss_mask", True, marks=NEEDS_A_TOKENIZER),
        pytest.param("lm_corpus", 0, "fim_spm_rate", 0.1, marks=NEEDS_A_TOKENIZER),
    ],
)
def test_a_flag_that_cannot_apply_says_so(tmp_path, capsys, job, ballast, flag, value):
    flags = flags_for(job, tmp_path / "in", ballast) | {"output": tmp_path / "out"}
    before = contents_of(run(job, **flags).output)
    assert "no effect" not in capsys.readouterr().err
    assert not run(job, **flags, **{flag: value}).is_new
    assert f"--{flag} has no effect" in capsys.readouterr().err
    assert contents_of(tmp_path / "out") == before


def test_a_flag_that_applies_says_nothing(tmp_path, capsys):
    more = {"fit": "window", "sliding_stride": 7, "format": "megatron", "megatron_dtype": "int32"}
    run("codegeex", **flags_for("codegeex", tmp_path / "in"), **more, output=tmp_path / "out")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("job", "flag", "value", "recorded"),
    [
        ("codegeex", "eod_reset", 0, 0),
        ("codegeex", "eod_id", 50256, 50256),
        ("convert", "format", "lmdb,megatron", ["lmdb", "megatron"]),
        pytest.param("dialog", "train_batchsize", 9, 9, marks=NEEDS_A_TOKENIZER),
        pytest.param("squad", "n_best_size", 3, 3, marks=NEEDS_A_TOKENIZER),
        pytest.param(
            "lm_corpus", "tokenizer_backend", "tokenizers", "auto", marks=NEEDS_A_TOKENIZER
        ),
    ],
)
def test_a_flag_that_changes_no_row_does_no_work(tmp_path, job, flag, value, recorded):
    flags = flags_for(job, tmp_path / "in") | {"output": tmp_path / "out"}
    before = shards_of(run(job, **flags).output)
    assert not run(job, **flags | {flag: value}).is_new
    assert shards_of(tmp_path / "out") == before
    assert trainshards.open(tmp_path / "out").settings[flag] == recorded
    assert not (tmp_path / "out/.beam-jobs").exists()
