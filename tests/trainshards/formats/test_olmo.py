"""OLMo-core's files, judged by NumPy and gzip, with which the trainer reads them."""

import gzip
import shutil

import numpy as np
import pytest

import trainshards
from tests.support.chats import chat, chat_tokenizer, said
from tests.support.corpora import EOD, corpus, write_ids, write_texts
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, manifest_of, rows_of, shard_files
from trainshards.catalog.outputs import Output
from trainshards.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS
from trainshards.trainers import check_for_trainer
from transforms import MapRows, ReadShards

CHATS = [said("One?", "Yes.", "Two?", "No."), said("Three?", "Perhaps.")]


def checked(output):
    return check_for_trainer("olmo", Output(output, manifest_of(output)))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return chat(tmp_path_factory.mktemp("plain"), CHATS)


def test_ids_bounds_and_an_unshifted_mask(tmp_path, plain):
    run("convert", input=plain, trainer="olmo", output=tmp_path)
    ((bounds, ids, mask),), rows = shard_files(tmp_path), rows_of(plain)
    one, two = (row["input_ids"] for row in rows)
    assert np.fromfile(ids, np.uint16).tolist() == one + two
    assert np.fromfile(mask, bool).tolist() == [n != -100 for row in rows for n in row["labels"]]
    lines = f"0,{len(one)}\n{len(one)},{len(one + two)}\n"
    assert gzip.decompress(bounds.read_bytes()).decode() == lines
    assert bounds.read_bytes()[4:8] == bytes(4)  # the time
    assert rows_of(tmp_path) == rows
    assert checked(tmp_path).faults == []


def test_without_a_tokenizer_all_parts_have_one_type(tmp_path):
    output = corpus(tmp_path / "out", [[1, 2]], format="olmo", append_eod=True)
    more = write_ids(tmp_path / "more.jsonl", [[70_000]])
    flags = {"format": "olmo", "eod_id": EOD, "append_eod": True, "append": True}
    run("lm_corpus", input=more, output=output, **flags)
    stored = [np.fromfile(files[1], np.uint32).tolist() for files in shard_files(output)]
    assert stored == ids_of(output) == [[1, 2, EOD], [70_000, EOD]]
    assert "NumpyDatasetDType.uint32" in checked(output).text


def foreign(folder, lines="0,2,a,b.json,1\n2,3,c,b.json,2\n", mask=(0, 1, 1)):
    np.array([5, 70_000, 7], np.uint32).tofile(folder / "token_ids_part_0.npy")
    np.array(mask, bool).tofile(folder / "labels_mask_part_0.npy")
    (folder / "token_ids_part_0.csv.gz").write_bytes(gzip.compress(lines.encode()))
    return folder


@pytest.mark.parametrize("name", ["", "token_ids_part_0.npy"])
def test_another_tools_files(tmp_path, name):
    rows = trainshards.open(foreign(tmp_path) / name)
    found = [(row["input_ids"].tolist(), row["labels"].tolist()) for row in rows]
    assert found == [([5, 70_000], [-100, 70_000]), ([7], [7])]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"lines": "0,2\n1,3\n"}, "do not follow each other"),
        ({"lines": "0,5\n"}, "describes 5 tokens"),
        ({"lines": "0,two\n"}, "a start and an end"),
        ({"mask": [1]}, "it has 1 bytes"),
    ],
)
def test_files_that_disagree_are_damaged(tmp_path, damage, words):
    with pytest.raises(DamagedFileError, match=words):
        FORMATS["olmo"].open(sorted(foreign(tmp_path, **damage).iterdir()))


@pytest.mark.parametrize("format", ["olmo", "parquet"])
def test_conversations_without_a_manifest_are_never_cut(tmp_path, plain, format):
    run("convert", input=plain, format=format, columns="input_ids,labels", output=tmp_path / "own")
    bare = shutil.copytree(tmp_path / "own" / "train", tmp_path / "bare")
    flags = {"input": bare, "format": "parquet", "eod_id": EOD, "overwrite": True}
    flags["output"] = tmp_path / "out"
    for cutting in ({"seq_length": 8}, {"seq_length": 200, "fit": "concat"}):
        with pytest.raises(JobError, match="these are conversations"):
            run("convert", **flags, **cutting)
    for allowed, rows in (({"seq_length": 200}, 1), ({"seq_length": 8, "fit": "pad"}, 2)):
        run("convert", **flags, **allowed)
        assert len(rows_of(tmp_path / "out")) == rows
    run("convert", **flags, seq_length=8, columns="input_ids")
    assert len(rows_of(tmp_path / "out")) > 2


def test_a_missing_file_is_a_fault(tmp_path, plain):
    run("convert", input=plain, trainer="olmo", output=tmp_path)
    ((bounds, _, _),) = shard_files(tmp_path)
    bounds.unlink()
    assert bounds.name in checked(tmp_path).faults[0]


def test_labels_that_no_mask_gives_are_refused(tmp_path, plain):
    shift = MapRows(lambda row: row | {"labels": np.roll(row["labels"], -1)}, version=1)
    with pytest.raises(JobError, match="holds labels as a mask"):
        written(lambda p: p | ReadShards(plain) | shift, tmp_path / "out", "olmo")


def test_a_trained_first_token_is_a_fault(tmp_path, plain):
    whole = MapRows(lambda row: row | {"labels": row["input_ids"]}, version=1)
    output = written(lambda p: p | ReadShards(plain) | whole, tmp_path / "out", "olmo")
    assert "the first token is trained" in checked(output).faults[0]


@pytest.mark.parametrize("fit", ["pack", "pad"])
def test_packed_or_padded_chats_are_a_fault_until_they_are_laid_out(tmp_path, fit):
    fitted = chat(tmp_path, CHATS, fit=fit, max_length=100)
    run("convert", input=fitted, format="olmo", columns="input_ids,labels", output=tmp_path / "bad")
    assert "packed or padded" in checked(tmp_path / "bad").faults[0]
    run("convert", input=fitted, trainer="olmo", output=tmp_path / "good")
    assert checked(tmp_path / "good").faults == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"append_eod": False}, "some lack it"), ({"seq_length": 64, "fit": "pad"}, "are padding")],
)
def test_text_that_it_would_misread_is_a_fault(tmp_path, flags, words):
    source, output = write_texts(tmp_path / "in.jsonl", ["One.", "Two."]), tmp_path / "out"
    run(
        "lm_corpus", input=source, output=output, tokenizer=chat_tokenizer(), format="olmo", **flags
    )
    assert words in " ".join(checked(output).faults)
