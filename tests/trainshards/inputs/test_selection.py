"""Which files are data, and what is said of those that are not what they seem."""

import gzip
import json
import zipfile

import pytest

from tests.support.inputs import json_lines
from tests.support.jobs import run
from tests.support.records import notices, rejects, saved, texts
from tests.support.tokenizers import GPT2
from trainshards.errors import DamagedFileError, JobError

RECORDS = json_lines({"text": text} for text in "ab")
ABOUT = {
    "load.py": "import datasets",
    "CITATION.cff": "cff-version: 1.2.0",
    "dataset_infos.json": json.dumps({"default": {"features": {"text": {}}}}, indent=2),
    "config.yaml": "a: 1",
    "docs/card.md": "About the data",
}
PAGE = "<!DOCTYPE html>\n<html><body>404</body></html>"


def folder_of(folder, files):
    for name, content in files.items():
        saved(folder / name, content)
    return folder


@pytest.mark.parametrize("source_code", [False, True])
def test_scripts_and_metadata_beside_records_are_skipped(tmp_path, source_code):
    folder_of(tmp_path, ABOUT | {"data/train.jsonl": RECORDS})
    assert texts(tmp_path, source_code=source_code) == ["a", "b"]
    assert "Skipped 5 (a script or metadata" in notices(tmp_path, source_code=source_code)
    assert texts([tmp_path, tmp_path / "load.py"]) == ["a", "b", "import datasets"]


def test_a_project_with_some_records_keeps_its_code(tmp_path):
    code = {f"{name}.py": f"import {name}" for name in "xyz"}
    assert texts(folder_of(tmp_path, code | {"a.jsonl": RECORDS})) == ["a", "b", *code.values()]


def test_documents_may_be_named_like_licences(tmp_path):
    kept = ["license-plates.txt", "licensed_to_kill.txt", "readme_first_novel.txt"]
    names = [*kept, "LICENSE", "LICENSE-MIT", "license.txt", "README.md"]
    assert texts(folder_of(tmp_path, {name: name for name in names})) == kept


@pytest.mark.parametrize("job", ["lm_corpus", "convert"])
@pytest.mark.parametrize(
    "name", ["b.jsonl", "b.parquet", "b.arrow", "b.csv", "b.jsonl.gz", "b.tfrecord"]
)
def test_an_error_page_under_a_data_files_name_is_an_error(tmp_path, job, name):
    folder = folder_of(tmp_path / "in", {"a.jsonl": RECORDS, name: PAGE})
    flags = {"tokenizer": GPT2} if job == "lm_corpus" else {"format": "jsonl"}
    for path in (folder, folder / name):
        with pytest.raises(JobError, match=name):
            run(job, input=path, output=tmp_path / "out", **flags)


def test_a_download_that_was_unpacked_under_its_old_name_is_read(tmp_path):
    assert texts(saved(tmp_path / "a.jsonl.gz", RECORDS)) == ["a", "b"]
    assert texts(saved(tmp_path / "a.jsonl", gzip.compress(RECORDS.encode()))) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.xlsx", None, "an Excel workbook; save it as CSV UTF-8"),
        ("a.docx", None, "a document; extract its text"),
        ("a.pdf", b"%PDF-1.7\n", "a PDF file"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0", "a 7-Zip archive; unpack it"),
        ("a.npy", b"\x93NUMPY\1\0", "a NumPy array"),
    ],
)
def test_a_sound_file_that_is_not_read_is_named(tmp_path, name, content, said):
    path = saved(tmp_path / "in" / name, content or b"")
    if content is None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("[Content_Types].xml", "<Types/>")
    for read in (
        texts,
        lambda path: run("convert", input=path, format="jsonl", output=tmp_path / "o"),
    ):
        with pytest.raises(JobError, match=said) as raised:
            read(path)
        assert not isinstance(raised.value, DamagedFileError)
    saved(path.parent / "b.jsonl", RECORDS)
    assert said in notices(path.parent)


def test_a_small_file_does_not_take_the_place_of_the_data(tmp_path):
    posts = {f"{n}.md": f"Post {n}" for n in range(3)}
    index = {"search_index.json": json.dumps([{"text": "a"}])}
    assert texts(folder_of(tmp_path / "blog", posts | index)) == [*posts.values(), "a"]

    folder = folder_of(tmp_path / "table", {"a.csv": "Text\nfirst\nsecond\n", "notes.txt": "hi"})
    assert list(rejects(folder)) == [2, 3]

    folder = folder_of(tmp_path / "packed", {"about.txt": "hi"})
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        archive.writestr("a.jsonl", RECORDS)
    assert texts(folder) == ["hi", "a", "b"]


def test_a_loader_beside_lines_of_text_is_skipped(tmp_path):
    files = {"train.txt": "a line of text\n" * 3, "load.py": "import datasets", "COPYING": "GPL"}
    assert texts(folder_of(tmp_path, files), documents="lines") == ["a line of text"] * 3


def test_a_table_about_the_documents_is_skipped(tmp_path):
    files = {"a.txt": "A text that is longer than the table", "index.csv": "file,year\na.txt,1\n"}
    assert texts(folder_of(tmp_path, files)) == [files["a.txt"]]
