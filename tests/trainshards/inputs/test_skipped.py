"""The output lists each file that was skipped, and no file's name breaks a job."""

import json
import os

import pytest

from tests.support.jobs import run
from tests.support.outputs import manifest_of
from tests.support.records import saved
from tests.support.tokenizers import GPT2
from tests.trainshards.inputs.test_archives import packed
from tests.trainshards.inputs.test_letter_case import written
from tests.trainshards.inputs.test_selection import RECORDS, folder_of, records
from trainshards.errors import JobError
from transforms import reading

ODD = os.fsdecode(b"caf\xe9")


def test_files_members_and_copies_are_listed(tmp_path):
    members = {"m.jsonl": records("m"), "README": b"about", f"{ODD}.png": b"\0"}
    files = {"a.jsonl": RECORDS, "b.jsonl": RECORDS, "nohup.out": "ran"}
    inputs = [folder_of(tmp_path / "in", files), saved(tmp_path / "a.tar", packed(members, "tar"))]
    out = run("lm_corpus", input=inputs, tokenizer=GPT2, output=tmp_path / "out").output
    entries = map(json.loads, (out / "skipped.jsonl").read_text().splitlines())
    assert [tuple(entry.values()) for entry in entries] == [
        (f"{tmp_path}/in/nohup.out", 3, "a backup or a scratch file"),
        (f"{tmp_path}/in/b.jsonl", len(RECORDS), "a copy, so read once"),
        (f"{tmp_path}/a.tar/README", 5, "a README, licence, marker or index"),
        (f"{tmp_path}/a.tar/caf\\udce9.png", 1, "binary"),
    ]
    assert "skipped.jsonl" in [file["path"] for file in manifest_of(out)["files"]]
    assert all(notice.isprintable() for notice in manifest_of(out)["notices"])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "arrow"])
def test_a_named_file_need_not_have_a_utf8_name(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(reading, "_MOST_BYTES_IN_GRAPH", 0)  # so that workers survey it
    path = written(tmp_path / f"a.{suffix}", {"text": ["a"]}).rename(tmp_path / f"{ODD}.{suffix}")
    for job, flags in {"lm_corpus": {"tokenizer": GPT2}, "convert": {"format": "jsonl"}}.items():
        manifest = run(job, input=path, output=tmp_path / job, **flags).manifest
        assert manifest["input"]["files"][0]["path"] == str(path)
        assert manifest["counts"]["rows_written"] == 1


def test_a_name_cannot_forge_a_line_among_the_rejects_of_an_error(tmp_path):
    path = saved(tmp_path / "a\nDone.jsonl", RECORDS + b"broken\n")
    with pytest.raises(JobError, match=r"first: .*a\\nDone"):
        run("lm_corpus", input=path, tokenizer=GPT2, output=tmp_path / "out")
