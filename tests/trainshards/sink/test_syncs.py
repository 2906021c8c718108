"""What a power cut could undo is synced before anything that relies on it."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.corpora import documents, texts, write_ids, write_texts
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.tokenizers import BERT
from trainshards.formats import FORMATS


class Event(NamedTuple):
    """`content` tells a file, as it was at that moment, from any other."""

    kind: str
    path: Path
    content: tuple | None = None


def content_of(file):
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@pytest.fixture
def events(monkeypatch):
    """Each sync, rename and removal, in order. A rename goes by its target."""
    log, replace, unlink = [], os.replace, os.unlink

    def fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        log.append(Event("sync", path, content_of(descriptor)))

    def rename(source, target):
        log.append(Event("rename", Path(target), content_of(source)))
        replace(source, target)

    def remove(path, **options):
        unlink(path, **options)
        log.append(Event("remove", Path(path)))

    for name, call in {
        "fsync": fsync,
        "replace": rename,
        "rename": rename,
        "unlink": remove,
    }.items():
        monkeypatch.setattr(os, name, call)
    return log


def place_of(events, kind, path):
    (place,) = (n for n, event in enumerate(events) if event[:2] == (kind, path))
    return place


def assert_synced(folder, events):
    assert ("sync", folder) in [event[:2] for event in events], folder


def assert_outlasts_a_power_cut(events, output):
    manifest, record = output / "manifest.json", output / ".beam-jobs/publish.json"
    arrivals = {
        event.path: place
        for place, event in enumerate(events)
        if event.kind == "rename" and event.path.is_relative_to(output) and event.path.exists()
    }
    recorded, published = place_of(events, "rename", record), arrivals.pop(manifest)
    finished = place_of(events[recorded:], "remove", record) + recorded
    assert arrivals

    # A file's bytes reach the disk before it is first renamed.
    for place in (*arrivals.values(), recorded, published):
        kinds = [event.kind for event in events if event.content == events[place].content]
        assert kinds[0] == "sync", events[place].path

    # The record relies on the files that wait.
    for place in arrivals.values():
        waiting = [e for e in events[:recorded] if e.content == events[place].content][-1]
        for folder in waiting.path.relative_to(record.parent).parents:
            assert_synced(record.parent / folder, events[events.index(waiting) : recorded])

    # The record is on the disk before the output changes.
    changes = [
        place
        for place, (kind, path, _) in enumerate(events)
        if kind != "sync" and path.is_relative_to(output) and ".beam-jobs" not in path.parts
    ]
    assert_synced(record.parent, events[recorded : changes[0]])

    # An old manifest is gone for good before a file that it lists is touched.
    if events[changes[0]][:2] == ("remove", manifest):
        assert_synced(output, events[changes[0] : changes[1]])

    # The names are on the disk before the manifest, and all is before the record goes.
    for path, place in arrivals.items():
        for folder in path.relative_to(output).parents:
            assert_synced(
                output / folder, events[place : published if place < published else finished]
            )
    assert_synced(output, events[published:finished])
    return {path.relative_to(output).as_posix() for path in arrivals}


def files_in(output):
    paths = (path for path in output.rglob("*") if path.is_file())
    return {path.relative_to(output).as_posix() for path in paths} - {"manifest.json"}


def test_a_new_output_with_every_format_and_side_file(tmp_path, events):
    write_texts(tmp_path / "in/a.jsonl", [*texts(20), "long " * 70_000])
    write_jsonl(tmp_path / "in/b.jsonl", [{"text": "Good."}, {"text": None}])
    flags = {"tokenizer": BERT, "format": ",".join(FORMATS), "max_reject_fraction": 0.2}
    run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out", **flags)
    checked = assert_outlasts_a_power_cut(events, tmp_path / "out")
    assert checked == files_in(tmp_path / "out")
    assert checked > {"rejects.jsonl", "blocks.crc32c", "tokenizer/tokenizer.json"}


@pytest.mark.parametrize("permission", ["overwrite", "append"])
def test_an_output_that_is_replaced_or_added_to(tmp_path, events, permission):
    flags = {"input": tmp_path / "in", "output": tmp_path / "out", "format": "megatron,arrow"}
    write_ids(tmp_path / "in/a.jsonl", documents(5))
    run("lm_corpus", **flags)
    earlier = files_in(tmp_path / "out")
    write_ids(tmp_path / "in/b.jsonl", documents(5, first=5))
    events.clear()
    run("lm_corpus", **flags, **{permission: True})
    checked = assert_outlasts_a_power_cut(events, tmp_path / "out")
    assert checked >= files_in(tmp_path / "out") - (earlier if permission == "append" else set())
