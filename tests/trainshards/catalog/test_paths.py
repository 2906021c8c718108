"""A manifest cannot make a command read or write outside its output."""

import json
import os
import shutil
from contextlib import suppress

import pytest

import trainshards
from tests.support.corpora import corpus, documents
from tests.support.jobs import command, run
from tests.support.outputs import contents_of, manifest_of, shard_paths
from trainshards.audit.description import describe
from trainshards.audit.verification import faults_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.errors import DamagedFileError, JobError


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("sound") / "out", documents(5))


@pytest.fixture
def output(sound, tmp_path):
    """Beside it lies a twin, so that a path that is followed there finds what it expects."""
    shutil.copytree(sound, tmp_path / "twin")
    return shutil.copytree(sound, tmp_path / "out")


def verify(output):
    return faults_of(Output(output, read_manifest(output)), None)


def edit_manifest(output, change):
    manifest = manifest_of(output)
    change(manifest)
    (output / "manifest.json").write_text(json.dumps(manifest))


def prefix(entry, key, text):
    entry[key] = text + entry[key]


READERS = {
    "verify": verify,
    "open": trainshards.open,
    "open a folder of it": lambda output: trainshards.open(output / "train"),
    "describe": lambda output: describe(str(output), samples=1, rows=1, tokenizer=None),
    "convert": lambda out: run("convert", input=out, output=out.parent / "new", format="jsonl"),
    "mix": lambda out: run("mix", input=out, output=out.parent / "new", weights=1),
    "overwrite": lambda output: corpus(output, documents(9), overwrite=True),
    "append": lambda output: corpus(output, documents(9), append=True),
}
PLACES = {
    "shard": lambda manifest, way: prefix(manifest["shards"][0]["files"][0], "path", way),
    "side file": lambda manifest, way: prefix(manifest["files"][0], "path", way),
    "rejects": lambda manifest, way: prefix(manifest["parts"][0], "rejects", way),
    "split": lambda manifest, way: prefix(manifest["shards"][0], "split", way),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["../twin/", "{}/twin/", "train/../../twin/"])
def test_a_path_that_leads_out_is_refused(tmp_path, output, reader, place, way):
    edit_manifest(output, lambda manifest: PLACES[place](manifest, way.format(tmp_path)))
    before = contents_of(output), contents_of(tmp_path / "twin")
    with pytest.raises(DamagedFileError, match="no path inside its output"):
        READERS[reader](output)
    assert (contents_of(output), contents_of(tmp_path / "twin")) == before


@pytest.mark.slow
def test_the_command_says_so(output):
    edit_manifest(output, lambda manifest: PLACES["shard"](manifest, "../twin/"))
    assert "it lists '../twin/train/" in command("verify", output, status=1).stderr


@pytest.mark.parametrize("linked", ["train", "rejects.jsonl"])
def test_verify_does_not_follow_a_link_out_of_the_output(tmp_path, output, linked):
    (output / linked).rename(tmp_path / "moved")
    (output / linked).symlink_to(tmp_path / "moved")
    assert "a link that leads out of the output" in verify(output)[0]


def test_a_link_to_the_output_and_a_cache_of_links_are_sound(tmp_path, output):
    (tmp_path / "link").symlink_to(output)
    shutil.copytree(output, tmp_path / "cache", copy_function=os.symlink)
    for folder in (tmp_path / "link", tmp_path / "cache"):
        assert verify(folder) == []
        assert len(list(trainshards.open(folder))) == 5


def test_a_pipe_in_the_place_of_a_shard_is_not_read(output):
    (path,) = shard_paths(output)
    path.unlink()
    os.mkfifo(path)
    edit_manifest(output, lambda manifest: manifest["shards"][0]["files"][0].update(bytes=0))
    assert verify(output) == [f"{path.relative_to(output)} is not a regular file"]
    with pytest.raises(DamagedFileError, match="not a regular file"):
        trainshards.open(output)


@pytest.mark.parametrize(
    "trick", ["waiting", "linked waiting", "linked target", "old file", "linked work folder"]
)
def test_a_publishing_record_reaches_nothing_outside(tmp_path, output, trick):
    twin, work = tmp_path / "twin", output / ".beam-jobs"
    (twin / "empty").mkdir()
    shutil.copytree(twin, work / "waiting")
    plan = {"manifest": manifest_of(output), "waiting": ".beam-jobs/waiting", "old_files": []}
    if trick == "waiting":
        plan["waiting"] = "../twin"
    elif trick == "old file":
        plan["old_files"] = ["../twin/empty/file"]
    else:
        link, target = {
            "linked waiting": (work / "waiting", twin),
            "linked target": (output / "train", twin / "empty"),
            "linked work folder": (work, twin),
        }[trick]
        shutil.rmtree(link)
        link.symlink_to(target)
    if not work.is_symlink():
        (work / "publish.json").write_text(json.dumps(plan))
    before = contents_of(twin)
    with suppress(JobError):
        corpus(output, documents(9), overwrite=True)
    assert contents_of(twin) == before and (twin / "empty").is_dir()
