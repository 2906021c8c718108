"""The jobs' options: how flags are read, which have no effect, and what a copied job imports."""

import ast
import importlib
import inspect

import pytest

import trainshards
from beam_jobs.__main__ import JOBS
from tests.support.every_job import flags_for
from tests.support.jobs import run
from tests.support.outputs import contents_of
from trainshards.errors import UsageError

NEEDS_A_TOKENIZER = pytest.mark.slow
# docs/api.md lists the names in each one's `__all__`.
PUBLIC_MODULES = {
    "beam_jobs",
    "beam_jobs.cleaning_options",
    "beam_jobs.options",
    "beam_jobs.row_options",
    "beam_jobs.sample",
    "beam_jobs.trainer_options",
    "trainshards",
    "trainshards.errors",
    "transforms",
}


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


def private_names_in(code):
    """The project's modules and names that the code imports, and that are not public."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            modules = {alias.name: [] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules = {"beam_jobs.*" if node.level else node.module: node.names}
        else:
            continue
        for module, names in modules.items():
            if module in PUBLIC_MODULES:
                public = importlib.import_module(module).__all__
                yield from (f"{module}.{one.name}" for one in names if one.name not in public)
            elif module.partition(".")[0] in PUBLIC_MODULES:
                yield module


@pytest.mark.parametrize("job", JOBS)
def test_a_job_imports_only_public_names(job):
    """Users copy a job's module, and their copy must keep working in later releases."""
    code = inspect.getsource(importlib.import_module(f"beam_jobs.{job}"))
    assert list(private_names_in(code)) == []


@pytest.mark.parametrize("job", JOBS)
def test_a_jobs_options_extend_few_classes(job):
    assert len(importlib.import_module(f"beam_jobs.{job}").Options.__bases__) <= 5


@pytest.mark.parametrize(
    "line",
    [
        "import trainshards.ops.fit",
        "from transforms.steps import Tokenize",
        "from beam_jobs.options import RunOptions",
        "from . import run",
    ],
)
def test_a_private_import_is_noticed(line):
    assert len(list(private_names_in(f"def pipeline():\n    {line}"))) == 1


def recorded(tmp_path, **flags):
    flags = flags_for("codegeex", tmp_path / "in") | flags
    return run("codegeex", **flags, output=tmp_path / "out").manifest["settings"]


@pytest.mark.parametrize(
    ("typed", "is_on"), [(True, True), ("True", True), ("1", True), ("false", False), ("0", False)]
)
def test_a_switch_may_have_a_value(tmp_path, typed, is_on):
    assert recorded(tmp_path, shuffle=typed)["shuffle"] is is_on


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"shuffle": "no"}, "--shuffle: expected true or false, got 'no'"),
        ({"seq_length": "2k"}, "--seq_length: invalid number value: '2k'"),
        ({"seq_length": 2**25}, "--seq_length: must be from 1 to 16,777,216"),
        ({"validation_fraction": "nan"}, "--validation_fraction: must be from 0 to 1"),
    ],
)
def test_a_value_that_cannot_work_is_refused(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        recorded(tmp_path, **flags)
