"""Whatever a tokenizer is made of, the labels of a window decode to the answer."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.small_tokenizers import MAKES, as_saved, post_processors, trained
from trainshards.core.chunk import Chunk, Places
from trainshards.tasks.squad.scoring import candidates_in
from transforms import ConvertSquadFeatures

CONTEXT = (
    "Leiden is where ferry 42 stops ( at İzmir Quay ) on\xa0Sunday , 渡轮 ﬁrst\ncafe\u0301  Zwolle"
)
ANSWERS = ["Leiden", "ferry 42", "42", "İzmir Quay", "渡轮", "ﬁrst", "cafe\u0301", "Zwolle"]
# No token may join a word to what touches it, or no labels could be right.
TEXTS = [
    f"{space}{word}"
    for word in [*CONTEXT.split(), "a", "b", "Where?", "\xa0"]
    for space in ("", " ")
]


def rows_of(tokenizer, mode):
    questions = [
        {"id": text, "question": "Where?", "context": CONTEXT, "answer_text": text}
        | {"answer_start": CONTEXT.index(text)}
        for text in ANSWERS
    ]
    chunk = Chunk(pa.Table.from_pylist(questions), Places.within("in", "line", range(len(ANSWERS))))
    (result,) = ConvertSquadFeatures(tokenizer, mode=mode, max_seq_length=256).work(chunk)
    return result.table.to_pylist()


@pytest.mark.parametrize("model", ["BPE", "WordPiece", "Unigram"])
@pytest.mark.parametrize("make", MAKES)
def test_perfect_logits_give_the_answers(make, model):
    for size in (60, 400):  # words in pieces, and whole
        tokenizer = trained(make, model, TEXTS, size)
        for name, tokenizer.post_processor in post_processors().items():
            saved, found = as_saved(tokenizer), []
            for labels, row in zip(rows_of(saved, "train"), rows_of(saved, "dev"), strict=True):
                logits = np.eye(256)[[labels["start_positions"], labels["end_positions"]]]
                row = {k: np.array(v) if isinstance(v, list) else v for k, v in row.items()}
                found += [one.text for one in candidates_in(row, *logits, 1, 30)]
            assert found == ANSWERS, (size, name)
