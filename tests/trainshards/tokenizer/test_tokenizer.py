import gzip
import json
import shutil
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.testing.util import assert_that, equal_to
from tokenizers import Tokenizer, models, pre_tokenizers

from beam_jobs.cli.summary import summary_lines
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, new_pipeline, run
from tests.support.outputs import contents_of, ids_of, manifest_of
from tests.support.tokenizers import BERT, GPT2, T5, XLM_R, reference, reference_ids, resolve_once
from trainshards import sink
from trainshards.core.arrays import Ragged
from trainshards.core.notices import backends_in, sentences
from trainshards.errors import JobError
from trainshards.tokenizer.backends import Fastokens, Gigatoken
from trainshards.tokenizer.encoder import Encoder, encoder_for
from transforms import ChunksToDicts, ReadDocuments, Tokenize, WriteToBin, WriteToMegatron

pytestmark = pytest.mark.slow
TEXTS = [
    "It's a naïve test,  with   spaces\tand 1,234.5 numbers.",
    "北京是中国的首都。😀",
    *(path.read_text() for path in sorted(Path(sink.__file__).parent.glob("*.py"))),
]


def tokenized(tmp_path, texts, **flags):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    # BERT and T5 get Chinese and code.
    flags = {"append_eod": False, "max_unknown_fraction": 1} | flags
    return run("lm_corpus", input=path, output=tmp_path / "out", overwrite=True, **flags).output


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_ids_equal_transformers(tmp_path, name):
    out = tokenized(tmp_path, TEXTS, tokenizer=name)
    assert ids_of(out) == reference_ids(name, TEXTS)
    assert manifest_of(out)["notices"] == []
    out = tokenized(tmp_path, TEXTS, tokenizer=name, add_special_tokens=True)
    assert ids_of(out) == reference_ids(name, TEXTS, add_special_tokens=True)


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_ids_equal_transformers_on_real_text(tmp_path, real_data, name):
    texts = [
        paragraph["context"]
        for language in ("en", "zh")
        for article in json.loads((real_data / f"squad/xquad.{language}.json").read_text())["data"]
        for paragraph in article["paragraphs"]
    ]
    with gzip.open(real_data / "code/humaneval_cpp.jsonl.gz") as file:
        texts += [json.loads(line)["prompt"] for line in file]
    assert ids_of(tokenized(tmp_path, texts, tokenizer=name)) == reference_ids(name, texts)


@pytest.mark.parametrize(
    ("name", "token"), [(GPT2, "<|endoftext|>"), (BERT, "[SEP]"), (T5, "</s>")]
)
def test_text_that_looks_like_a_special_token_stays_text(tmp_path, name, token):
    [ids] = ids_of(tokenized(tmp_path, [f"a {token} b"], tokenizer=name, append_eod=True))
    special = reference(name).convert_tokens_to_ids(token)
    assert (ids.count(special), ids[-1]) == (1, special)


def test_both_backends_give_the_same_shards(tmp_path):
    def shards(backend):
        return contents_of(
            tokenized(tmp_path, TEXTS, tokenizer=GPT2, tokenizer_backend=backend) / "train"
        )

    expected = shards("tokenizers")
    for backend, name in {"auto": "gigatoken", "fastokens": "fastokens"}.items():
        shutil.rmtree(tmp_path / "out")
        assert shards(backend) == expected
        assert manifest_of(tmp_path / "out")["tokenizer_backends"] == [name]
    assert "Backend  fastokens" in "\n".join(summary_lines(manifest_of(tmp_path / "out"), tmp_path))
    with pytest.raises(JobError, match="fastokens cannot run"):
        tokenized(tmp_path, TEXTS, tokenizer=BERT, tokenizer_backend="fastokens")


@pytest.mark.parametrize(("trigger", "notice"), [("", "this tokenizer"), ("zebra", "some of")])
def test_a_fast_backend_that_differs_is_noticed_and_left(monkeypatch, trigger, notice):
    for backend in (Gigatoken, Fastokens):

        def faulty(self, texts, honest=backend.encode):
            values, offsets = honest(self, texts)
            return Ragged(values + any(trigger in text for text in texts.to_pylist()), offsets)

        monkeypatch.setattr(backend, "encode", faulty)
    encoder = Encoder(resolve_once(GPT2).definition())
    rows, notices = encoder.encode(["a zebra"])
    [said], backends = (sentences(notices, {}), backends_in(notices))
    assert backends == ["tokenizers"]
    assert rows.values.tolist() == reference_ids(GPT2, ["a zebra"])[0]
    assert notice in said


def test_the_saved_tokenizer_loads_and_serves_without_a_network(tmp_path, monkeypatch):
    first = tokenized(tmp_path, TEXTS, tokenizer=GPT2, append_eod=True)
    assert reference_ids(str(first / "tokenizer"), TEXTS) == reference_ids(GPT2, TEXTS)
    (tmp_path / "bare.json").write_bytes((first / "tokenizer/tokenizer.json").read_bytes())
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for number, source in enumerate([first / "tokenizer", tmp_path / "bare.json"]):
        out = tmp_path / str(number)
        flags = {"input": tmp_path / "in.jsonl", "output": out, "append_eod": True}
        command("lm_corpus", tokenizer=source, **flags)
        assert ids_of(out) == ids_of(first)


def test_a_changed_tokenizer_is_never_mixed_in(tmp_path):
    flags = {"input": write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), "output": tmp_path / "o"}
    path = tmp_path / "tokenizer.json"
    path.write_text(resolve_once(GPT2).definition())
    command("lm_corpus", tokenizer=path, **flags)
    path.write_text(resolve_once(BERT).definition())
    assert (
        "the tokenizer is another" in command("lm_corpus", tokenizer=path, status=1, **flags).stderr
    )


def test_a_tokenizer_that_is_missing_or_broken(tmp_path):
    with pytest.raises(JobError, match="needs --tokenizer"):
        tokenized(tmp_path, ["a"])
    with pytest.raises(JobError, match="does not exist"):
        tokenized(tmp_path, ["a"], tokenizer=tmp_path / "none.json")
    with pytest.raises(JobError, match="Cannot load the tokenizer"):
        tokenized(tmp_path, ["a"], tokenizer=tmp_path)


def test_the_transforms_compose(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS])
    expected = [[*ids, 50256] for ids in reference_ids(GPT2, TEXTS)]
    with new_pipeline() as pipeline:
        chunks = pipeline | ReadDocuments(path) | Tokenize(GPT2, eod_id=50256)
        chunks | WriteToBin(tmp_path / "bin")
        chunks | WriteToMegatron(tmp_path / "megatron", dtype="int32")
        rows = chunks | ChunksToDicts() | beam.Map(lambda row: row["input_ids"].tolist())
        assert_that(rows, equal_to(expected))
    assert ids_of(tmp_path / "bin") == expected
    tokens = np.fromfile(next((tmp_path / "megatron/train").glob("*.bin")), np.int32)
    assert tokens.tolist() == [id for row in expected for id in row]
    assert (tmp_path / "bin/tokenizer/tokenizer.json").exists()


@pytest.mark.parametrize("name", [BERT, T5, XLM_R])
@pytest.mark.parametrize("special", [False, True])
def test_going_word_by_word_changes_no_id(name, special):
    pieces = [
        *"  \n\n\t\r\xa0\u0301\u200b\u0600\ufeff\0.,'é中▁Σ1",
        "the",
        "Ab",
        "</s>",
        "[SEP]",
        "x" * 120,
    ]
    random, encoder = np.random.default_rng(0), encoder_for(resolve_once(name))
    for _ in range(3):
        texts = [
            "".join(pieces[i] for i in random.integers(len(pieces), size=n % 25))
            for n in range(1000)
        ]
        fast, notices = encoder.encode(texts, add_special_tokens=special)
        plain, _ = encoder.encode(texts, add_special_tokens=special, backend="tokenizers")
        assert backends_in(notices) == ["compiled words"]
        assert fast.to_arrow().to_pylist() == plain.to_arrow().to_pylist()


@pytest.mark.parametrize("library", [Gigatoken, Fastokens])
def test_the_reference_encodes_what_a_library_cannot(library):
    """SmolLM2's vocabulary lacks some bytes."""
    definition = resolve_once("HuggingFaceTB/SmolLM2-135M-Instruct").definition()
    encoder, backend = Encoder(definition), library.name
    texts = ["hello", "hello \x04 world", *["world"] * 100, "\x04"]
    with pytest.raises(ValueError, match=r"0x04|lacks a byte"):
        library(definition, finds_special=False).encode(pa.array(texts))
    rows, notices = encoder.encode(texts, backend=backend)
    assert rows.to_arrow().to_pylist() == [encoder.reference.encode(text).ids for text in texts]
    assert (sentences(notices, {}), backends_in(notices)) == ([], [backend, "tokenizers"])


def test_and_what_it_panics_at_but_an_interrupt_ends_the_job(monkeypatch):
    encoder = Encoder(resolve_once(GPT2).definition())

    def fail(*_):
        raise error

    assert backends_in(encoder.encode(["a"])[1]) == ["gigatoken"]
    monkeypatch.setattr(Gigatoken, "encode", fail)
    error = type("PanicException", (BaseException,), {})()
    assert encoder.encode(TEXTS[:2])[0].to_arrow().to_pylist() == reference_ids(GPT2, TEXTS[:2])
    error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        encoder.encode(TEXTS[:2])


def test_a_tokenizer_without_an_unknown_token_fails_only_on_what_it_lacks():
    tokenizer = Tokenizer(models.WordLevel({"hello": 0, "world": 1}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    encoder = Encoder(tokenizer.to_str())
    assert encoder.encode(["world hello"])[0].values.tolist() == [1, 0]
    with pytest.raises(JobError, match="cannot encode a text"):
        encoder.encode(["goodbye"])
