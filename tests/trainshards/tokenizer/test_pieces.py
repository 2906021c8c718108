"""Long texts give the ids that they would give whole, in little memory."""

import functools
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import command_line
from tests.support.outputs import manifest_of
from tests.support.small_tokenizers import MAKES, post_processors, trained
from tests.support.tokenizers import BERT, GPT2, T5, reference_ids, resolve_once
from trainshards.tokenizer import encoder as encoder_module
from trainshards.tokenizer import pieces
from trainshards.tokenizer.encoder import Encoder, encoder_for

PARTS = [*"   \n\n\t\r\xa0\u0301\u200b\0.,'é中文。▁1", "the", " of", "'ll", "</s>", "[SEP]", "000"]
RUNS = ["7" * 700, " " * 600, "a" * 901, "\n" * 300, "渡轮" * 300, "\0" * 600]


@functools.cache
def awkward(seed, count=4000):
    random = np.random.default_rng(seed)
    kinds = np.where(random.random(count) < 0.005, 1, 0)
    return "".join(
        parts[random.integers(len(parts))] for parts in ((PARTS, RUNS)[k] for k in kinds)
    )


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (pieces, encoder_module):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 1100)
    monkeypatch.setattr("trainshards.tokenizer.encoder._FAST_BATCH_BYTES", 1100)
    monkeypatch.setattr(pieces, "_STRIDE", 300)


@pytest.mark.parametrize("model", ["BPE", "Unigram"])
@pytest.mark.parametrize("make", MAKES)
def test_cutting_changes_no_id(small_pieces, make, model):
    tokenizer = trained(make, model, [f" {word}" for word in awkward(0).split()], 200)
    tokenizer.post_processor = post_processors()["trimmed"]
    encoder, texts = Encoder(tokenizer.to_str()), ["a", awkward(1), "", "b"]
    rows, _ = encoder.encode(texts, add_special_tokens=True)
    whole = encoder._by_reference(pa.array(texts)).to_arrow().to_pylist()
    assert rows.to_arrow().to_pylist() == [[0, *ids, 1] for ids in whole]
    assert model == "Unigram" or len(list(encoder.cutter.pieces(texts[1]))) > 5


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_nor_with_real_tokenizers(small_pieces, name):
    texts = [awkward(2).replace("</s>", ""), "渡轮在黎明离港，船上有茶" * 900]
    rows, _ = encoder_for(resolve_once(name)).encode(texts, add_special_tokens=True)
    assert rows.to_arrow().to_pylist() == reference_ids(name, texts, add_special_tokens=True)


# The peak of a child counts its parent's memory, so a small process starts the job.
CAPPED = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rejected"), [(T5, [1, 2]), (BERT, [1])])
def test_a_huge_word_is_rejected_and_a_huge_text_takes_little_memory(tmp_path, name, rejected):
    texts = ["a" * 20_000_000, "中文" * 600_000, "the ferry left at dawn " * 1_000_000]
    path, out = write_jsonl(tmp_path / "in.jsonl", [{"text": t} for t in texts]), tmp_path / "out"
    flags = {"tokenizer": name, "max_reject_fraction": 0.9, "direct_num_workers": 1}
    job = command_line("lm_corpus", input=path, output=out, **flags)
    ended = subprocess.run([sys.executable, "-c", CAPPED, *job], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) < 700
    rejects = list(map(json.loads, (out / "rejects.jsonl").read_text().splitlines()))
    assert [reject["position"] for reject in rejects] == rejected
    limit = f"more than {1 if name == T5 else 4} MiB without a place"
    assert all(limit in reject["reason"] for reject in rejects)
    words = len(reference_ids(name, ["the ferry left at dawn"])[0]) * 1_000_000
    eods = len(texts) - len(rejected)
    assert manifest_of(out)["counts"]["tokens_read"] == words + 1_200_000 * (name == BERT) + eods
