"""Markers are counted for each text, although neighbouring texts are searched as one."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.support.tokenizers import GPT2, resolve_once
from trainshards.core.chunk import Chunk, Places
from trainshards.ops.text_checks import TEXTS_WITH, count_markers
from trainshards.tokenizer.encoder import encoder_for


@pytest.mark.parametrize("count", [0, 1, 50, 9000])
def test_a_marker_counts_only_within_one_text(count):
    chance = random.Random(count)
    texts = [chance.choice(["plain é", "", None]) for _ in range(count)]
    for some in (["[INST]"], ["a [IN", "ST]"], ["<|im_end|> [INST]"], ["<|endoftext|>"]):
        for place in chance.sample(range(count), min(count, 2)):
            texts[place:place] = some
    texts += ["[INST]"] * (count > 0)
    column = pa.chunked_array([texts[:7], texts[7:]], pa.string())
    chunk = Chunk(pa.table({"text": column}), Places.within("a", "line", range(len(texts))))
    firsts = (text.split()[0] for text in texts if text and text[0] in "<[")
    expected = Counter(TEXTS_WITH + marker for marker in firsts)
    assert count_markers(chunk, encoder_for(resolve_once(GPT2)), column).counts == expected
