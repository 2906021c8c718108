"""No job passes on what differs from the checksums of the output that it reads."""

import json
import os
import shutil

import numpy as np
import pytest

import trainshards
from tests.support.corpora import corpus, documents, write_ids, write_texts
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of, shard_files
from tests.support.questions import write_squad
from tests.support.servers import upload
from tests.support.tokenizers import BERT
from trainshards.catalog import checks
from trainshards.errors import DamagedFileError
from trainshards.formats import FORMATS
from trainshards.inputs.stored.source import StoredSource
from trainshards.storage.checksums import CHECKED_BYTES

ROWS = documents(600, longest=1500)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """In every format, each with a file of several blocks."""
    folder = tmp_path_factory.mktemp("sound")
    return {name: corpus(folder / name, ROWS, format=name, append_eod=False) for name in FORMATS}


def damage(path, at=None):
    """Flips a bit as a disk would, leaving the size and the time. By default, it is in a row."""
    status, content = path.stat(), bytearray(path.read_bytes())
    at = len(content.rstrip(b"\0")) * 2 // 3 // 8 * 8 if at is None else at
    if path.suffix == ".jsonl":
        at = content.index(b"2", at)
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def damaged(output, folder):
    """Gives a copy, and its data file."""
    path = shard_files(shutil.copytree(output, folder))[-1][0]
    damage(path)
    return folder, path


def without_block_checksums(output):
    """As an output of format version 1."""
    manifest = manifest_of(output)
    manifest["files"] = [file for file in manifest["files"] if file["path"] != "blocks.crc32c"]
    (output / "manifest.json").write_text(json.dumps(manifest))
    (output / "blocks.crc32c").unlink()


def mix(source, output, **flags):
    return run("mix", input=source, weights=1, output=output, format="jsonl", **flags)


def convert(source, output, **flags):
    return run("convert", input=source, output=output, format="jsonl", **flags)


def assert_refused(job, source, output, path, **flags):
    with pytest.raises(DamagedFileError, match=path.name):
        job(source, output, **flags)
    assert not (output / "manifest.json").exists()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("job", [mix, convert])
def test_a_damaged_shard_is_refused_and_the_mended_one_gives_its_rows(tmp_path, sound, job, format):
    source, path = damaged(sound[format], tmp_path / "in")
    assert_refused(job, source, tmp_path / "out", path)
    # It has the same time, so the job resumes, and must have staged no damaged row.
    shutil.copy2(sound[format] / path.relative_to(source), path)
    job(source, tmp_path / "out")
    assert sorted(ids_of(tmp_path / "out")) == ROWS


def test_a_file_that_replaces_a_damaged_one_is_read_afresh(tmp_path, sound):
    """As on a cluster, this process lives on and has the damaged file mapped."""
    source, path = damaged(sound["megatron"], tmp_path / "in")
    assert_refused(mix, source, tmp_path / "out", path)
    shutil.copy2(sound["megatron"] / path.relative_to(source), tmp_path / "new").replace(path)
    mix(source, tmp_path / "out")
    assert sorted(ids_of(tmp_path / "out")) == ROWS


def test_convert_stages_no_row_of_a_damaged_shard(tmp_path, sound, many_portions):
    source, path = damaged(sound["megatron"], tmp_path / "in")
    portions = []
    with pytest.raises(DamagedFileError, match=path.name):
        portions += StoredSource(source).plan().portions()
    assert not portions


def test_damaged_block_checksums_do_not_condemn_a_sound_shard(tmp_path, sound):
    source = shutil.copytree(sound["megatron"], tmp_path / "in")
    damage(source / "blocks.crc32c", 0)
    mix(source, tmp_path / "out")
    assert sorted(ids_of(tmp_path / "out")) == ROWS


@pytest.mark.parametrize("flags", [{}, {"limit": 1}, {"columns": "input_ids"}], ids=str)
def test_convert_checks_a_shard_that_is_named_alone(tmp_path, sound, flags):
    _, path = damaged(sound["megatron"], tmp_path / "in")
    assert_refused(convert, path, tmp_path / "out", path, **flags)


def test_mix_checks_an_index(tmp_path, sound):
    source = shutil.copytree(sound["nanogpt"], tmp_path / "in")
    path = shard_files(source)[0][1]
    lengths = path.read_bytes()
    path.write_bytes(lengths[4:8] + lengths[:4] + lengths[8:])  # which still fill the file
    assert_refused(mix, source, tmp_path / "out", path, rows=1)


def test_mix_checks_the_splits_that_it_joins(tmp_path):
    source = corpus(tmp_path / "in", ROWS, format="megatron", validation_fraction=0.5)
    damage(path := shard_files(source, split="validation")[0][0])
    assert_refused(mix, source, tmp_path / "out", path)


@pytest.mark.parametrize(
    "lack", [without_block_checksums, lambda o: (o / "blocks.crc32c").unlink()]
)
@pytest.mark.parametrize("job", [mix, convert])
@pytest.mark.parametrize("is_local", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_without_block_checksums_a_file_is_checked_whole(
    tmp_path, request, sound, is_local, job, lack
):
    source, path = damaged(sound["megatron"], tmp_path / "in")
    lack(source)
    source = source if is_local else upload(source, f"{request.getfixturevalue('gcs')}/in")
    assert_refused(job, source, tmp_path / "out", path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("job", [mix, convert])
def test_a_damaged_shard_in_a_store_is_refused(tmp_path, gcs, sound, job, format):
    source, path = damaged(sound[format], tmp_path / "in")
    assert_refused(job, upload(source, f"{gcs}/in"), tmp_path / "out", path)


@pytest.mark.parametrize("format", ["megatron", "bin", "llmc", "mindrecord", "parquet"])
def test_a_few_rows_cost_a_few_blocks_and_no_block_is_checked_twice(tmp_path, monkeypatch, format):
    rows = documents(3000, longest=4000)
    source = corpus(tmp_path / "in", rows, format=format, num_shards=1, append_eod=False)
    blocks = sum(-(-path.stat().st_size // CHECKED_BYTES) for path in shard_files(source)[0])
    checked, crc32c = [], checks.crc32c
    monkeypatch.setattr(checks, "crc32c", lambda b: checked.append(1) or crc32c(b))
    dataset = trainshards.open(source)
    assert dataset._table_of(np.array([7]))["input_ids"].to_pylist() == [rows[7]]
    assert 0 < len(checked) < blocks / 2
    for first in range(10):
        dataset._table_of(np.arange(first, len(rows), 10))
    assert len(checked) <= blocks


@pytest.mark.parametrize("job", [mix, convert])
def test_a_tokenizer_is_checked_before_it_is_handed_on(tmp_path, job):
    source = tmp_path / "in"
    run(
        "lm_corpus",
        input=write_texts(tmp_path / "a.jsonl", ["A page."]),
        tokenizer=BERT,
        output=source,
    )
    (source / "tokenizer/stray.txt").write_text("not the job's")
    job(source, tmp_path / "sound")
    assert not (tmp_path / "sound/tokenizer/stray.txt").exists()
    damage(path := source / "tokenizer/tokenizer.json")
    assert_refused(job, source, tmp_path / "out", path)


@pytest.mark.parametrize("format", ["jsonl", "arrow", "parquet", "lmdb", "tfrecord"])
def test_a_job_that_reads_shards_as_records_checks_them(tmp_path, sound, format):
    name = {"lmdb": "codegeex", "tfrecord": "tfrecord"}.get(format, "lm_corpus")

    def job(source, output, **flags):
        return run(name, input=source, output=output, **flags)

    output = sound[format]
    if name == "lm_corpus":
        output = tmp_path / "records"
        run("convert", input=write_ids(tmp_path / "a.jsonl", ROWS), output=output, format=format)
    assert job(output, tmp_path / "sound").manifest["counts"]["records_read"] == len(ROWS)
    source, path = damaged(output, tmp_path / "in")
    assert_refused(job, source, tmp_path / "out", path)
    assert_refused(job, path, tmp_path / "out", path, limit=1)


def test_the_workers_check_records_in_a_store_as_far_as_the_limit_reaches(tmp_path, gcs):
    flags = {"input": write_ids(tmp_path / "a.jsonl", ROWS), "format": "jsonl", "num_shards": 2}
    run("convert", **flags, output=tmp_path / "records")
    source, path = damaged(tmp_path / "records", tmp_path / "in")
    url = upload(source, f"{gcs}/in")
    run("lm_corpus", input=url, output=tmp_path / "first", limit=300)
    assert ids_of(tmp_path / "first") == ROWS[:300]
    with pytest.raises(DamagedFileError, match=path.name):
        run("lm_corpus", input=url, output=tmp_path / "out", limit=301)


def test_scoring_checks_the_features(tmp_path):
    flags = {"input": write_squad(tmp_path / "dev.json"), "tokenizer": BERT, "mode": "dev"}
    run(
        "squad",
        **flags,
        max_unknown_fraction=1,
        output=tmp_path / "out",
        format="jsonl",
        max_seq_length=384,
    )
    logits = [[0.0] * 384] * len(trainshards.open(tmp_path / "out", "dev"))
    assert trainshards.score_squad(tmp_path / "out", logits, logits).predictions
    damage(path := shard_files(tmp_path / "out", split="dev")[0][0], 0)
    with pytest.raises(DamagedFileError, match=path.name):
        trainshards.score_squad(tmp_path / "out", logits, logits)
