"""Our WordPiece for ASCII, against the tokenizers library."""

import itertools
import random
import string

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tests.support.tokenizers import BERT, MULTILINGUAL_BERT, resolve_once
from trainshards.core.arrays import Ragged
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.wordpiece import AsciiWordPiece


def small(pieces, lowercase=True):
    vocabulary = {piece: id for id, piece in enumerate(["[UNK]", *pieces])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=6))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.encode_special_tokens = True
    return tokenizer


def assert_agrees(tokenizer, texts):
    assert AsciiWordPiece.suits(tokenizer)
    (ids, bounds), is_other = AsciiWordPiece(tokenizer).encode(Ragged.from_arrow(pa.array(texts)))
    is_plain = [text.isascii() and text.replace("\n", "").isprintable() for text in texts]
    assert (~is_other).tolist() == is_plain
    assert [ids[start:stop].tolist() for start, stop in itertools.pairwise(bounds)] == [
        tokenizer.encode(text, add_special_tokens=False).ids if plain else []
        for text, plain in zip(texts, is_plain, strict=True)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_small_vocabularies_with_gaps(seed):
    chance = random.Random(seed)

    def text(letters, longest):
        return "".join(chance.choices(letters, k=chance.randint(0, longest)))

    pieces = {chance.choice(["", "##"]) + text("aabbA1.#é", 3) for _ in range(3 * seed)}
    texts = [text("aaaabbbbAB1.#  \n" + "é\t\0" * (n % 9 == 0), 12) for n in range(500)]
    assert_agrees(small(sorted(pieces), lowercase=bool(seed % 2)), texts)


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, MULTILINGUAL_BERT])
def test_real_vocabularies(name):
    tokenizer, chance = encoder_for(resolve_once(name)).reference, random.Random(0)
    pieces = [*sorted(tokenizer.get_vocab())[::3], *string.printable]
    texts = ["".join(chance.choices(pieces, k=3)).replace("##", "", 2) for _ in range(20_000)]
    assert_agrees(tokenizer, [*texts, *pieces, "[MASK] [SEP]x", "a" * 100, "a" * 101, ""])


def test_it_leaves_other_tokenizers_alone():
    with_word, finding, unnormalized = (small(["a"]) for _ in range(3))
    with_word.add_tokens(["covid"])
    finding.encode_special_tokens = False
    unnormalized.normalizer = normalizers.NFC()
    assert not any(map(AsciiWordPiece.suits, (with_word, finding, unnormalized)))
