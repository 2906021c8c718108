"""A SentencePiece model gives the ids of the sentencepiece library."""

import base64
import functools
import io
import json
import random
import unicodedata
from pathlib import Path

import pytest
import sentencepiece

from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of
from trainshards import sink
from trainshards.errors import JobError
from trainshards.tokenizer import loading, resolver, sentencepiece_model
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

pytestmark = pytest.mark.slow
CODE = [path.read_text() for path in sorted(Path(sink.__file__).parent.glob("*.py"))[:12]]
PARTS = [*" \n\t\r=-ab.▁中é\u0301\xa0🦑", "  ", "    ", "def", "<s>", "</s>", "<sep>", "<0x41>"]
TEXTS = [
    *("def one():\n    return 1", "  北京是中国的首都。ｶﾞ ", "a\r\n\r\n\tb" + " " * 37 + "c"),
    *(unicodedata.normalize("NFD", "Tiếng Việt 한국어"), "=" * 99, *CODE),
    *("".join(random.Random(seed).choices(PARTS, k=seed % 20)) for seed in range(500)),
]
LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
SYMBOLS = {"user_defined_symbols": ["\n", "<sep>", "▁▁", "def"], "control_symbols": ["<turn>"]}
SETTINGS = {
    "usual": {},
    "llama": LLAMA,
    "gemma": LLAMA | SYMBOLS | {"add_dummy_prefix": False, "pad_id": 0, "unk_id": 3},
    "t5": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    "symbols": SYMBOLS,
    "folded": {"normalization_rule_name": "nmt_nfkc_cf", "remove_extra_whitespaces": False},
    "suffix": {"treat_whitespace_as_suffix": True},
}


@functools.cache
def trained(kind, settings):
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*"\n".join(CODE).splitlines(), *["北京是中国的首都。"] * 50]),
        model_writer=content,
        model_type=kind,
        vocab_size=700,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **SETTINGS[settings],
    )
    return content.getvalue()


def judge(kind, settings):
    return sentencepiece.SentencePieceProcessor(model_proto=trained(kind, settings))


def model_in(folder, kind, settings, name="tokenizer.model", **config):
    (folder := folder / "model").mkdir(exist_ok=True)
    (folder / name).write_bytes(trained(kind, settings))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / name


@pytest.fixture
def resolve(tmp_path_factory):
    """As the resolver does, without the seconds that its process takes to start."""

    def resolve(path, fim=False):
        folder = tmp_path_factory.mktemp("saved")
        facts = resolver.resolve(str(folder), str(path), False, [], False, False, fim)
        return SavedTokenizer.in_folder(folder, facts)

    return resolve


def encoded(tokenizer, texts, mid_text=False, **options):
    rows, _ = encoder_for(tokenizer, mid_text=mid_text).encode(texts, **options)
    return rows.to_arrow().to_pylist()


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_ids_equal_the_librarys(tmp_path, resolve, kind, settings):
    tokenizer, own = resolve(model_in(tmp_path, kind, settings)), judge(kind, settings)
    assert encoded(tokenizer, TEXTS) == own.encode(TEXTS)
    ids = {"bos": own.bos_id(), "eos": own.eos_id(), "unk": own.unk_id(), "pad": own.pad_id()}
    assert {role: tokenizer.facts["ids"][role] for role in ids} == {
        role: None if id < 0 else id for role, id in ids.items()
    }
    assert tokenizer.facts["vocab_size"] == own.vocab_size()
    before = [own.bos_id()] * (kind == "bpe" and settings in ("llama", "gemma"))
    after = [own.eos_id()] * (settings == "t5")
    assert encoded(tokenizer, ["a"], add_special_tokens=True) == [before + own.encode("a") + after]
    own.override_normalizer_spec(add_dummy_prefix=False)
    assert encoded(tokenizer, TEXTS[:3], mid_text=True) == own.encode(TEXTS[:3])


@pytest.mark.parametrize("name", ["spiece.model", "sentencepiece.bpe.model", "tokenizer.model.v3"])
def test_the_name_does_not_matter(tmp_path, resolve, name):
    path = model_in(tmp_path, "bpe", "llama", name)
    for source in (path, path.parent):
        assert encoded(resolve(source), TEXTS) == judge("bpe", "llama").encode(TEXTS)


def test_runs_of_spaces_that_share_a_score(tmp_path, resolve):
    """As in Llama's own model."""
    model = sentencepiece_model.parsed(trained("bpe", "llama"))
    runs = {"▁" * length for length in range(2, 17)}
    for piece in sorted(runs - {piece.piece for piece in model.pieces}):
        model.pieces.add(piece=piece)
    for piece in model.pieces:
        piece.score = -1e9 if piece.piece in runs else piece.score
    (path := tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    texts = [f"a{' ' * length}{end}" for length in range(70) for end in ("", "b", "\n")]
    assert encoded(resolve(path), texts) == sentencepiece.SentencePieceProcessor(str(path)).encode(
        texts
    )


@pytest.mark.parametrize(("kind", "backend"), [("bpe", "gigatoken"), ("unigram", "sentencepiece")])
def test_a_job_and_its_saved_tokenizer(tmp_path, resolve, kind, backend):
    texts, own = [text for text in TEXTS if text], judge(kind, "llama")
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts if text.strip()])
    model = model_in(tmp_path, kind, "llama")
    result = run("lm_corpus", input=path, output=tmp_path / "out", tokenizer=model)
    rows = [[id for id in row if not own.is_control(id)] for row in ids_of(result.output)]
    assert rows == own.encode([text for text in texts if text.strip()])
    assert result.manifest["tokenizer_backends"] == [backend]
    again = resolve(result.output / "tokenizer")
    assert encoded(again, TEXTS) == own.encode(TEXTS)
    assert again.facts["ids"] == result.manifest["tokenizer"]["ids"]


@pytest.mark.parametrize(
    ("kind", "settings", "config", "around"),
    [
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer"}, ([1], [])),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}, ([1], [])),
        ("unigram", "usual", {"tokenizer_class": "LlamaTokenizerFast"}, ([1], [])),
        ("bpe", "gemma", {"tokenizer_class": "GemmaTokenizer", "add_eos_token": True}, ([1], [2])),
        ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, ([], [])),
        ("unigram", "usual", {"add_bos_token": True}, ([1], [])),
    ],
)
def test_a_config_beside_the_model(tmp_path, resolve, kind, settings, config, around):
    own = judge(kind, settings)
    added = {str(own.vocab_size()): {"content": "<|end|>", "special": True}}
    more = {"added_tokens_decoder": added, "pad_token": "<|end|>", "chat_template": "{{ 1 }}"}
    tokenizer = resolve(model_in(tmp_path, kind, settings, **config, **more).parent)
    expected = [around[0] + ids + around[1] for ids in own.encode([*TEXTS, "<|end|>"])]
    assert encoded(tokenizer, [*TEXTS, "<|end|>"], add_special_tokens=True) == expected
    assert tokenizer.facts["ids"]["pad"] == own.vocab_size()
    assert tokenizer.text_of("chat_template.jinja") == "{{ 1 }}"


@pytest.mark.parametrize("legacy", [False, True])
def test_a_chat_gets_the_spaces_that_its_config_asks_for(tmp_path, resolve, legacy):
    path = model_in(tmp_path, "bpe", "llama", tokenizer_class="LlamaTokenizer", legacy=legacy)
    reference = encoder_for(resolve(path.parent), finds_special=True).reference
    tokens = reference.encode("a</s>b", add_special_tokens=False).tokens
    assert "".join(tokens) == ("▁a</s>▁b" if legacy else "▁a</s>b")


def test_a_symbol_that_is_made_special_stays_text(tmp_path, resolve):
    tokenizer = resolve(model_in(tmp_path, "bpe", "gemma", sep_token="<sep>"))
    [ids], own = encoded(tokenizer, ["a<sep>b"]), judge("bpe", "gemma")
    assert (own.piece_to_id("<sep>") in ids, own.decode(ids)) == (False, "a<sep>b")


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("wanted", [None, False, True])
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer", "TokenizersBackend", None])
def test_the_bos_of_a_tokenizer_json(tmp_path, resolve, kind, wanted, has_template):
    from tokenizers import processors

    backend = sentencepiece_model.converted(sentencepiece_model.parsed(trained("bpe", "llama")))
    if has_template:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": kind, "add_bos_token": wanted, "bos_token": "<s>"}
    given = {key: value for key, value in config.items() if value is not None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(given))
    usual = has_template or kind in ("LlamaTokenizer", "GemmaTokenizer")
    expected = [[1] * (usual if wanted is None else wanted)]
    tokenizer = resolve(tmp_path)
    assert encoded(tokenizer, [""], add_special_tokens=True) == expected
    tokenizer.save(tmp_path / "saved", tmp_path)
    assert encoded(resolve(tmp_path / "saved"), [""], add_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("word", {}, "model of whole words"),
        ("bpe", {"tokenizer_class": "T5Tokenizer"}, "for Unigram models.*of the type BPE"),
        ("bpe", {"added_tokens_decoder": {"0": {"content": "<s>"}}}, "gives <s> the id 0"),
    ],
)
def test_what_would_give_other_ids_is_refused(tmp_path, kind, config, message):
    with pytest.raises(ValueError, match=message):
        loading.load(str(model_in(tmp_path, kind, "usual", **config).parent))


def test_so_are_two_models_and_a_conversion_that_differs(tmp_path, monkeypatch):
    path = model_in(tmp_path, "bpe", "llama")
    model_in(tmp_path, "bpe", "usual", "other.model")
    with pytest.raises(ValueError, match=r"Name one of other\.model, tokenizer\.model"):
        loading.load(str(path.parent))
    merges = sentencepiece_model._merges
    monkeypatch.setattr(sentencepiece_model, "_merges", lambda model: merges(model)[::-1])
    with pytest.raises(ValueError, match="gives this SentencePiece model's ids"):
        loading.load(str(path))


def test_tiktokens_files_are_named_for_what_they_are(tmp_path):
    ranks = "".join(f"{base64.b64encode(bytes([id])).decode()} {id}\n" for id in range(256))
    for name in ("tokenizer.model", "cl100k_base.tiktoken"):
        (folder := tmp_path / name[:2]).mkdir()
        (folder / name).write_text(ranks)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
        for source in (folder, folder / name):
            with pytest.raises(ValueError, match="tiktoken's format"):
                loading.load(str(source))
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    with pytest.raises(JobError, match=r"tiktoken's format.*same model's tokenizer\.json"):
        run("lm_corpus", input=path, output=tmp_path / "out", tokenizer=folder / name)
