"""No option may name an id that the tokenizer lacks."""

import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run, written
from tests.support.outputs import ids_of
from tests.support.tokenizers import GPT2
from trainshards.errors import JobError, UsageError
from transforms import FitToSeqLen, PadToSeqLen, ReadDocuments, ReadShards, Tokenize

pytestmark = pytest.mark.slow


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": "def f():\n    return 1"}])


@pytest.mark.parametrize(
    ("job", "flags", "size"),
    [("lm_corpus", {"append_eod": True}, 50257), ("codegeex", {"format": "bin"}, 50400)],
)
def test_an_eod_flag_must_be_in_the_vocabulary(tmp_path, texts, job, flags, size):
    flags = flags | {"input": texts, "output": tmp_path / "out", "tokenizer": GPT2}
    with pytest.raises(UsageError, match=f"{size} is beyond the tokenizer's {size:,} ids"):
        run(job, eod_id=size, **flags)
    assert ids_of(run(job, eod_id=size - 1, **flags).output)[0][-1] == size - 1


@pytest.mark.parametrize(
    "step",
    [lambda id: PadToSeqLen(16, pad_id=id), lambda id: FitToSeqLen(16, eod_id=id, method="pad")],
)
def test_so_must_the_id_of_a_later_step(tmp_path, texts, step):
    def tokenized(p):
        return p | ReadDocuments(texts) | Tokenize(GPT2)

    earlier = written(tokenized, tmp_path / "earlier")
    for number, ids in enumerate([tokenized, lambda p: p | ReadShards(earlier)]):
        with pytest.raises(UsageError, match="50257 is beyond"):
            written(lambda p, ids=ids: ids(p) | step(50257), tmp_path / "refused")
        out = written(lambda p, ids=ids: ids(p) | step(50256), tmp_path / str(number))
        assert ids_of(out)[0][-1] == 50256
    with pytest.raises(UsageError, match="50257 is beyond"):
        Tokenize(GPT2, eod_id=50257)


@pytest.mark.parametrize("plain", [False, True])
def test_codegeex_says_how_large_the_embedding_must_be(tmp_path, texts, plain):
    from beam_jobs import codegeex

    flags = {"input": [str(texts)], "output": str(tmp_path / "out"), "plain_spaces": plain}
    said = codegeex.afterwards(codegeex.Options(**flags), run("codegeex", **flags).manifest)
    assert any("50,400 ids. The model's embeddings" in line for line in said) != plain


def test_ids_from_the_input_that_it_lacks_are_refused(tmp_path):
    def convert(id):
        path = write_jsonl(tmp_path / "in.jsonl", [{"context": [1], "completion": [id]}])
        return run("finetune", input=path, tokenizer=GPT2, output=tmp_path / str(id))

    assert convert(50256).manifest["counts"]["rows_written"] == 1
    with pytest.raises(JobError, match="holds ids up to 50,257"):
        convert(50257)
    assert not (tmp_path / "50257/manifest.json").exists()


@pytest.mark.parametrize(
    ("pieces", "config", "expected"),
    [
        ("cafe мир", None, "cafe мир"),
        ("café мир", None, "café мир"),
        ("cafe Café мир Мир", None, "Café Мир"),
        ("cafe мир Мир", None, "[UNK] Мир"),
        ("cafe Café мир Мир", '{"model_max_length": 9}', "Café Мир"),
        ("cafe Café мир Мир", '{"do_lower_case": true}', "cafe мир"),
    ],
)
def test_a_bare_vocabulary_keeps_the_capitals_and_accents_it_has(
    tmp_path, pieces, config, expected
):
    from trainshards.tokenizer.loading import load

    lines = f"[PAD] [UNK] [CLS] [SEP] [MASK] <S> {pieces}".split()
    (tmp_path / "vocab.txt").write_text("\n".join(lines))
    if config:
        (tmp_path / "tokenizer_config.json").write_text(config)
    assert load(str(tmp_path))[0].tokenize("Café Мир") == expected.split()
