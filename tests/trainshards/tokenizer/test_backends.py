"""Each fast path, against the tokenizers library."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import regex
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support import small_tokenizers
from tests.support.tokenizers import BERT, GPT2, MULTILINGUAL_BERT, T5, XLM_R, resolve_once
from tests.trainshards.kernels.cases import random_tokenizer
from trainshards.core.arrays import Ragged
from trainshards.core.errors import JobError
from trainshards.core.notices import backends_in
from trainshards.kernels import words
from trainshards.tokenizer import backends
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.word_models import joins_neighbours, word_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = [path.read_text() for path in sorted(Path("trainshards/sink").rglob("*.py"))]
# Marks that combine or swap places, jamo, what vanishes, and what becomes several characters.
ODD = [
    *"ae  \n\0\xa0▁中，ｶﾞか\u3099ﬁ´İΣ가ㄱㅏㄳ\u1100\u1161\u11a8😀\u200d\ufe0f\U0001f3fb",
    *"\u0301\u0323\U0001d165\U0001d16d\u0b47\u0b3eا\u0653\u0600\u0e33",
    "\r\n",
]


def assert_agrees(definition, texts, name):
    """On every text, and not only on the sample that the encoder checks."""
    encoder = Encoder(definition)
    backend, _ = encoder._best_backend
    assert backend.name == name
    expected = encoder.encode(texts, backend="tokenizers")[0]
    for most in (0, len(texts)):  # gigatoken gets a batch, and then single texts
        with mock.patch.object(backends, "_MOST_ONE_BY_ONE", most):
            found = encoder._encode_fast(backend, pa.array(texts, pa.large_string()), used=set())
        assert found.to_arrow().to_pylist() == expected.to_arrow().to_pylist()


def wordpiece(pieces, lowercase=True):
    vocabulary = {piece: id for id, piece in enumerate(["[UNK]", *pieces])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=6))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.encode_special_tokens = True
    return tokenizer


def text_of(chance, letters, longest):
    return "".join(chance.choices(letters, k=chance.randint(0, longest)))


@pytest.mark.parametrize("seed", range(20))
def test_wordpiece_with_gaps_in_its_vocabulary(seed):
    chance = random.Random(seed)
    pieces = {chance.choice(["", "##"]) + text_of(chance, "aabA1.#é中", 3) for _ in range(3 * seed)}
    letters = "aaaabbbbAB1.#  \n\t\r"
    texts = [text_of(chance, letters + "é\0中，\u0301İ" * (n % 3 == 0), 12) for n in range(500)]
    assert_agrees(wordpiece(sorted(pieces), bool(seed % 2)).to_str(), texts, "compiled words")


@pytest.mark.parametrize("seed", range(20))
def test_unigram_with_ties_and_unknown_characters(seed):
    chance = random.Random(seed)
    pieces = {chance.choice(["", "▁"]) + text_of(chance, "aab.é😀", 3) for _ in range(3 * seed + 1)}
    scored = [(piece, -chance.choice([0.1, 0.2, 0.3, 7.7])) for piece in sorted(pieces) if piece]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), ("<s>", 0.0), *scored], 0))
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    letters = [*"aaaabb.xy \n\t", "<s>"]
    texts = [text_of(chance, letters + [*"é▁中😀文\u3000"] * (n % 3 == 0), 30) for n in range(500)]
    assert_agrees(tokenizer.to_str(), [*texts, "a" * 510, "a" * 511], "compiled words")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "compiled words") for name in (BERT, MULTILINGUAL_BERT, T5, XLM_R)),
        *((name, "gigatoken") for name in (GPT2, SMOL)),
    ],
)
def test_real_vocabularies(name, backend):
    definition, chance = resolve_once(name).definition(), random.Random(0)
    pieces = [*sorted(Tokenizer.from_str(definition).get_vocab())[::7], *string.printable * 30]
    texts = ["".join(chance.choices(pieces, k=4)).replace("##", "", 2) for _ in range(10_000)]
    runs = [character * length for character in "-=.a0 " for length in range(1, 130)]
    special = ["[MASK] [SEP]x", "a</s>b <unk>", "<|endoftext|><|im_end|>", "\x04 \x7f", ""]
    mixed = ["".join(chance.choices(ODD, k=6)) for _ in range(2000)]
    assert_agrees(definition, [*texts, *runs, *special, *mixed, *CODE], backend)


@pytest.mark.parametrize("name", ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "BertNormalizer"])
def test_characters_that_depend_on_their_neighbours(name):
    """Each normalized character is a piece, so that a wrong one or a wrong order shows."""
    chance = random.Random(name)
    texts = ["".join(chance.choices(ODD, k=chance.randrange(6))) for _ in range(2000)]
    normalizer = normalizers.Sequence([getattr(normalizers, name)(), normalizers.NFC()])
    known = sorted(set("".join(map(normalizer.normalize_str, texts))))
    tokenizer = wordpiece([prefix + one for one in known for prefix in ("", "##")])
    tokenizer.normalizer = normalizer
    assert_agrees(tokenizer.to_str(), texts, "compiled words")


def test_all_that_joins_a_grapheme_is_left_to_the_normalizer():
    everything = "".join(map(chr, range(0x20000)))
    kinds = ("Extend", "ZWJ", "SpacingMark", "Prepend", "Regional_Indicator", "L", "V", "T")
    joining = regex.findall("|".join(rf"\p{{GCB={kind}}}" for kind in kinds), everything)
    assert len(joining) > 2000 and all(map(joins_neighbours, joining))
    assert not any(map(joins_neighbours, "aé 中，がカ한عก😀"))


def test_a_full_cache_of_words_starts_again(monkeypatch):
    monkeypatch.setattr(words, "_CACHE_SIZE", 400)
    chance = random.Random(0)
    texts = [text_of(chance, "ab中 ", 30) for _ in range(300)]
    assert_agrees(wordpiece(["a", "b", "ab", "##a", "##b", "中"]).to_str(), texts, "compiled words")


def test_one_unigram_model_keeps_special_tokens_from_text():
    pieces = [("<unk>", 0.0), ("<s>", 0.0), *((one, -1.0) for one in "<s>")]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.add_special_tokens(["<unk>", "<s>", "<new>"])
    encoder = Encoder(tokenizer.to_str())
    assert encoder.encode_one("<s>x").ids == [2, 3, 4, encoder.unknown_id] == [2, 3, 4, 0]
    assert list(map(encoder.reference.token_to_id, ["<s>", "<new>"])) == [1, 5]
    assert encoder.reference.decode([1, 3, 5], skip_special_tokens=False) == "<s> s <new>"
    assert Encoder(tokenizer.to_str(), finds_special=True).encode_one("<s>").ids == [1]


@pytest.mark.parametrize("make", ["llama 2", "metaspace first", "bytes after a regex"])
def test_trained_bpe(make):
    """The first two are SentencePiece's, as Llama 2's old and new files spell it."""
    content = json.loads(small_tokenizers.trained(make, "BPE", CODE[:6], 600).to_str())
    if not make.startswith("bytes"):
        vocabulary = content["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        content["model"] |= {"byte_fallback": True, "fuse_unk": True}
    chance, definition = random.Random(0), json.dumps(content)
    texts = [
        text_of(chance, [*" \n\tab▁é中🙂", "  ", "the", "</s>", "<0x41>"], 20) for _ in range(2000)
    ]
    (name,) = backends_in(Encoder(definition).encode(CODE)[1])
    assert name in ("gigatoken", "fastokens")
    assert_agrees(definition, [*texts, *CODE], name)


def test_a_text_that_spells_the_token_of_a_byte():
    content = json.loads(small_tokenizers.trained("llama 2", "BPE", ["a b <0x1>"], 12).to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    content["model"] |= {"byte_fallback": True, "fuse_unk": True}
    encoder, texts = Encoder(json.dumps(content)), ["a", "<0x41>", "b<0x0A>"]
    fast, exact = (encoder.encode(texts, backend=one)[0] for one in ("fastokens", "tokenizers"))
    assert fast.to_arrow() == exact.to_arrow()


def test_other_tokenizers_get_no_compiled_model():
    added = [[AddedToken("covid", single_word=True)], ["a b"], ["Ab", "aB"], ["\0"], []]
    others = [wordpiece(["a"]) for _ in added]
    for tokenizer, tokens in zip(others, added, strict=True):
        tokenizer.add_tokens(tokens)
    others[-1].normalizer = normalizers.Replace("ab", "c")
    assert not any(map(word_model, others))
    assert word_model(wordpiece(["a"]))


@pytest.mark.parametrize("seed", range(30))
def test_added_tokens_are_found_in_the_text_and_in_its_normal_form(seed):
    chance, letters = random.Random(seed), "aabA.é中中文豈ﬁ▁"
    tokenizer = random_tokenizer(chance)
    normal = {
        tokenizer.normalizer.normalize_str(one): one
        for one in (text_of(chance, letters, 3) for _ in range(5))
        if one
    }
    tokenizer.add_tokens(
        [AddedToken(one, special=chance.random() < 0.2, normalized=True) for one in normal.values()]
    )
    bare = {text_of(chance, letters + " ", 3) for _ in range(seed % 4)} - {"", *normal.values()}
    tokenizer.add_tokens(
        [AddedToken(one, special=chance.random() < 0.3, normalized=False) for one in sorted(bare)]
    )
    tokenizer.encode_special_tokens = bool(seed % 3)
    parts = [*letters, *"  \n\0\u0301", *normal.values(), *sorted(bare)]
    texts = [text_of(chance, parts, 9) for _ in range(400)]
    found = words.encode(Ragged.from_arrow(pa.array(texts)), word_model(tokenizer))
    assert found.to_arrow().to_pylist() == [one.ids for one in tokenizer.encode_batch(texts)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, T5])
def test_real_vocabularies_with_added_tokens(name):
    tokenizer, chance = Tokenizer.from_str(resolve_once(name).definition()), random.Random(0)
    added = ["covid", "新冠", "Café", "SEP", AddedToken("<think>", normalized=False)]
    tokenizer.add_tokens(added)
    parts = [*ODD, *map(str, added), "COVID", "cafe\u0301", "新", "冠", "[SEP]", "</s>", "think"]
    texts = [text_of(chance, parts, 8) for _ in range(3000)]
    assert_agrees(tokenizer.to_str(), texts, "compiled words")


@pytest.mark.slow
def test_gigatokens_cache_is_dropped_when_it_has_grown(monkeypatch):
    monkeypatch.setattr(backends, "_MOST_GROWTH_BYTES", 2**23)
    backend, chance = backends.Gigatoken(resolve_once(GPT2).definition(), False), random.Random(0)
    expected, first = backend.encode(pa.array(CODE)).values.tolist(), backend._tokenizer
    for _ in range(100):
        new = ("".join(chance.choices(string.ascii_lowercase, k=20)) for _ in range(20_000))
        backend.encode(pa.array([" ".join(new)]))
        if backend._tokenizer is not first:
            break
    assert backend._tokenizer is not first
    assert backend.encode(pa.array(CODE)).values.tolist() == expected


def assert_right_and_named(definition, text, names):
    """The text lies where the encoder's sample does not look."""
    texts = ["plain", text, *["plain"] * 30]
    rows, notices = Encoder(definition).encode(texts)
    expected = Tokenizer.from_str(definition).encode(text, add_special_tokens=False).ids
    assert rows.views([1])[0].tolist() == expected
    assert names is None or backends_in(notices) == names


@pytest.mark.parametrize(
    ("added", "text"),
    [
        ([AddedToken("covid", single_word=True)], "covid19 and covidiots"),
        ([AddedToken("<tool>", rstrip=True), AddedToken("\n\n")], "<tool>\n\n😀"),
    ],
)
def test_the_flags_of_added_tokens_are_obeyed(added, text):
    tokenizer = Tokenizer.from_str(resolve_once(GPT2).definition())
    tokenizer.add_tokens(added)
    assert_right_and_named(tokenizer.to_str(), text, None)


def test_sentencepiece_bpe_that_ignores_merges():
    content = json.loads(small_tokenizers.trained("llama 2", "BPE", CODE[:6], 600).to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    vocabulary["▁zzqq"] = len(vocabulary)
    content["model"] |= {"byte_fallback": True, "fuse_unk": True, "ignore_merges": True}
    assert_right_and_named(json.dumps(content), "zzqq", None)


@pytest.mark.parametrize("letter", ["\u088f", "\U00033479"])
def test_the_newest_letters_go_to_tokenizers_which_is_then_named(letter):
    definition = resolve_once(GPT2).definition()
    assert_right_and_named(definition, f"{letter}'s", ["gigatoken", "tokenizers"])
    assert_right_and_named(definition, "é中😀's", ["gigatoken"])


def test_a_replacement_across_words():
    tokenizer = wordpiece(["of", "the", "x", "plain"])
    tokenizer.normalizer = normalizers.Replace(Regex("of the"), "x")
    assert_right_and_named(tokenizer.to_str(), "of the", ["tokenizers"])


def test_threads_wait_for_the_one_that_loads():
    encoder = Encoder(resolve_once(GPT2).definition())
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: encoder.encode(["a b"], backend="gigatoken")[0], range(4))
    assert [rows.values.tolist() for rows in found] == [[64, 275]] * 4


def test_a_library_that_takes_no_text_gives_way_to_the_next(monkeypatch):
    monkeypatch.setattr(backends.Gigatoken, "encode", lambda *_: 1 / 0)
    assert_right_and_named(resolve_once(GPT2).definition(), "a b", ["fastokens"])


def test_a_frame_that_repeats_the_text_is_refused():
    tokenizer = wordpiece(["a"])
    tokenizer.post_processor = processors.TemplateProcessing("$A [UNK] $A", None, [("[UNK]", 0)])
    with pytest.raises(JobError, match="hold the text exactly once"):
        Encoder(tokenizer.to_str()).encode(["a"], add_special_tokens=True)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_gigatoken_takes_many_short_texts(name):
    chance = random.Random(0)
    letters = [*"ab  \n\t'1é中😀", "<|endoftext|>", "'s"]
    texts = [text_of(chance, letters, 9) for _ in range(3000)]
    assert_agrees(resolve_once(name).definition(), texts, "gigatoken")


def test_a_batch_that_differs_from_its_single_texts_is_not_used():
    encoder = Encoder(resolve_once(GPT2).definition())
    backend = encoder._loaded("gigatoken")
    real = backend._tokenizer
    backend._tokenizer = mock.Mock(encode=real.encode)
    backend._tokenizer.encode_batch = lambda *given, **named: real.encode_batch(*given, **named) + 1
    assert encoder.encode(["hello"] * 3000)[0].values.tolist() == [31373] * 3000


def test_a_new_character_is_found_beside_known_neighbours():
    backend = backends.Gigatoken(resolve_once(GPT2).definition(), False)
    texts = ["a\u0377 中\ud7a3\ue000", "a\u0377\u0378", "", "\U0010ffff", "\u0377", "b"]
    assert np.flatnonzero(backend.declines(pa.array(texts))).tolist() == [1, 3]
    assert not backend.declines(pa.array(texts[4:])).any()


@pytest.mark.parametrize("seed", range(8))
def test_a_new_character_is_found_anywhere_among_pages_of_ascii(seed):
    backend, chance = (
        backends.Gigatoken(resolve_once(GPT2).definition(), False),
        random.Random(seed),
    )
    # The first character lies across two pages, and the last one after the last whole page.
    texts = [
        "a" * 4095,
        "\U0010ffff",
        *(letter * 999 for letter in "é" + "a" * 59),
        "\u0378",
    ]
    texts.insert(place := chance.randrange(2, 60), "\u0378")
    found = np.flatnonzero(backend.declines(pa.array(["b" * seed, *texts])[1:]))
    assert found.tolist() == [1, place, len(texts) - 1]


def test_texts_with_new_characters_leave_the_others_in_one_batch(monkeypatch):
    definition, chance = resolve_once(GPT2).definition(), random.Random(0)
    texts = [text_of(chance, [*"ab 1é中" * 20, "\U0001fae9", "\uffff"], 9) for _ in range(500)]
    encoder, calls, encode = Encoder(definition), [], backends.Gigatoken.encode
    encoder.preload("gigatoken")
    monkeypatch.setattr(backends.Gigatoken, "encode", lambda *a: calls.append(1) or encode(*a))
    rows, notices = encoder.encode(texts, backend="gigatoken")
    expected = Tokenizer.from_str(definition).encode_batch(texts)
    assert rows.to_arrow().to_pylist() == [one.ids for one in expected]
    assert len(calls) == 1 and sorted(backends_in(notices)) == ["gigatoken", "tokenizers"]
