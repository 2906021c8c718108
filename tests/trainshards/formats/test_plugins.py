"""Formats and trainers from other packages, found through the metadata that pip installs."""

import ast
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import trainshards
from beam_jobs.__main__ import JOBS
from tests.support.every_job import RECORDS, flags_for
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of
from tests.support.tables import plain
from tests.trainshards.formats.plugin.tinytrain import Tiny, TinyReader
from trainshards.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS

MODULE = Path(__file__).with_name("plugin") / "tinytrain.py"
ROOT = Path(__file__).parents[3]
IDS = [[n, n + 1, 70_000] for n in range(30)]
slow = pytest.mark.slow


def install(site, package, formats=(), trainers=(), code=None):
    """Lays a package out as pip does. Gives the options for a process that has it."""
    (info := site / f"{package}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = ["[trainshards.formats]", *formats, "[trainshards.trainers]", *trainers]
    (info / "entry_points.txt").write_text("\n".join(lines))
    (site / f"{package}.py").write_text(MODULE.read_text() if code is None else code)
    return {"env": os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [site, ROOT]))}}


def install_tiny(site):
    return install(site, "tinytrain", ["tiny = tinytrain:Tiny"], ["tinytrain = tinytrain:TRAINER"])


def python(program, options):
    line = [sys.executable, "-c", f"import trainshards\n{program}"]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=400, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def error_of(expression, options):
    program = f"try: {expression}\nexcept trainshards.JobError as error: print(error)"
    return python(program, options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install_tiny(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def output(tmp_path_factory, installed):
    """Forked workers write it."""
    folder = tmp_path_factory.mktemp("tiny")
    source = write_jsonl(folder / "ids.jsonl", [{"input_ids": ids} for ids in IDS])
    flags = {"format": "tiny", "num_shards": 3, "direct_num_workers": 2}
    command("convert", input=source, output=folder / "out", options=installed, **flags)
    return folder / "out"


def test_the_plug_in_imports_only_public_names():
    for node in ast.walk(ast.parse(MODULE.read_text())):
        if isinstance(node, ast.ImportFrom):
            public = sys.modules[node.module].__all__
            assert node.module in ("trainshards", "trainshards.errors")
            assert {alias.name for alias in node.names} <= set(public)


def test_every_public_name_is_there():
    assert [name for name in trainshards.__all__ if not hasattr(trainshards, name)] == []


@slow
def test_every_job_writes_it_and_it_reads_back_as_parquet_does(tmp_path, installed):
    calls = [
        (job, {name: str(value) if value is not True else True for name, value in flags.items()})
        for job in JOBS
        if job != "clean"  # which writes whole records, and no columns
        for flags in [flags_for(job, tmp_path / job) | {"format": "tiny,parquet"}]
    ]
    program = f"""
from tests.support.jobs import run
from tests.support.tables import plain
for job, flags in {calls}:
    out = run(job, output=f"{tmp_path}/{{job}}-out", **flags).output
    tiny, parquet = (plain(trainshards.open(out, format=one)) for one in ("tiny", "parquet"))
    assert tiny and tiny == parquet, job
"""
    python(program, installed)
    # The other format holds the same rows, so reading needs no plug-in.
    assert len(plain(trainshards.open(tmp_path / "lm_corpus-out"))) == RECORDS


@slow
def test_it_is_read_with_and_without_a_manifest(output, installed, tmp_path):
    bare = shutil.copytree(output / "train", tmp_path / "bare")
    first = bare / "part-00000-of-00003"
    paths = list(map(str, [output, bare, first, f"{first}.db"]))
    program = f"print([trainshards.open(path)[:]['input_ids'].tolist() for path in {paths}])"
    assert ast.literal_eval(python(program, installed)) == [IDS, IDS, IDS[:10], IDS[:10]]
    flags = {"format": "megatron", "output": tmp_path / "out", "direct_num_workers": 2}
    command("convert", input=bare, options=installed, **flags)
    assert (ids_of(tmp_path / "out"), manifest_of(tmp_path / "out")["notices"]) == (IDS, [])
    assert "70000" in command("describe", bare, options=installed).stdout
    assert "is sound: 3 shards, 30 rows" in command("verify", output, options=installed).stdout


@slow
@pytest.mark.parametrize("lost", ["part-00001-of-00003.bin", "part-00001-of-00003.db"])
def test_half_a_shard_is_an_error(output, installed, tmp_path, lost):
    bare = shutil.copytree(output / "train", tmp_path / "bare")
    (bare / lost).unlink()
    assert f"{lost} is missing" in error_of(f"trainshards.open({str(bare)!r})", installed)


@slow
def test_without_the_plug_in_its_output_says_what_is_missing(output, tmp_path):
    missing = "The format 'tiny' needs a plug-in that is not installed"
    with pytest.raises(JobError, match=missing):
        trainshards.open(output)
    with pytest.raises(JobError, match=missing):
        run("convert", input=output, format="jsonl", output=tmp_path / "out")
    assert missing in command("verify", output, status=1).stdout


@slow
@pytest.mark.parametrize("job", ["lm_corpus", "chat"])
def test_a_job_writes_for_its_trainer(installed, tmp_path, job):
    out = tmp_path / "out"
    flags = flags_for(job, tmp_path / "in") | {"output": out, "trainer": "tinytrain"}
    settings = f"data = '{out}/train/part-00000-of-00001.bin'"
    assert settings in command(job, options=installed, **flags).stdout
    assert settings in (out / "settings-for-tinytrain.py").read_text()
    assert settings in command("verify", out, "--for", "tinytrain", options=installed).stdout


@slow
@pytest.mark.parametrize("changed", ["tinytrain.py", "tinytrain-1.0.dist-info/METADATA"])
def test_an_output_is_out_of_date_once_its_plug_in_changes(output, tmp_path, changed):
    site, trainer_site = tmp_path / "site", tmp_path / "trainer"
    options = install(site, "tinytrain", ["tiny = tinytrain:Tiny"])
    code = MODULE.read_text().replace('Needs("tiny"', 'Needs("parquet"')
    install(trainer_site, "tinytrain2", trainers=["tinytrain = tinytrain2:TRAINER"], code=code)
    options["env"]["PYTHONPATH"] += os.pathsep + str(trainer_site)
    ids = str(write_jsonl(tmp_path / "ids.jsonl", [{"tokens": ids} for ids in IDS]))
    bare = str(shutil.copytree(output / "train", tmp_path / "bare"))
    jobs = {
        "written": ("convert", {"input": ids, "format": "tiny"}),
        "read": ("convert", {"input": str(output), "format": "parquet"}),
        "read bare": ("convert", {"input": bare, "format": "parquet"}),
        "trained": ("lm_corpus", {"input": ids, "trainer": "tinytrain", "eod_id": 0}),
        "unrelated": ("convert", {"input": ids, "format": "parquet"}),
    }
    program = f"""
from tests.support.jobs import run
for name, (job, flags) in {jobs}.items():
    try:
        run(job, output=f"{tmp_path}/out/{{name}}", **flags)
    except trainshards.JobError as error:
        print(name if "the plug-in tinytrain" in str(error) else error)
"""
    assert python(program, options) == python(program, options) == ""
    for path in (site / changed, trainer_site / changed.replace("tinytrain", "tinytrain2")):
        path.write_text(path.read_text().replace("1.0", "1.1").replace("no secret", "none"))
    assert python(program, options).splitlines() == ["written", "read", "read bare", "trained"]


@slow
def test_what_it_does_not_take_is_refused(installed, tmp_path):
    flags = flags_for("finetune", tmp_path / "in") | {"output": tmp_path / "out"}
    ended = command("finetune", trainer="tinytrain", status=2, options=installed, **flags)
    assert "tinytrain takes no completions" in ended.stderr
    flags = {"input": write_jsonl(tmp_path / "a.jsonl", [{"secret": 1}]), "format": "tiny"}
    ended = command("convert", output=tmp_path / "out", status=1, options=installed, **flags)
    assert "tiny keeps no secret" in ended.stderr


@slow
@pytest.mark.parametrize("job", ["lm_corpus", "chat", "verify"])
def test_help_lists_plug_ins_without_importing_them(tmp_path, job):
    code = "import os; os._exit(9)"
    options = install(tmp_path, "heavy", ["dense = heavy:A"], ["weighty = heavy:B"], code)
    shown = command(job, "--help", options=options).stdout
    assert "weighty" in shown
    assert job != "lm_corpus" or "dense" in shown


def test_a_trainer_with_a_mistyped_kind_of_rows_is_refused():
    takes = {"documents": trainshards.Needs("parquet", "document")}
    with pytest.raises(ValueError, match="'document' is none of documents, stream"):
        trainshards.Trainer(name="mine", title="Mine", takes=takes, check=print)


@slow
def test_a_broken_plug_in_or_a_clash_is_named_and_stops_nothing_else(tmp_path):
    site = tmp_path / "site"
    install_tiny(site)
    install(site, "rival", ["tiny = rival:Tiny", "arrow = rival:Tiny", "records = rival:Tiny"])
    install(site, "sloppy", ["renamed = sloppy:Tiny", "wrong = sloppy:TRAINER"])
    options = install(site, "cracked", ["a = cracked:A"], ["b = cracked:B"], "import gone")
    rows = write_jsonl(tmp_path / "in/rows.jsonl", [{"input_ids": [1]}])
    (unknown := tmp_path / "in/unknown").write_bytes(b"\0\1\2")
    program = f"""
from tests.support.jobs import run
def attempt(**flags):
    try:
        run("convert", **{{"input": {str(rows)!r}, "output": {str(tmp_path / "out")!r}}} | flags)
    except trainshards.JobError as error:
        print(str(error).splitlines()[0])
for format in ("tiny", "arrow", "records", "renamed", "wrong", "a", "parquet"):
    attempt(format=format)
attempt(trainer="b")
attempt(input={str(unknown)!r}, format="jsonl", overwrite=True)
attempt(input={str(unknown.parent)!r}, format="jsonl", overwrite=True)
"""
    absent = "of the package cracked cannot be loaded: ModuleNotFoundError: No module named 'gone'"
    sloppy = "of the package sloppy cannot be loaded:"
    assert python(program, options).splitlines() == [
        "The format 'tiny' is a name that both rival and tinytrain use.",
        "The format 'arrow' is a name that both beam-jobs itself and rival use.",
        "The format 'records' is a name that both beam-jobs itself and rival use.",
        f"The format 'renamed' {sloppy} ValueError: it is named 'tiny', unlike its entry point",
        f"The format 'wrong' {sloppy} TypeError: sloppy:TRAINER is no trainshards.Format",
        f"The format 'a' {absent}",
        f"The trainer 'b' {absent}",
        f"The format 'a' {absent}",
        f"The format 'a' {absent}",
    ]
    assert ids_of(tmp_path / "out") == [[1]]


def tiny_with(monkeypatch, owner, name, value):
    """Installs the plug-in's format in this process, with one of its attributes changed."""
    monkeypatch.setattr(owner, name, value, raising=False)
    monkeypatch.setitem(FORMATS._entry_points, "tiny", [])
    monkeypatch.setitem(FORMATS._loaded, "tiny", Tiny())


def losing_a_row(format, files, columns=None):
    reader = TinyReader(*files)
    reader.rows -= 1
    return reader


def without_repeats(reader, indices, take=TinyReader.take):
    return take(reader, np.unique(indices))


def under_one_name(format, folder, shard, tables, write=Tiny.write):
    write(format, folder, replace(shard, stems=("data",), index=0), tables)


def without_the_rows(format, folder, shard, tables, write=Tiny.write):
    write(format, folder, shard, [])


READERS_MISTAKES = [
    (Tiny, "open", lambda *_: None, "must give a Reader"),
    (Tiny, "open", losing_a_row, "given 10 rows to write, and its reader finds 9"),
    (TinyReader, "sizes", lambda _: 12, "a number for each row"),
    (TinyReader, "take", lambda *_: {"input_ids": []}, "must give an Arrow table"),
    (TinyReader, "take", without_repeats, "even one that repeats"),
    (TinyReader, "take", lambda _, at: pa.table({"ids": at}), "no column 'input_ids'"),
]
WRITERS_MISTAKES = [
    (Tiny, "write", lambda *_: None, "must make files"),
    (Tiny, "write", under_one_name, r"start with `shard.stem`, and made \['data.bin'"),
    (Tiny, "write", without_the_rows, "given 10 rows to write, and its reader finds 0"),
    (
        Tiny,
        "open",
        lambda _, files, columns: TinyReader(files[0], files[0]),
        "raises [A-Za-z]+Error",
    ),
    (Tiny, "suffixes", (), "`suffixes` must list"),
    (Tiny, "recognizes", lambda _, head: head == b"TINY", "does not know the file"),
]
MISTAKEN = r"The plug-in \S+tinytrain.Tiny has a mistake in its format 'tiny': .*"


@pytest.mark.parametrize(("owner", "name", "value", "said"), READERS_MISTAKES + WRITERS_MISTAKES)
def test_a_mistake_is_named_before_anything_is_published(
    tmp_path, monkeypatch, owner, name, value, said
):
    tiny_with(monkeypatch, owner, name, value)
    source = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in IDS])
    with pytest.raises(JobError, match=MISTAKEN + said) as raised:
        run("convert", input=source, output=tmp_path / "out", format="tiny", num_shards=3)
    assert "damaged" not in str(raised.value)
    assert not (tmp_path / "out/manifest.json").exists()


@slow
@pytest.mark.parametrize(("owner", "name", "value", "said"), READERS_MISTAKES)
def test_a_readers_mistake_is_told_from_damage(
    output, tmp_path, monkeypatch, owner, name, value, said
):
    tiny_with(monkeypatch, owner, name, value)
    with pytest.raises(JobError, match=MISTAKEN + said):
        trainshards.open(output)[0]
    path = shutil.copytree(output, tmp_path / "copy") / "train/part-00000-of-00003.bin"
    path.write_bytes(path.read_bytes()[:-1] + b"\7")
    with pytest.raises(DamagedFileError, match="checksum"):
        trainshards.open(tmp_path / "copy")[0]


@slow
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('(".bin", ".db")', '".bin"', "TypeError: its `suffixes` is a string"),
        ("head.startswith(MAGIC)", "MAGIC", "ValueError: its `recognizes` takes files"),
        ("head.startswith(MAGIC)", "head.startswith('TINY')", "TypeError: startswith first arg"),
    ],
)
def test_a_format_that_would_upset_the_search_is_not_loaded(tmp_path, old, new, said):
    code = MODULE.read_text().replace(f" {old}\n", f" {new}\n")
    options = install(tmp_path / "site", "sloppy", ["tiny = sloppy:Tiny"], code=code)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [1]}])
    assert python(f"print(len(trainshards.open({str(rows)!r})))", options) == "1\n"
    error = error_of("trainshards.format_named('tiny')", options)
    assert f"'tiny' of the package sloppy cannot be loaded: {said}" in error
