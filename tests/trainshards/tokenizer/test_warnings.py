"""What would spoil training in silence is refused or said, in every job that tokenizes."""

import json

import pytest
from tokenizers import Tokenizer, models

import trainshards
from beam_jobs.cli.summary import warnings_of
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of
from tests.support.small_tokenizers import post_processors, trained
from tests.support.tokenizers import BERT, GPT2, T5
from trainshards.errors import JobError
from trainshards.tokenizer.encoder import Encoder

pytestmark = pytest.mark.slow
JOBS = ["lm_corpus", "codegeex", "squad", "finetune", "dialog"]
PLAIN, CHINESE = "The ferry stops at Leiden today.", "渡轮 在 黎明 离港"


def converted(folder, job, tokenizer, texts, **flags):
    """Each record has the fields of all the jobs. The answer is the first word."""
    records = [
        {"text": text, "context": text, "completion": "a", "target": "a", "question": "a", "id": n}
        | {"answers": [{"text": text.split()[0], "answer_start": 0}]}
        for n, text in enumerate(texts)
    ]
    path = write_jsonl(folder / "in.jsonl", records)
    return run(job, input=path, output=folder / "out", tokenizer=tokenizer, overwrite=True, **flags)


def notes(result):
    return "\n".join(warnings_of(result.manifest))


@pytest.mark.parametrize("job", JOBS)
def test_unknown_tokens_are_refused_and_markers_are_noted(tmp_path, job):
    assert not notes(converted(tmp_path, job, BERT, [PLAIN]))
    texts = [CHINESE, PLAIN, "So <|im_start|>user", "So <|im_start|>assistant", "So [SEP]"]
    with pytest.raises(JobError, match=r"tokens are \[UNK\].*--max_unknown_fraction 0.02"):
        converted(tmp_path, job, BERT, texts)
    said = notes(converted(tmp_path, job, BERT, texts, max_unknown_fraction=0.9))
    assert "% of the tokens are [UNK]" in said
    assert "such as <|im_start|>, [SEP], are in 3 texts." in said
    assert ("--special_tokens" in said) == (job in ("lm_corpus", "codegeex"))
    assert ("20% of the answers hold [UNK]" in said) == (job == "squad")


def test_the_share_is_that_of_the_whole_run(tmp_path):
    bad = write_jsonl(tmp_path / "a.jsonl", [{"text": "🦑 🦑 🦑 a"}])
    good = write_jsonl(tmp_path / "b.jsonl", [{"text": "a " * 996}])
    assert not notes(run("lm_corpus", input=[bad, good], tokenizer=BERT, output=tmp_path / "both"))
    flags = {"input": bad, "tokenizer": BERT, "output": tmp_path / "alone"}
    run("lm_corpus", max_unknown_fraction=0.75, **flags)
    with pytest.raises(JobError, match=r"75\.0% of the tokens"):  # although it is up to date
        run("lm_corpus", **flags)


@pytest.mark.parametrize("job", ["lm_corpus", "finetune"])
def test_one_unknown_token_for_much_text_is_refused(tmp_path, job):
    with pytest.raises(JobError, match=r"^[\d.]+% of the text, judged by a sample, is unknown"):
        converted(tmp_path, job, T5, [f"{PLAIN * 30} {'自然语言处理' * 300} {PLAIN}"])
    assert not notes(converted(tmp_path, job, T5, [PLAIN * 30]))


def test_so_is_text_that_a_tokenizer_drops():
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    assert Encoder(tokenizer.to_str()).share_lost(["aa", "aaмирмиаа"]) == pytest.approx(7 / 11)


def test_an_end_of_text_is_no_unknown_token(tmp_path):
    assert not notes(converted(tmp_path, "lm_corpus", GPT2, [CHINESE], append_eod=True))


@pytest.mark.parametrize("job", ["lm_corpus", "squad", "dialog"])
def test_dropout_is_turned_off(tmp_path_factory, tmp_path, job):
    tokenizer = trained("bytes", "BPE", [PLAIN], 100)
    tokenizer.post_processor = post_processors()["template"]
    expected = tokenizer.encode(PLAIN, add_special_tokens=False).ids
    folder = tmp_path_factory.getbasetemp() / "dropout"
    folder.mkdir(exist_ok=True)
    tokenizer.model.dropout = 0.9
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"cls_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    config = roles | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    result = converted(tmp_path, job, folder, [PLAIN])
    assert str(expected[1:])[1:-1] in str(ids_of(result.output)[0])
    assert any("dropout of 0.9 is turned off" in said for said in result.manifest["notices"])
    assert not Tokenizer.from_file(str(result.output / "tokenizer/tokenizer.json")).model.dropout


@pytest.mark.parametrize("job", JOBS)
def test_every_job_rejects_a_word_beyond_the_limit(tmp_path, job):
    result = converted(tmp_path, job, BERT, ["a" * 5_000_000, PLAIN], max_reject_fraction=0.5)
    assert result.manifest["counts"]["rows_written"] == 1
    assert "4 MiB" in (result.output / "rejects.jsonl").read_text()


def test_copies_of_a_context_are_bounded(tmp_path, monkeypatch):
    from trainshards.tasks.squad import features

    texts = [PLAIN * n for n in (40, 400, 41, 42, 43)]
    flags = {"mode": "dev", "max_reject_fraction": 0.5}
    whole = converted(tmp_path, "squad", BERT, [texts[0], *texts[2:]], **flags)
    expected = trainshards.open(whole.output, "dev")[:]["input_ids"].tolist()
    monkeypatch.setattr(features, "_MOST_BYTES_COPIED", 5000)
    result = converted(tmp_path, "squad", BERT, texts, **flags)
    assert trainshards.open(result.output, "dev")[:]["input_ids"].tolist() == expected
    assert "a copy of the context" in (result.output / "rejects.jsonl").read_text()
