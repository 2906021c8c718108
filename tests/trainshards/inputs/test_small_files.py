"""Many small files are judged and read in batches, with the results that one by one gives."""

import codecs
import gzip
import hashlib
import os
import random

import google_crc32c
import pytest

from trainshards.catalog.detection import is_ordinary_text
from trainshards.core.errors import JobError
from trainshards.inputs.read_task import sample_portions, tasks_of
from trainshards.inputs.records import selection, source
from trainshards.inputs.records.documents import DocumentPortion
from trainshards.inputs.records.kinds import Rules, guess_kind
from trainshards.inputs.records.parser import TextParser
from trainshards.inputs.records.source import RecordSource
from trainshards.storage.listing import list_files
from trainshards.tasks.corpus import CorpusParser

DOCUMENTS = [
    *(b"one line", b"two\nlines\n", b"a\r\nb\r\n", b"a\rb\n", b" \n", "中文\n".encode() * 3000),
    *(
        codecs.BOM_UTF8,
        codecs.BOM_UTF8 + b"marked\n",
        b"a stray \xff byte\n",
        b"x\n" * 9000 + b"\0",
    ),
]
STARTS = [
    *(b"", b"plain words ", "中文".encode(), b" \n", b"{", b'{"text": "a"}\n', b'[{"text": 1}]'),
    *(b"%PDF-1.4", b"PK\x03\x04", b"PAR1\x15", b"Obj\x01", b"<html>", b"a,b\n1,2"),
    *(codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b"\xff\xfe\xfd\xfc\xfb", b"\0", b"\r", b"\n"),
    *(b'\n{"text": "b"}' * 9, b"words\n" * 3000, "é\n".encode("latin-1") * 50),
]
ENDINGS = ["", ".txt", ".TXT", ".py", ".json", ".jsonl", ".csv", ".parquet", ".zip", ".txt.gz"]


def tasks_for(folder, parser, **options):
    plan = RecordSource(folder, parser, **options).plan()
    return list(tasks_of(plan, sample_portions(plan), digests=True))


def all_that_is_read(tasks):
    return [
        (
            chunk.table.schema,
            chunk.table.to_pylist(),
            [chunk.places.origins[number] for number in chunk.places.origin_ids],
            chunk.places.positions.tolist(),
            (chunk.key, chunk.rejects, chunk.counts, chunk.reached, chunk.file_pieces),
        )
        for task in tasks
        for chunk in task.chunks()
    ]


@pytest.mark.parametrize("parser", [TextParser(), CorpusParser()], ids=["text", "corpus"])
@pytest.mark.parametrize("seed", range(4))
def test_a_batch_reads_what_single_files_give(tmp_path, monkeypatch, parser, seed):
    dice = random.Random(seed)
    for number in range(200):
        name = os.fsdecode(b"%d %s.txt" % (number, dice.choice([b"a", "书".encode(), b"\xff"])))
        (tmp_path / name).write_bytes(dice.choice(DOCUMENTS))
    (tmp_path / "0 packed.txt").write_bytes(gzip.compress(b"its portion goes one by one"))
    tasks = tasks_for(tmp_path, parser)
    assert {type(task.portion) is DocumentPortion for task in tasks} == {False, True}
    monkeypatch.setattr(source, "in_one_batch", lambda _: None)
    assert all_that_is_read(tasks) == all_that_is_read(tasks_for(tmp_path, parser))


def test_the_digests_are_of_the_bytes_as_stored(tmp_path):
    for number, content in enumerate(DOCUMENTS):
        (tmp_path / f"{number}.txt").write_bytes(content)
    (task,) = tasks_for(tmp_path, TextParser())
    (chunk,) = task.chunks()
    assert type(task.portion) is DocumentPortion
    assert [(piece.stop, piece.crc, piece.sha256) for piece in chunk.file_pieces] == [
        (len(one), google_crc32c.value(one), hashlib.sha256(one[: 2**14]).hexdigest()[:32])
        for one in DOCUMENTS
        if one != codecs.BOM_UTF8  # which is skipped as empty
    ]


@pytest.mark.parametrize("content", [b"", b"other", b"far longer" * 2000])
def test_a_file_that_changes_after_the_plan_stops_the_job(tmp_path, content):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("words")
    (task,) = tasks_for(tmp_path, TextParser())
    (tmp_path / "b.txt").write_bytes(content)
    os.utime(tmp_path / "b.txt", (1, 1))
    with pytest.raises(JobError, match=r"b\.txt changed while"):
        list(task.chunks())


def test_a_chunk_has_no_more_files_than_records_per_chunk(tmp_path):
    for number in range(7):
        (tmp_path / f"{number}.txt").write_text("words")
    (task,) = tasks_for(tmp_path, TextParser(), records_per_chunk=3)
    assert [len(chunk.table) for chunk in task.chunks()] == [3, 3, 1]


@pytest.mark.parametrize("documents", source.DOCUMENTS)
@pytest.mark.parametrize("source_code", [False, True])
def test_a_file_is_guessed_as_it_would_be_alone(tmp_path, monkeypatch, documents, source_code):
    dice, parser, rules = random.Random(documents), TextParser(), Rules(documents, source_code)
    for number in range(1500):
        content = b"".join(dice.choices(STARTS, k=dice.randint(0, 3)))
        content += dice.choice([b"", b"some more\n"])
        (tmp_path / f"{number}{dice.choice(ENDINGS)}").write_bytes(content)
    listing = list_files([*map(str, sorted(tmp_path.iterdir())[::10]), str(tmp_path)])
    assert sum(map(is_ordinary_text, listing.files)) > 100
    monkeypatch.setattr(selection, "select", lambda _, guesses, __: guesses)
    alone = [guess_kind(file, parser, rules) for file in listing.files]
    assert selection.classify(listing, parser, rules) == alone
