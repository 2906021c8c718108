"""With default flags, no document loses its start, its end or its text."""

import random
import struct
from itertools import chain, pairwise

import numpy as np
import pytest
from tokenizers import processors

from tests.support import small_tokenizers
from tests.support.corpora import (
    EOD,
    corpus,
    documents,
    sequences_in,
    texts,
    write_ids,
    write_texts,
)
from tests.support.inputs import codegeex_lmdb
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, manifest_of, rows_of, shard_paths
from tests.support.tokenizers import BERT, GPT2, reference_ids
from trainshards.errors import JobError, UsageError
from transforms import FitToSeqLen, ReadDocuments, ReadShards, Tokenize, Unpack

PAGES = texts(40)
DOCUMENTS = documents(100)


@pytest.mark.parametrize(
    "flags", [{}, {"format": "megatron"}, *({"trainer": t} for t in ("llmc", "nanogpt", "lora"))]
)
def test_text_gets_its_eod_unless_that_is_turned_off(tmp_path, flags):
    usual = {"input": write_texts(tmp_path / "web.jsonl", PAGES), "tokenizer": GPT2, **flags}
    for name, more, end in (("on", {}, [EOD]), ("off", {"append_eod": "false"}, [])):
        run("lm_corpus", output=tmp_path / name, **usual, **more)
        header = 1024 if flags.get("trainer") == "llmc" else 0
        kind = np.int64 if manifest_of(tmp_path / name)["formats"] == ["bin"] else np.uint16
        found = np.fromfile(shard_paths(tmp_path / name)[0], kind, offset=header)
        assert found.tolist() == [id for ids in reference_ids(GPT2, PAGES) for id in (*ids, *end)]


def test_ready_made_ids_stay_as_they_are_beside_text(tmp_path):
    inputs = [write_ids(tmp_path / "a.jsonl", [[1, 2]]), write_texts(tmp_path / "b.jsonl", ["a"])]
    run("lm_corpus", input=inputs, tokenizer=GPT2, output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [[1, 2], [64, EOD]]
    run("lm_corpus", input=inputs, tokenizer=GPT2, output=tmp_path / "all", append_eod=True)
    assert ids_of(tmp_path / "all") == [[1, 2, EOD], [64, EOD]]


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """A tokenizer like Llama's, and the ids that it gives the pages."""
    tokenizer = small_tokenizers.trained("llama 2", "BPE", PAGES, 400)
    bos = tokenizer.id_to_token(0)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 0)])
    path = tmp_path_factory.mktemp("bos") / "tokenizer.json"
    tokenizer.save(str(path))
    return path, [tokenizer.encode(page).ids for page in PAGES]


@pytest.mark.parametrize("job", ["lm_corpus", "codegeex"])
def test_a_tokenizers_bos_opens_each_document(tmp_path, with_bos, job):
    path, expected = with_bos
    flags = {"input": write_texts(tmp_path / "web.jsonl", PAGES), "tokenizer": path, "eod_id": 1}
    flags |= {"plain_spaces": True} if job == "codegeex" else {}
    run(job, output=tmp_path / "out", trainer="megatron", **flags)
    assert ids_of(tmp_path / "out") == [[*ids, 1] for ids in expected]
    assert {ids[0] for ids in expected} == {0}
    run(job, output=tmp_path / "off", trainer="megatron", add_special_tokens="false", **flags)
    assert ids_of(tmp_path / "off") == [[*ids[1:], 1] for ids in expected]


def test_only_a_models_input_gets_the_bos_and_cls_is_none(tmp_path, with_bos):
    (path, expected), source = with_bos, write_texts(tmp_path / "web.jsonl", PAGES)

    def rows(name, tokenizer, **options):
        step = Tokenize(tokenizer, **options)
        return rows_of(written(lambda p: p | ReadDocuments(source) | step, tmp_path / name))

    assert [row["input_ids"] for row in rows("a", path)] == expected
    assert rows("b", path, output="completion")[0]["completion"] == expected[0][1:]
    write_texts(source, ["red"])
    assert rows("c", BERT)[0]["input_ids"] == reference_ids(BERT, ["red"])[0]


def test_codegeex_loses_no_source_code_and_still_cuts_lmdb(tmp_path):
    (tmp_path / "src").mkdir()
    for number, page in enumerate(PAGES):
        (tmp_path / f"src/{number}.py").write_text(page)
    flags = {"seq_length": 15, "language": "none", "plain_spaces": True}
    run("codegeex", input=tmp_path / "src", output=tmp_path / "out", **flags)
    found = [id for ids in ids_of(tmp_path / "out") for id in ids if id != EOD]
    assert sorted(found) == sorted(id for ids in reference_ids(GPT2, PAGES) for id in ids)
    database = codegeex_lmdb(tmp_path / "db", DOCUMENTS)
    run("codegeex", input=database, output=tmp_path / "ids", seq_length=15)
    assert ids_of(tmp_path / "ids") == [[*ids, *[EOD] * 16][:16] for ids in DOCUMENTS]


@pytest.mark.parametrize("trainer", ["mindspore", "transformers", "megatron"])
@pytest.mark.parametrize(
    "first",
    [
        {"trainer": "transformers", "format": "arrow"},
        {"format": "bin"},
        {"fit": "concat"},
        {"fit": "pad"},
    ],
)
def test_cut_documents_do_not_pass_for_a_longer_context(tmp_path, first, trainer):
    short = corpus(tmp_path / "short", DOCUMENTS, seq_length=16, **first)
    message = r"context of 16 tokens.*\n.*beam-jobs lm_corpus .* --seq_length 256"
    with pytest.raises(JobError, match=message):
        run("convert", input=short, trainer=trainer, seq_length=256, output=tmp_path / "out")


def test_nor_do_they_after_they_were_ended_and_converted_again(tmp_path):
    short = corpus(tmp_path / "short", DOCUMENTS, seq_length=16)
    run("convert", input=short, trainer="megatron", output=tmp_path / "ended")
    whole = corpus(tmp_path / "whole", DOCUMENTS, append_eod=True)
    run("convert", input=[tmp_path / "ended", whole], format="bin", output=tmp_path / "joined")
    run("convert", input=tmp_path / "ended", format="bin", output=tmp_path / "again")
    for name in ("ended", "again", "joined"):
        with pytest.raises(JobError, match="no sequence could grow"):
            run(
                "convert", input=tmp_path / name, seq_length=64, format="bin", output=tmp_path / "o"
            )


def test_short_documents_that_never_had_an_eod_are_no_pieces(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", DOCUMENTS)
    run("codegeex", input=database, output=tmp_path / "a", seq_length=63, with_labels=True)
    flags = {"seq_length": 255, "format": "parquet", "output": tmp_path / "out"}
    assert "pieces_ended" not in run("convert", input=tmp_path / "a", **flags).manifest["counts"]
    assert sorted(sequences_in(rows_of(tmp_path / "out"))) == [[*ids, EOD] for ids in DOCUMENTS]


def test_a_pipeline_is_told_too(tmp_path):
    short = corpus(tmp_path / "short", DOCUMENTS, seq_length=16)
    longer = FitToSeqLen(65, eod_id=None, method="pack")
    with pytest.raises(JobError, match="no sequence could grow"):
        written(lambda p: p | ReadShards(short) | Unpack() | longer, tmp_path / "out")


def test_windows_are_not_trained_twice(tmp_path):
    windows = corpus(tmp_path / "w", DOCUMENTS, seq_length=16, fit="window", sliding_stride=4)
    with pytest.raises(JobError, match="would be trained twice"):
        run("convert", input=windows, trainer="llmc", output=tmp_path / "out")


@pytest.mark.parametrize("seed", range(12))
def test_no_piece_meets_other_text_without_a_boundary(tmp_path, seed):
    chance = random.Random(seed)
    # Each id tells its document, and its place there.
    whole = [[100 * n + k for k in range(chance.randint(1, 70))] for n in range(1, 40)]
    length = chance.randint(8, 30)
    first = {"fit": chance.choice(["pack", "concat"]), "format": chance.choice(["bin", "parquet"])}
    rows = corpus(tmp_path / "0", whole, seq_length=length, shuffle=True, **first)
    for step in "12":
        length = chance.choice([length, chance.randint(4, length)])
        trainer = chance.choice(["mindspore", "transformers", "megatron", "lora"])
        run("convert", input=rows, trainer=trainer, seq_length=length, output=tmp_path / step)
        rows = tmp_path / step
        seen = sequences_in(rows_of(rows)) if trainer == "transformers" else ids_of(rows)
        if trainer in ("megatron", "lora"):
            seen = [[id for ids in seen for id in ids]]
        assert sorted(id for ids in seen for id in ids if id != EOD) == list(chain(*whole))
        for ids in seen:
            assert all(b == a + 1 or EOD in (a, b) for a, b in pairwise(ids))


def test_a_trainer_that_joins_rows_gets_no_fitted_rows_and_no_open_documents(tmp_path):
    with pytest.raises(UsageError, match="would run into other text"):
        corpus(tmp_path / "packed", DOCUMENTS, trainer="megatron", format="megatron", fit="pack")
    unended = corpus(tmp_path / "open", DOCUMENTS)
    run("convert", input=unended, trainer="megatron", output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [[*ids, EOD] for ids in DOCUMENTS]


def test_the_starts_that_a_tail_split_leaves_do_not_run_together(tmp_path):
    flags = {"split_by": "tail", "validation_fraction": 0.5, "append_eod": True}
    out = corpus(tmp_path / "out", [[1, 2, 3], [4, 5, 6]], **flags)
    assert ids_of(out) == [[1, 2, EOD], [4, 5, EOD]]
    assert ids_of(out, split="validation") == [[3, EOD], [6, EOD]]
    assert manifest_of(out)["counts"]["records_read"] == 2


def test_megatrons_sentences_are_joined_before_they_are_packed(tmp_path):
    lengths, firsts = np.array([2, 2, 1, 3], "<i4"), np.array([0, 3, 4], "<i8")
    np.array([1, 2, 3, 4, EOD, 5, 6, EOD], np.uint16).tofile(tmp_path / "a.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    starts = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    (tmp_path / "a.idx").write_bytes(b"".join(map(bytes, (header, lengths, starts, firsts))))
    flags = {"input": tmp_path / "a", "format": "parquet"}
    run("convert", **flags, seq_length=9, eod_id=EOD, output=tmp_path / "out")
    assert sequences_in(rows_of(tmp_path / "out")) == [[1, 2, 3, 4, EOD], [5, 6, EOD]]
    run("convert", **flags, output=tmp_path / "plain")
    assert len(rows_of(tmp_path / "plain")) == 4


@pytest.mark.parametrize("format", ["llmc", "nanogpt"])
def test_a_running_text_takes_no_pieces(tmp_path, format):
    with pytest.raises(JobError, match=f"Use --for {format}"):
        corpus(tmp_path / "direct", DOCUMENTS, seq_length=16, format=format)
    packed = corpus(tmp_path / "packed", DOCUMENTS, seq_length=16, trainer="trl")
    with pytest.raises(JobError, match=f"Use --for {format}"):
        run("convert", input=packed, format=format, output=tmp_path / "out")
    in_order = corpus(tmp_path / "concat", DOCUMENTS, seq_length=16, fit="concat", format=format)
    stream = [id for ids in DOCUMENTS for id in (*ids, EOD)]
    assert list(chain(*ids_of(in_order)))[: len(stream)] == stream
