"""No record goes for a twin that the job then fails to write."""

import math
import random
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import trainshards
from tests.support.chats import chat, chat_tokenizer, said
from tests.support.duplicates import as_text, dropped_in, words
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_pipeline, run_recipe
from tests.support.outputs import manifest_of, rows_of
from tests.support.tokenizers import BERT, GPT2
from trainshards.audit.description import describe
from trainshards.errors import JobError
from trainshards.ops.tokenize import Tokenization
from trainshards.tokenizer.pieces import Cutter
from transforms import Deduplicate, FilterRows, ReadDocuments, Tokenize, WriteToShards

LENIENT = {"max_drop_fraction": 1, "max_reject_fraction": 1}
PASSAGE = as_text(words(random.Random(0), 30))


def written(output):
    """The positions of the records in an output's rows."""
    splits = [trainshards.open(output, split=name) for name in manifest_of(output)["splits"]]
    return sorted(
        one.position for rows in splits for n in range(len(rows)) for one in rows.origins(n)
    )


def twins(output):
    return {
        one["position"]: one["match"]["position"] for one in dropped_in(output) if "match" in one
    }


def test_the_first_conversation_that_fits_stays(tmp_path, many_portions):
    chance = random.Random(0)
    answers = [as_text(words(chance, 30)) for _ in range(12)]
    # Punctuation makes a conversation longer, and no less alike.
    drawn = [(chance.choice(answers), chance.choice([0, 1, 300, 301])) for _ in range(60)]
    records = [said("Well?", answer + " ;" * marks) for answer, marks in drawn]
    out = chat(tmp_path, records, "full", dedup="near", max_length=300, fit="pack", **LENIENT)
    fitting = {n: answer for n, (answer, marks) in enumerate(drawn, 1) if marks < 300}
    firsts = {answer: n for n, answer in reversed(fitting.items())}
    assert written(out) == sorted(firsts.values())
    assert twins(out) == {n: firsts[one] for n, one in fitting.items() if firsts[one] != n}
    assert manifest_of(out)["counts"]["records_rejected"] == len(drawn) - len(fitting)
    assert sum(keys["rows"] for keys in manifest_of(out)["dedup_keys"]) == len(firsts)


def test_an_exact_copy_stays_if_the_template_refuses_its_twin(tmp_path):
    records = [said("Well?", PASSAGE, system=system) for system in ["Be brief.", None] * 2]
    out = chat(tmp_path, records, "alternates", dedup="exact", **LENIENT)
    assert (written(out), twins(out)) == ([2], {4: 2})


@pytest.mark.parametrize(
    ("first", "flags"),
    [
        ({"text": PASSAGE + ";" * 2**16}, {}),
        ({"site": None}, {"split_by": "site", "validation_fraction": 0.5}),
        ({"score": math.nan}, {"keep": "score", "format": "jsonl"}),
    ],
    ids=["long word", "no field to split by", "not for the format"],
)
def test_a_document_stays_if_its_twin_is_rejected(tmp_path, monkeypatch, first, flags):
    monkeypatch.setattr(Cutter, "most_bytes", 2**10)
    monkeypatch.setattr("trainshards.tokenizer.pieces.PIECE_CHARACTERS", 2**10)
    others = [{"text": f"Text {n}", "site": str(n), "score": 1.0} for n in range(8)]
    sound = {"text": PASSAGE, "site": "a", "score": 0.5}
    pq.write_table(
        pa.Table.from_pylist([sound | first, sound, sound, *others]),
        path := tmp_path / "in.parquet",
    )
    out = tmp_path / "out"
    run("lm_corpus", input=path, output=out, tokenizer=GPT2, dedup="near", **flags, **LENIENT)
    assert (written(out), twins(out)) == ([2, *range(4, 12)], {3: 2})


def test_sound_documents_are_tokenized_only_once(tmp_path, monkeypatch):
    tokenized, tokenize = [], Tokenization.__call__

    def counting(step, chunk):
        tokenized.append(chunk.table.num_rows)
        return tokenize(step, chunk)

    monkeypatch.setattr(Tokenization, "__call__", counting)
    texts = [PASSAGE, "«北京»", PASSAGE]
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text, "site": "a"} for text in texts])
    flags = {"seq_length": 16, "for": "trl", "keep": "site", "tokenizer": GPT2, "dedup": "near"}
    run("lm_corpus", input=path, output=tmp_path / "out", **flags, **LENIENT)
    assert sum(tokenized) == 2


def test_a_text_without_a_token_leaves_no_key_for_a_later_part(tmp_path):
    def pipeline(p):
        pages = p | ReadDocuments(tmp_path / "*.jsonl", keep=["url"])
        pages |= Deduplicate("exact", column="url")
        pages | Tokenize(BERT) | WriteToShards(tmp_path / "out", "parquet")

    write_jsonl(tmp_path / "a.jsonl", [{"url": "x", "text": "\u200b"}, {"url": "y", "text": "a"}])
    run_pipeline(pipeline, **LENIENT)
    write_jsonl(tmp_path / "b.jsonl", [{"url": url, "text": "b"} for url in "xy"])
    run_pipeline(pipeline, append=True, **LENIENT)
    assert [row["url"] for row in rows_of(tmp_path / "out")] == ["y", "x"]


def test_a_twin_must_pass_a_users_later_steps_on_some_branch(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "n": n} for n in range(4)])

    def pipeline(p):
        once = p | ReadDocuments(path, keep=["n"]) | Deduplicate("exact")
        late = once | FilterRows(lambda row: row["n"] > 1)
        second = once | FilterRows(lambda row: row["n"] == 1)
        (late, second) | beam.Flatten() | WriteToShards(tmp_path / "out", "parquet")

    run_pipeline(pipeline, **LENIENT)
    assert [row["n"] for row in rows_of(tmp_path / "out")] == [1]


def recipe(folder, **keys):
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def test_each_output_of_a_recipe_gets_the_first_twin_that_fits_it(tmp_path, capsys):
    for name, marks in {"a": 300, "b": 0}.items():
        records = [said("Well?", PASSAGE + " ;" * marks), said("Who?", name)]
        write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": one} for one in records])
    path = recipe(
        tmp_path,
        **{"job": "chat", "tokenizer": str(chat_tokenizer()), "dedup": "near", **LENIENT},
        sources={name: {"input": f"{name}.jsonl"} for name in "ab"},
        outputs={"short": {"max_length": 300}, "long": {"max_length": 900}},
        output="out",
    )
    run_recipe(path, dry_run=True)
    assert "Source b-300" in capsys.readouterr().out
    run_recipe(path)
    for output, expected in {"short": "a2 b1 b2", "long": "a1 a2 b2"}.items():
        rows = trainshards.open(tmp_path / "out" / output)
        origins = (one for n in range(len(rows)) for one in rows.origins(n))
        assert (
            sorted(f"{Path(one.source).stem}{one.position}" for one in origins) == expected.split()
        )
    described = describe(str(tmp_path / "out/long"), samples=0, rows=1, tokenizer=None)[
        "cleaned_in"
    ]
    assert [Path(one).name for one in described] == ["a-900", "b-900"]


def test_a_source_that_is_read_whole_loses_nothing_to_one_that_is_read_in_part(tmp_path):
    sources = {"web": {"weight": 1, "max_records": 2}, "books": {}}
    for name, source in sources.items():
        source["input"] = f"{name}.jsonl"
        texts = ["shared", *(f"{name} {n}" for n in range(9))]
        write_jsonl(tmp_path / source["input"], [{"text": text} for text in texts])
    keys = {"job": "lm_corpus", "tokenizer": GPT2, "dedup": "exact", "output": "out"}
    with pytest.raises(JobError, match=r"lost 1 record to twins in web(.|\n)*Put books before web"):
        run_recipe(recipe(tmp_path, **keys, sources=sources))
    assert not (tmp_path / "out/mix").exists()
    run_recipe(recipe(tmp_path, **keys, sources=dict(reversed(sources.items()))))
    assert manifest_of(tmp_path / "out/mix")["counts_by_source"]["books"]["rows"] == 10
