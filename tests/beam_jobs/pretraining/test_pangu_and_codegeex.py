"""The two Ascend trainers that read rows of one length, by the rules of their own loaders."""

import glob
import pickle
import shlex

import lmdb
import pytest

from tests.support.inputs import codegeex_lmdb, padded, token_rows
from tests.support.jobs import run
from tests.support.outputs import ids_of, manifest_of
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.trainers import check_for_trainer

EOD = 50256
DOCUMENTS = [[*row.tolist(), EOD] for row in token_rows(200, longest=9, vocabulary=EOD)]


def made(tmp_path, name="out", **flags):
    if not (tmp_path / "db").exists():
        codegeex_lmdb(tmp_path / "db", DOCUMENTS)
    run("codegeex", input=tmp_path / "db", output=tmp_path / name, seq_length=63, **flags)
    return tmp_path / name


def checked(trainer, out):
    return check_for_trainer(trainer, Output(out, manifest_of(out)))


def flags_for(trainer, out):
    found = checked(trainer, out)
    assert found.faults == []
    words = shlex.split(found.text, comments=True)
    return dict(zip(words[::2], words[1::2], strict=True))


def test_pangu_gets_rows_without_padding_and_a_vocabulary_for_them(tmp_path):
    out = made(tmp_path, trainer="pangu")
    *full, last = ids_of(out)
    stream = [id for ids in DOCUMENTS for id in ids]
    assert [id for row in full for id in row] == stream[: 64 * len(full)]
    assert last == padded([stream[64 * len(full) :]], 64)[0]
    assert flags_for("pangu", out).items() >= {"--vocab_size": "51200", "--eod_reset": "1"}.items()
    assert "pad_token=-1" in checked("pangu", out).text


def test_padding_is_a_fault_for_pangu_and_its_remedy_works(tmp_path):
    (fault,) = checked("pangu", made(tmp_path)).faults
    assert "are padding. `convert --for pangu --seq_length N`" in fault
    run("convert", input=tmp_path / "out", trainer="pangu", seq_length=63, output=tmp_path / "full")
    assert ids_of(tmp_path / "full") == ids_of(made(tmp_path, "direct", trainer="pangu"))


@pytest.mark.parametrize("trainer", ["pangu", "codegeex"])
def test_eod_reset_0_would_crash_them(tmp_path, trainer):
    (fault,) = checked(trainer, made(tmp_path, trainer=trainer, eod_reset=0)).faults
    assert "crashes with --eod_reset 0" in fault


@pytest.mark.parametrize("format", ["codegeex", "codegeex,lmdb,parquet"])
def test_codegeex_finds_the_training_rows_and_no_others(tmp_path, format):
    out = made(tmp_path, trainer="codegeex", format=format, num_shards=2, validation_fraction=0.2)
    flags, rows = flags_for("codegeex", out), []
    for path in sorted(glob.glob(f"{flags['--code_data']}/*/*/lock.mdb")):
        with lmdb.open(path.removesuffix("lock.mdb"), readonly=True, lock=False) as database:
            reader = database.begin()
            count = int(reader.get(b"length"))
            rows += [pickle.loads(reader.get(b"%d" % n))[0].tolist() for n in range(count)]
    held_out = ids_of(out, split="validation")
    assert held_out
    assert rows == [row for row in padded(DOCUMENTS, 64) if row not in held_out]
    assert flags.items() >= {"--seq_length": "63", "--eod_id": str(EOD)}.items()

    again = {"output": tmp_path / "again", "seq_length": 63}
    with pytest.raises(JobError, match="holds several splits") as refusal:
        run("codegeex", input=out, **again)
    offered = [line.strip() for line in str(refusal.value).splitlines() if line.startswith("  ")]
    run("codegeex", input=offered, **again)
    assert sorted(ids_of(tmp_path / "again")) == sorted(rows + held_out)


def test_codegeex_reads_no_mindrecord_and_no_stray_file(tmp_path):
    assert "--format codegeex" in checked("codegeex", made(tmp_path)).faults[0]
    out = made(tmp_path, "other", trainer="codegeex")
    (out / "train/notes.txt").touch()
    assert "notes.txt is no shard" in checked("codegeex", out).faults[0]
