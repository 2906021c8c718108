"""The tokens that are flagged by their lengths are those that the library's offsets give."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from tests.support.small_tokenizers import trained
from trainshards.tokenizer.spans import SpanEncoder

WORDS = ["the", " sea", "is", " ", "  ", "\n", "é", "海", "😀", "<s>", "</s>", "<t>"]
RARE = ["▁", "<0x41>", "<unk>"]
REPLACE = normalizers.Replace(" ", "▁")
MAKES = {
    "Llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), REPLACE]), None),
    "Gemma": (REPLACE, pre_tokenizers.Split(" ", "merged_with_previous")),
    **{
        scheme: (None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
        for scheme in ("first", "always", "never")
    },
}


@pytest.mark.parametrize("make", MAKES)
def test_a_bpe_that_writes_spaces_as_marks(make, monkeypatch):
    content = json.loads(trained("llama 2", "BPE", ["the sea is  é\nthe is"], 30).to_str())
    vocabulary = content["model"]["vocab"]
    # The last byte of 😀 is left out, so that it is unknown.
    lacking = [byte for byte in range(256) if byte != 0x80]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + n for n, byte in enumerate(lacking)}
    content["model"] |= {"byte_fallback": True, "fuse_unk": True}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.normalizer, tokenizer.pre_tokenizer = MAKES[make]
    tokenizer.add_tokens([AddedToken("<t>", normalized=False)])
    chance, spans = random.Random(make), SpanEncoder(tokenizer.to_str())
    rows = [
        ["".join(chance.choices(WORDS * 4 + RARE, k=chance.randrange(3))) for _ in range(5)]
        for _ in range(1500)
    ]
    expected = [[part.tolist() for part in spans._by_offsets(row)] for row in rows]
    slow, by_offsets = [], spans._by_offsets
    monkeypatch.setattr(spans, "_by_offsets", lambda row: slow.append(row) or by_offsets(row))
    ids, flags, _ = spans.encode(rows, "auto")
    found = zip(ids.to_arrow().to_pylist(), flags.to_arrow().to_pylist(), strict=True)
    assert list(map(list, found)) == expected
    assert 0 < len(slow) < 0.75 * len(rows)
