"""Documents between blank lines, however their file is cut."""

import bz2
import gzip
import random
import zipfile

import pytest

from tests.support.jobs import written
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from trainshards.inputs.records import RecordSource, lines
from trainshards.inputs.records.parser import TextParser
from transforms import ReadBertCorpus

CLEAN = "One.\nTwo.\n\nThree, naïve.\n\nFour.\nFive.\n"
DOCUMENTS = ["One.\nTwo.", "Three, naïve.", "Four.\nFive."]
BLANKS = ["", "", " ", "\t \f", "\xa0", "\u3000", "\u2003\u2028"]


def chunks_of(path):
    plan = RecordSource(path, TextParser(), "paragraphs", full_chunks=True).plan()
    return [chunk for portion in plan.portions() for chunk in portion.read()]


def texts(path):
    return [text for chunk in chunks_of(path) for text in chunk.table["text"].to_pylist()]


@pytest.fixture
def cut_at(monkeypatch):
    return lambda size: monkeypatch.setattr("trainshards.inputs.records.source.TARGET_BYTES", size)


@pytest.mark.parametrize("size", [4, 5, 7, 2**20])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n\n", "\n \t\n\n\xa0\n").encode(),
        f"\n\n{CLEAN}\n  ".encode("utf-8-sig"),
        gzip.compress(CLEAN.encode(), mtime=0),
        bz2.compress(CLEAN.encode()),
    ],
    ids=["clean", "bom", "utf16", "unended", "crlf", "cr", "spaces", "margins", "gzip", "bz2"],
)
def test_each_form_gives_the_same_documents(tmp_path, cut_at, content, size):
    cut_at(size)
    (path := tmp_path / "a.txt").write_bytes(content)
    assert texts(path) == DOCUMENTS


@pytest.mark.parametrize("seed", range(30))
def test_no_cut_splits_or_loses_a_document(tmp_path, monkeypatch, cut_at, seed):
    chance = random.Random(seed)
    cut_at(chance.choice([5, 40, 300, 5000]))
    monkeypatch.setattr(lines, "READ_BYTES", chance.choice([64, 2**20]))
    documents = [
        [f"{n} à" + "x" * chance.choice([0, 0, 90]) for _ in range(chance.randint(1, 5))]
        for n in range(12)
    ]
    gaps = ([chance.choice(BLANKS)] * chance.choice([1, 1, 2, 150]) for _ in documents)
    every_line = [line for document in documents for line in (*document, *next(gaps))]
    (path := tmp_path / "a.txt").write_bytes(
        chance.choice(["\n", "\r\n"]).join(every_line).encode()
    )
    assert texts(path) == ["\n".join(document) for document in documents]


def test_the_end_of_a_file_or_member_ends_a_document(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("1.txt", CLEAN)
        archive.writestr("2.txt", "Six.")
    (tmp_path / "b.txt").write_text("Seven.")
    assert texts([tmp_path / "a.zip", tmp_path / "b.txt"]) == [*DOCUMENTS, "Six.", "Seven."]


@pytest.mark.parametrize("size", [9, 50, 2**20])
def test_a_reject_names_the_first_line_of_its_document(tmp_path, monkeypatch, cut_at, size):
    cut_at(size)
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 60)
    parts = [b"a\nb\n\n\n", b"good\ncaf\xe9\n\n", b"many lines\n" * 20, b"\nc\n\n", b"\xff\n\nd"]
    (path := tmp_path / "a.txt").write_bytes(b"".join(parts))
    output = written(lambda p: p | ReadBertCorpus(path), tmp_path / "out", max_reject_fraction=1)
    assert [row["text"] for row in rows_of(output)] == ["a\nb", "c", "d"]
    reasons = reasons_by_position(output)
    assert list(reasons) == [5, 8, 31]
    assert "UTF-8" in reasons[5]
    assert "put a blank line between documents" in reasons[8]
    assert manifest_of(output)["counts"]["records_read"] == 6
