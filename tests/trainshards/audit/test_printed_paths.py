"""A path in the printed settings leads each trainer to the files, whatever characters it holds."""

import ast
import ctypes
import glob
import os
import re
import shutil
import subprocess

import pytest
import yaml

from beam_jobs.cli.console import printable
from tests.support.chats import said, template_file
from tests.support.corpora import corpus, documents
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import manifest_of, shard_paths
from tests.support.tokenizers import GPT2
from trainshards.catalog.outputs import Output
from trainshards.trainers import check_for_trainer

ODD = "a b'c\"d[1]$HOME,e\nf\\g*?`h` #i: {j}%é"
UNPRINTED = "a\tb\x85c\u2028 d"


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("outputs"), documents(20)
    formats = "megatron,llmc,nanogpt,bin,parquet"
    corpus(folder / "documents", rows, format=formats, append_eod=True, validation_fraction=0.3)
    corpus(folder / "rows", rows, format="mindrecord", seq_length=7, fit="concat")
    chats = write_jsonl(folder / "chats.jsonl", [{"messages": said("a", "b")}])
    flags = {
        "tokenizer": GPT2,
        "chat_template": template_file("plain"),
        "max_length": 64,
        "add_tokens": True,
    }
    for trainer in ("mindspeed", "megatron_bridge"):
        run("chat", input=chats, output=folder / trainer, trainer=trainer, **flags)
    return folder


@pytest.fixture
def checked(outputs, tmp_path):
    """Gives the output's new folder, and what `verify` finds there."""

    def checked(trainer, kind, name):
        out = shutil.copytree(outputs / kind, tmp_path / name)
        return out, check_for_trainer(trainer, Output(out, manifest_of(out)))

    return checked


def printed(found):
    assert found.faults == []
    return [printable(line) for line in found.settings]


def shell_words(found):
    script = "printf '%s\\0' " + " ".join(printed(found))
    return subprocess.check_output(["sh", "-c", script], text=True).split("\0")


def python_strings(found):
    nodes = ast.walk(ast.parse("\n".join(printed(found))))
    return [node.value for node in nodes if isinstance(getattr(node, "value", None), str)]


def c_glob_count(pattern):
    result = (ctypes.c_size_t * 32)()  # a glob_t, which starts with the number of paths
    ctypes.CDLL(None).glob(os.fsencode(pattern), 0, None, result)
    return result[0]


def test_the_patterns_for_llmc_suit_python_and_c(checked):
    out, found = checked("llmc", "documents", ODD)
    _, train, _, validation, *_ = shell_words(found)
    for pattern, split in ((train, "train"), (validation, "validation")):
        assert glob.glob(pattern) == list(map(str, shard_paths(out, "llmc", split)))
        assert c_glob_count(pattern) == 1


@pytest.mark.parametrize(
    ("trainer", "kind", "path"),
    [
        ("megatron", "documents", "megatron/train/part-00000-of-00001"),
        ("mindspeed", "documents", "megatron/validation/part-00000-of-00001"),
        ("pangu", "rows", "train"),
    ],
)
def test_flags_pass_through_a_shell(checked, trainer, kind, path):
    out, found = checked(trainer, kind, ODD)
    assert f"{out}/{path}" in shell_words(found)
    assert "Rename the folder" in checked(trainer, kind, UNPRINTED)[1].faults[0]


@pytest.mark.parametrize("name", [ODD, UNPRINTED], ids=["odd", "unprinted"])
@pytest.mark.parametrize(
    ("trainer", "kind", "path"),
    [
        ("nanogpt", "documents", "/nanogpt"),
        ("lora", "documents", "/bin/train/part-00000-of-00001"),
        ("transformers", "documents", ""),
        ("mindspore", "rows", "/train"),
    ],
)
def test_python_holds_the_path(checked, trainer, kind, path, name):
    out, found = checked(trainer, kind, name)
    assert f"{out}{path}" in python_strings(found)


@pytest.mark.parametrize("name", [ODD, UNPRINTED], ids=["odd", "unprinted"])
def test_yaml_holds_the_path(checked, name):
    def loader(trainer, kind):
        out, found = checked(trainer, kind, kind + name)
        return out, yaml.safe_load("\n".join(printed(found)))["train_dataset"]["data_loader"]

    out, of_rows = loader("mindformers_legacy", "rows")
    assert of_rows["dataset_dir"] == f"{out}/train"
    out, of_documents = loader("mindformers", "documents")
    assert of_documents["config"]["data_path"][1] == f"{out}/megatron/train/part-00000-of-00001"


@pytest.mark.slow
def test_datasets_finds_the_files_for_trl(checked, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "cache"))
    out, found = checked("trl", "documents", ODD.replace("$HOME", "$"))
    names = {"datasets": datasets}
    exec(printed(found)[0], names)
    assert names["data"].num_rows == {n: s["rows"] for n, s in manifest_of(out)["splits"].items()}
    for name in ("a::b", "$HOME", "${HOME}"):
        assert "Rename the folder" in checked("trl", "documents", name)[1].faults[0]


def test_megatron_bridge_gets_a_pattern_where_it_would_see_one(checked):
    out, found = checked("megatron_bridge", "megatron_bridge", ODD)
    (pattern,) = [text for text in python_strings(found) if text.endswith(".parquet")]
    assert glob.glob(pattern) == list(map(str, shard_paths(out)))


@pytest.mark.parametrize("name", ["a b'c\"d,e\nf.{g}]", *"[*?+^$(|\\", "a[1]", "a{2}"])
def test_mindspeed_gets_a_prefix_that_is_its_own_glob_and_regex_or_a_fault(checked, name):
    out, found = checked("mindspeed", "mindspeed", name)
    if not name.startswith("a b"):
        assert "for a pattern" in found.faults[0]
        return
    prefix = shell_words(found)[1]
    names = glob.glob(f"{prefix}_packed_*_document*")
    assert sorted(names) == sorted(map(str, (out / "train").iterdir()))
    assert all(re.match(f"{prefix}_packed_(.*)_document", name) for name in names)
