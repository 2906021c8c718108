"""--where and --fasttext in whole jobs."""

import json
import random
import sys
from unittest import mock

import fasttext
import pytest

from tests.support.chats import chat_tokenizer, template_file
from tests.support.fasttext_models import write_model
from tests.support.jobs import new_pipeline, run, written
from tests.support.outputs import manifest_of, rejects_of, rows_of, shard_paths
from tests.support.servers import upload
from tests.support.tokenizers import GPT2
from tests.trainshards.cleaning.test_where import written as records_file
from trainshards.cleaning import classifier
from trainshards.errors import JobError, UsageError
from transforms import (
    ClassifyWithFastText,
    FilterWhere,
    MapRows,
    ReadDocuments,
    ReadRecords,
    ReadShards,
    SelectColumns,
    Tokenize,
    WriteToShards,
)

LANGUAGES = {"en": ["the", "cat"], "de": ["die", "Katze"], "zh-cn": ["猫"]}
TEXTS = ["the cat", "die\nKatze", "the cat die", "猫", "unknown"]


def dropped_of(folder):
    return [json.loads(line) for line in (folder / "dropped.jsonl").read_text().splitlines()]


def lines_of(folder):
    return [json.loads(line) for line in shard_paths(folder)[0].read_text().splitlines()]


def corpus(count=200):
    chance = random.Random(0)
    return [
        {"text": f"word {n} " * chance.randint(1, 9), "score": n % 5, "url": f"u{n}"}
        for n in range(count)
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_the_shards_are_those_of_an_input_without_the_dropped_records(tmp_path, kind):
    (tmp_path / "few").mkdir()
    few = records_file(tmp_path / "few", [one for one in corpus() if one["score"] >= 2], kind)
    flags = {"tokenizer": GPT2, "fit": "pack", "seq_length": 32, "validation_fraction": 0.3}
    flags |= {"format": "parquet"}
    run("lm_corpus", input=few, output=tmp_path / "plain", **flags)
    every, output = records_file(tmp_path, corpus(), kind), tmp_path / "out"
    run("lm_corpus", input=every, output=output, where="score >= 2 and url like 'u%'", **flags)
    for split in ("train", "validation"):
        assert rows_of(output, split=split) == rows_of(tmp_path / "plain", split=split)
    dropped = dropped_of(output)
    assert len(dropped) == manifest_of(output)["counts"]["records_filtered"] == 80
    assert {(one["step"], one["rule"], str(one["value"])) for one in dropped} == {
        ("where", "score >= 2", "0"),
        ("where", "score >= 2", "1"),
    }


def test_a_record_without_the_field_is_rejected_and_counts_towards_the_limit(tmp_path):
    path = records_file(tmp_path, [*corpus(20), {"text": "x", "url": "u"}])
    flags = {"input": path, "output": tmp_path / "out", "where": "score > 0"}
    with pytest.raises(JobError, match="the record has no field 'score'"):
        run("clean", **flags)
    run("clean", **flags, max_reject_fraction=0.1)
    assert [one["position"] for one in rejects_of(tmp_path / "out")] == [21]
    assert manifest_of(tmp_path / "out")["counts_by_step"]["where"]["records_rejected"] == 1
    assert lines_of(tmp_path / "out") == [one for one in corpus(20) if one["score"]]


def test_verdicts_hold_in_both_passes_of_deduplication(tmp_path, flags):
    texts = [("the cat", None), ("the cat", 1), ("the cat", 4), ("the cat", 5), ("die Katze", 4)]
    path = records_file(tmp_path, [{"text": text, "n": n} for text, n in [*texts, ("the", 4)]])
    flags |= {"input": path, "dedup": "exact", "max_reject_fraction": 0.2}
    run("clean", **flags, where="n > 3 and lang.en > 0.5")
    output = flags["output"]
    assert [(one["n"], one["lang"]) for one in lines_of(output)] == [(4, "en")] * 2
    assert [one["position"] for one in rejects_of(output)] == [1]
    steps = [(one["position"], one["step"]) for one in dropped_of(output)]
    assert steps == [(2, "where"), (4, "dedup"), (5, "where")]


def test_a_repeated_flag_asks_for_both_and_keep_writes_the_field(tmp_path):
    flags = {"input": records_file(tmp_path, corpus(10)), "output": tmp_path / "out"}
    flags |= {"tokenizer": GPT2, "format": "parquet", "keep": "score"}
    run("lm_corpus", **flags, where=["score = 0 or score > 1", "--where", "score < 4"])
    assert [row["score"] for row in rows_of(tmp_path / "out")] == [0, 2, 3] * 2


def test_in_a_conversation_a_field_that_the_condition_reads_is_used(tmp_path):
    def record(question, verdict, turns=1):
        pair = [{"role": "user", "content": question}, {"role": "assistant", "content": "A"}]
        return {"messages": pair * turns, "review": {"verdict": verdict}}

    records = [record("the cat", "the answer is good"), record("the cat", "bad answer, this")]
    records += [record("the cat", "the answer is good", 2), record("the", "good one")] * 2
    model = write_model(tmp_path / "lang.bin", LANGUAGES)
    flags = {"input": records_file(tmp_path, records), "output": tmp_path / "out"}
    flags |= {"tokenizer": chat_tokenizer(), "chat_template": template_file("full")}
    with pytest.raises(JobError, match="review"):
        run("chat", **flags)
    where = "'good' in review.verdict and (len(messages) > 2 or text ~ 'cat') and lang = 'en'"
    run("chat", **flags, where=where, fasttext=model, keep="lang")
    assert [one["position"] for one in dropped_of(tmp_path / "out")] == [2, 4, 6]
    assert [row["lang"] for row in rows_of(tmp_path / "out")] == ["en"] * 3


def test_in_a_pipeline_it_sees_the_fields_and_what_a_step_made_of_them(tmp_path):
    path = records_file(tmp_path, corpus(10))

    def chunks(p):
        return (
            p
            | ReadDocuments(path, keep=["score"])
            | MapRows(lambda row: row | {"score": -row["score"]})
            | Tokenize(GPT2)
            | FilterWhere("score > -4 and url != 'u0'")
        )

    rows = rows_of(written(chunks, tmp_path / "out"))
    assert [row["score"] for row in rows] == [-1, -2, -3, 0, -1, -2, -3]
    assert rows[0].keys() == {"input_ids", "score"}


def test_a_plain_pipeline_needs_the_field_to_be_kept(tmp_path):
    def run_with(**reading):
        with new_pipeline() as p:
            rows = p | ReadDocuments(records_file(tmp_path, corpus(10)), **reading)
            _ = rows | FilterWhere("score > 0") | WriteToShards(tmp_path / "out", "parquet")

    with pytest.raises(Exception, match="Name it in the source's `keep`"):
        run_with()
    run_with(keep=["score"])
    assert len(rows_of(tmp_path / "out")) == 8


@pytest.mark.parametrize(
    "secret", ["SECRET", " SECRET page 3 ", "SECRET, a page. " * 30, "密SECRET"]
)
def test_dropped_text_is_not_published_under_any_name(tmp_path, secret):
    url = "https://example.org/a/path/that/is/longer/than/most"
    plain = {"lang": "en", "url": url, "source": "Common Crawl", "tags": ["a", "b"]}
    answer = {"role": "assistant", "content": f"Then see {url} for more. " * 9}
    turns = [{"role": "user", "content": secret}, answer]
    system = [{"role": "system", "content": secret}, {"role": "user", "content": "Hi"}, answer]
    transcript = f"\n\nHuman: {secret}\n\nAssistant: Yes"
    for record, field, terms in [
        ({"body": secret, "m": {"all": [secret]}}, "body", ["body", "upper(body)", "m"]),
        ({"text": secret}, "text", ["field('text')"]),
        ({"messages": turns}, None, ["messages[0].content", "messages[0]", "messages"]),
        ({"messages": system}, None, ["messages.0.content.lower()"]),
        ({"chosen": transcript, "rejected": f"{transcript}?"}, None, ["chosen"]),
    ]:
        path = records_file(tmp_path, [record | plain, record | plain | {"lang": None}])
        where = " or ".join(f"{term} is null" for term in [*terms, *plain])
        flags = {"text_field": field} if field else {"conversations": True}
        run("clean", input=path, output=tmp_path / "out", where=where, overwrite=True, **flags)
        (line,) = dropped_of(tmp_path / "out")
        assert line["value"] == dict.fromkeys(terms) | plain | {"tags": "['a', 'b']"}
        assert "secret" not in (tmp_path / "out/borderline.jsonl").read_text().lower()


def test_dropped_text_is_not_published_once_the_rows_are_ids(tmp_path):
    path = records_file(tmp_path, [{"text": f"my page {n}", "lang": "en"} for n in range(2)])
    step = FilterWhere("field('text') ~ '0' or lang == 'de'")
    out = written(lambda p: p | ReadDocuments(path) | Tokenize(GPT2) | step, tmp_path / "out")
    assert dropped_of(out)[0]["value"] == {"field('text')": None, "lang": "en"}


def test_an_output_of_clean_is_filtered_again_through_read_records(tmp_path):
    run("clean", input=records_file(tmp_path, corpus(10)), output=tmp_path / "all")

    def filtered(read):
        where = FilterWhere("score >= 2")
        return lambda p: p | read(tmp_path / "all") | where | SelectColumns("record")

    with pytest.raises(Exception, match="Read them with ReadRecords"):
        written(filtered(ReadShards), tmp_path / "out")
    assert len(rows_of(written(filtered(ReadRecords), tmp_path / "again", "jsonl"))) == 6


@pytest.fixture
def flags(tmp_path):
    path = records_file(tmp_path, [{"text": text} for text in TEXTS])
    model = write_model(tmp_path / "models/lang.176.bin", LANGUAGES)
    return {"input": path, "output": tmp_path / "out", "fasttext": model}


def test_clean_writes_what_the_library_predicts(tmp_path, flags):
    model = fasttext.load_model(str(flags["fasttext"]))
    many = write_model(tmp_path / "many.bin", {f"l{n}": [f"w{n}"] for n in range(11)})
    flags |= {"fasttext": [flags["fasttext"], many], "fasttext_names": "lang,topic"}
    run("clean", **flags, where="LANG['zh-cn'] < 0.5 and topic.l3 == 0")
    records = lines_of(flags["output"])
    assert [record["lang"] for record in records] == ["en", "de", "en", ""]
    manifest = manifest_of(flags["output"])
    (funnel,) = manifest["funnel"].values()
    assert list(funnel["steps"]) == list(manifest["counts_by_step"]) == ["where"]
    for record in records[:3]:
        labels, scores = model.predict(record["text"].replace("\n", " "), k=-1)
        each = {f"lang.{label[9:]}": score for label, score in zip(labels, scores, strict=True)}
        own = {"text": record["text"], "lang": record["lang"], "lang_score": scores[0]}
        assert record == own | each | {"topic": "", "topic_score": 0, "topic.l3": 0}


def test_other_jobs_write_only_the_added_fields_that_are_kept(flags):
    flags |= {
        "tokenizer": GPT2,
        "format": "parquet",
        "where": "lang_score > 0.9",
        "overwrite": True,
    }
    run("lm_corpus", **flags)
    assert [list(row) for row in rows_of(flags["output"])] == [["input_ids"]] * 3
    run("lm_corpus", **flags, keep="Lang,lang.de")
    rows = rows_of(flags["output"])
    assert [(row["Lang"], round(row["lang.de"])) for row in rows] == [
        *(("en", 0), ("de", 1), ("zh-cn", 0))
    ]


def test_a_model_counts_by_its_content_and_is_loaded_once(tmp_path, flags, monkeypatch):
    loads, load = [], fasttext.load_model
    monkeypatch.setattr(fasttext, "load_model", lambda path: loads.append(path) or load(path))
    rows = written(
        lambda p: (
            p
            | ReadDocuments(flags["input"])
            | MapRows(lambda row: row)
            | ClassifyWithFastText(flags["fasttext"])
        ),
        tmp_path / "own",
    )
    assert rows_of(rows)[1]["lang"] == "de"
    assert run("clean", **flags).is_new
    assert len(loads) == 1
    flags["fasttext"] = write_model(tmp_path / "lang.bin", LANGUAGES)
    assert not run("clean", **flags).is_new
    write_model(tmp_path / "lang.bin", LANGUAGES | {"en": ["the", "dog"]})
    with pytest.raises(JobError, match="overwrite"):
        run("clean", **flags)


def test_the_top_label_is_the_librarys_even_in_a_tie(tmp_path, flags):
    texts = ["the die", "die 猫", "猫 the", "the die 猫"]
    run("clean", **flags | {"input": records_file(tmp_path, [{"text": text} for text in texts])})
    predict = fasttext.load_model(str(flags["fasttext"])).predict
    tops = [f"__label__{record['lang']}" for record in lines_of(flags["output"])]
    assert tops == [predict(text)[0][0] for text in texts]


def test_a_model_may_lie_in_a_store(flags, gcs):
    flags["fasttext"] = upload(flags["fasttext"], f"{gcs}/lang.bin")
    run("clean", **flags, where="lang == 'de'", max_drop_fraction=1)
    assert [record["text"] for record in lines_of(flags["output"])] == [TEXTS[1]]


def test_workers_elsewhere_need_the_model_in_a_store(flags, gcs):
    with (
        mock.patch("tests.support.jobs._InProcess.works_here", False),
        mock.patch("tests.support.jobs._InProcess.name", "Far", create=True),
        pytest.raises(UsageError, match=r"cannot reach .*lang\.176\.bin"),
    ):
        run("clean", **flags | {"input": f"{gcs}/in.jsonl", "output": f"{gcs}/out"})


def test_mistakes_about_a_model_are_named(tmp_path, flags, monkeypatch):
    def refused(message, job="clean", **others):
        with pytest.raises(JobError, match=message):
            run(job, **flags | others)

    model = flags["fasttext"]
    refused("gives no field 'lang.fr'.* lang.en, lang.de", where="lang.fr > 0.5")
    refused("two models are named 'lang'", fasttext=[model, model])
    refused("one name for each model", fasttext_names="a,b")
    refused("cannot be named 'text'", fasttext_names="text")
    refused("nothing uses the model", "lm_corpus", tokenizer=GPT2)
    refused("holds only ids", "lm_corpus", tokenizer=GPT2, keep="lang", format="megatron")
    refused("There is no file", fasttext=tmp_path / "none.bin")
    refused("not a fastText model", fasttext=flags["input"])
    refused("word vectors", fasttext=write_model(tmp_path / "vectors.bin", LANGUAGES, kind=2))
    monkeypatch.setitem(sys.modules, "fasttext", None)
    refused("pip install fasttext-predict")


def test_a_model_that_is_cut_short_never_reaches_the_library(tmp_path):
    content = write_model(tmp_path / "whole.bin", LANGUAGES).read_bytes()
    for size in range(len(content)):
        (tmp_path / "cut.bin").write_bytes(content[:size])
        with pytest.raises(JobError, match=r"is damaged|not a fastText model"):
            classifier.Classifier.of(tmp_path / "cut.bin", None, "text")


def test_an_empty_condition_is_refused(tmp_path):
    with pytest.raises(UsageError, match="cannot read the condition ''"):
        run("clean", input=records_file(tmp_path, corpus(2)), output=tmp_path / "out", where="")
