"""No record goes for a twin that the job then fails to write."""

import math
import os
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
from tests.support.tracing import traced
from trainshards.audit.description import describe
from trainshards.errors import JobError
from trainshards.ops.tokenize import Tokenization
from trainshards.tokenizer.pieces import Cutter
from transforms import (
    Deduplicate,
    FilterRows,
    FitToSeqLen,
    MapRows,
    MapTables,
    ReadDocuments,
    Tokenize,
    WriteToShards,
)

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


def _packed(documents):
    return documents | Tokenize(GPT2) | FitToSeqLen(8, method="pack", padded=False, eod_id=50256)


@pytest.mark.parametrize(
    "step",
    [
        lambda: FilterRows(lambda row: len(row["input_ids"]) == 8),
        lambda: MapRows(lambda row: {"input_ids": row["input_ids"][:2]}),
    ],
    ids=["filter", "cut"],
)
def test_packed_rows_are_filtered_only_in_a_second_job(tmp_path, step):
    texts = ["one", "a b c d e f g", "one", "x y z"]
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])

    def job(documents):
        return lambda p: _packed(documents(p)) | step() | WriteToShards(tmp_path / "out", "parquet")

    with pytest.raises(JobError, match=r"(?s)removes packed.*`beam-jobs clean`"):
        run_pipeline(job(lambda p: p | ReadDocuments(path) | Deduplicate("exact")), **LENIENT)
    run("clean", input=path, output=tmp_path / "clean", dedup="exact", **LENIENT)
    run_pipeline(job(lambda p: p | ReadDocuments(tmp_path / "clean")), **LENIENT)
    assert len(written(tmp_path / "out")) < 3


@pytest.mark.parametrize("length", [2, 4], ids=["lost in the end", "lost in the trial"])
def test_a_step_that_goes_by_its_whole_table_belongs_before(tmp_path, length):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in "abab"])

    def job(order):
        def pipeline(p):
            fickle = MapTables(lambda table: table[1:] if table.num_rows == length else table)
            first, second = [Deduplicate("exact"), "Fickle" >> fickle][::order]
            p | ReadDocuments(path) | first | second | WriteToShards(tmp_path / "out", "parquet")

        return pipeline

    for _ in range(2):  # resuming does not get past it
        with pytest.raises(JobError, match=r"(?s)line 1 in only one.*before Deduplicate.*'Fickle'"):
            run_pipeline(job(1), **LENIENT)
    run_pipeline(job(-1), **LENIENT)
    assert sorted(row["text"] for row in rows_of(tmp_path / "out")) == ["a", "b"]


LATER_STEPS = {
    "by record": lambda: FilterRows(lambda row: row["n"] % 3),
    "by table": lambda: MapTables(lambda table: table.sort_by("n")[table.num_rows // 9 :]),
    "no loss": lambda: MapTables(lambda table: table.sort_by("n")),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("BEAM_JOBS_TEST_SEEDS", 3))))
def test_each_text_that_a_job_would_keep_stays_once_or_the_job_stops(tmp_path, many_portions, seed):
    chance = random.Random(seed)
    kind, packs = list(LATER_STEPS)[seed % 3], chance.random() < 0.5
    texts = [chance.choice(["\u200b", *map(str, range(40))]) for _ in range(150)]
    records = [{"text": text, "n": chance.randrange(99)} for text in texts]

    def kept(name, dedup):
        def pipeline(p):
            rows = p | ReadDocuments(tmp_path / f"{name}-*.jsonl", keep=["n"])
            rows = (rows | Deduplicate("exact") if dedup else rows) | LATER_STEPS[kind]()
            rows = _packed(rows) | MapRows(dict) if packs else rows | Tokenize(BERT)
            rows | WriteToShards(tmp_path / name, "parquet")

        for part, own in enumerate([records[:60], records[60:]]):
            write_jsonl(tmp_path / f"{name}-{part}.jsonl", own)
            run_pipeline(pipeline, append=True, **LENIENT)
        rows = trainshards.open(tmp_path / name)
        origins = (one for n in range(len(rows)) for one in rows.origins(n))
        return [texts[60 * int(Path(one.source).stem[-1]) + one.position - 1] for one in origins]

    try:
        once = kept("once", dedup=True)
    except JobError as error:
        assert kind == "by table" and "only one of the two passes" in str(error)
    else:
        assert sorted(once) == sorted(set(kept("all", dedup=False)))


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


@pytest.mark.parametrize("split", ["train", "validation"])
def test_an_output_of_a_recipe_rejects_no_twin(tmp_path, split):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    steps = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    long = as_text(words(random.Random(0), 150))
    sides = [(steps, "Alone."), (steps, long), ([], long), *(([], str(n)) for n in range(4))]
    pairs = [
        {
            "prompt": said(f"{answer[:3]}?"),
            "chosen": [*before, {"role": "assistant", "content": answer}],
            "rejected": "No.",
        }
        for before, answer in sides
    ]
    write_jsonl(tmp_path / "a.jsonl", pairs)
    keys = {"job": "chat", "tokenizer": str(chat_tokenizer()), "dedup": "near", "output": "out"}
    keys |= {"outputs": {"npu": {"for": "mindspeed", "max_length": 2048}}, **LENIENT}
    keys |= {"validation_fraction": 0.5, "seed": 1} if split == "validation" else {}
    source = {"input": "a.jsonl"}
    with pytest.raises(JobError, match=r"(?s)rejects 1 record.*line 3 went for .*line 2, but a si"):
        run_recipe(recipe(tmp_path, **keys, sources={"a": source}))
    assert not (tmp_path / "out/npu/manifest.json").exists()
    twin = traced(tmp_path / "out/sources/a", source=f"{tmp_path}/a.jsonl:2")
    assert twin["rows"][0]["split"] == split
    source["where"] = "len(chosen) == 1 or len(text) < 99"
    run_recipe(recipe(tmp_path, **keys, sources={"a": source}))
    assert written(tmp_path / "out/npu") == [3, 4, 5, 6, 7]
    assert manifest_of(tmp_path / "out/npu")["counts"]["records_rejected"] == 1
