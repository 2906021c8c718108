import re
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

from examples import custom_pipeline
from tests.support.chats import chat_tokenizer
from tests.support.inputs import write_jsonl
from tests.support.jobs import new_pipeline
from tests.support.outputs import ids_of, rows_of
from tests.support.tokenizers import GPT2, reference_ids

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "gpt2_mindrecord",
        "gpt2_bin",
        "bert_qa",
        "t5_dialog",
        "mindspore_lm",
        "chat_sft",
        "packed_trainer",
    ],
)
def test_the_loss_falls(tmp_path, name):
    script = Path(__file__).parents[1] / f"examples/{name}.py"
    line = [sys.executable, script, "--steps", "12", "--folder", tmp_path]
    line += ["--tokenizer", chat_tokenizer("pieces")] if name == "chat_sft" else []
    ended = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-2000:]
    losses = list(map(float, re.findall(r"loss (\S+)", ended.stdout)))
    assert len(losses) == 12
    assert sum(losses[-3:]) < 0.95 * sum(losses[:3])


def test_the_classifier_keeps_what_the_model_labels(tmp_path):
    import transformers

    transformers.set_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 1, "initializer_range": 1.0}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    texts = [f"Review {number} of the film." for number in range(60)]
    results = transformers.pipeline("text-classification", str(tmp_path / "model"))(texts)
    expected = [text for text, one in zip(texts, results, strict=True) if one["label"] == "LABEL_1"]
    assert 0 < len(expected) < len(texts)

    write_jsonl(tmp_path / "reviews.jsonl", [{"text": text} for text in texts])
    line = [sys.executable, Path(__file__).parents[1] / "examples/classifier.py"]
    line += ["--input", "reviews.jsonl", "--model", "model", "--label", "LABEL_1"]
    for headline in ("Done in", "is up to date"):
        ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        assert headline in ended.stdout
        assert f"LABEL_1 in reviews.jsonl {len(expected)}" in ended.stdout
    assert [row["text"] for row in rows_of(tmp_path / "out/classified")] == expected


def test_the_custom_pipeline(tmp_path):
    pages = [{"text": " A  good\npage. ", "score": 0.9}, {"text": "Spam", "score": 0.1}]
    source = write_jsonl(tmp_path / "web.jsonl", [*pages, {"text": "Fine", "score": 1}])
    options = custom_pipeline.Options(str(source), str(tmp_path / "out"), seq_length=7)
    with new_pipeline() as p:
        steps = custom_pipeline.pipeline(p, options) | beam.Map(lambda m: m["counts_by_step"])
        assert_that(steps | beam.Map(lambda s: s["good"]["records_filtered"]), equal_to([1]))
    good, fine = reference_ids(GPT2, ["A good page.", "Fine"])
    assert ids_of(tmp_path / "out") == [[*good, 50256, *fine, 50256, 50256]]

    line = [sys.executable, custom_pipeline.__file__, "--input", source, "--seq_length=7"]
    for headline in ("Done in", "is up to date"):
        ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert headline in ended.stdout
        assert "3 read, 0 rejected, 1 filtered" in ended.stdout
    assert ids_of(tmp_path / "out/custom") == ids_of(tmp_path / "out")
