"""With default flags, no text is in both splits."""

import random

import pytest

from tests.support.chats import template_file
from tests.support.corpora import EOD, corpus, documents, texts, write_texts
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, rows_of
from tests.support.tokenizers import BERT, GPT2, reference
from trainshards.errors import JobError
from transforms import ReadDocuments, SplitValidation

SPLITS = ("train", "validation")


def assert_apart(train, validation, count):
    assert not train & validation
    assert len(train | validation) == count
    assert 0.1 < len(validation) / count < 0.5


def test_copies_of_a_document_in_a_job_and_in_a_pipeline(tmp_path):
    source = write_texts(tmp_path / "web.jsonl", texts(100) * 2)
    run("lm_corpus", input=source, tokenizer=GPT2, validation_fraction=0.3, output=tmp_path / "a")
    assert_apart(*({*map(tuple, ids_of(tmp_path / "a", split=s))} for s in SPLITS), 100)
    out = written(lambda p: p | ReadDocuments(source) | SplitValidation(0.3), tmp_path / "b")
    assert_apart(*({row["text"] for row in rows_of(out, split=s)} for s in SPLITS), 100)


def related_records(shape, group):
    """Several records that all hold the word `group`, and no other group's."""
    turns = [f"group{group} opens", *(f"this is turn {n}" for n in range(4))]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    answers = {"text": ["opens"], "answer_start": [turns[0].index("opens")]}
    return {
        "squad": [
            {"id": f"{group}-{n}", "question": f"Q{n}?", "context": turns[0], "answers": answers}
            for n in range(3)
        ],
        "dialog": [{"context": turns[:n], "target": turns[n]} for n in range(1, 5)],
        "finetune": [{"context": turns[0], "completion": turn} for turn in turns[1:]],
        "chat": [
            {"messages": messages[:2]},
            {"messages": [dict(reversed(message.items())) for message in messages[:4]]},
            {"prompt": turns[0], "completion": "another answer"},
        ],
    }[shape]


@pytest.mark.parametrize("job", ["squad", "dialog", "finetune", "chat"])
def test_what_belongs_together_stays_together(tmp_path, many_portions, job):
    records = [record for group in range(40) for record in related_records(job, group)]
    random.Random(0).shuffle(records)
    source, out = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out"
    flags = {"tokenizer": BERT if job in ("squad", "dialog") else GPT2, "format": "parquet"}
    flags |= {"chat_template": template_file("plain"), "add_tokens": True} if job == "chat" else {}
    run(job, input=source, output=out, validation_fraction=0.3, **flags)

    def groups(split):
        rows = (row.get("input_ids") or row["context"] for row in rows_of(out, split=split))
        found = map(reference(flags["tokenizer"]).decode, rows)
        return {text.split("group")[1].split("opens")[0] for text in found}

    assert_apart(*map(groups, SPLITS), 40)
    if job != "chat":
        with pytest.raises(JobError, match=f"Run beam-jobs {job} .* --validation_fraction"):
            run(
                "convert", input=out, format="jsonl", validation_fraction=0.3, output=tmp_path / "c"
            )


def test_chat_logs_that_all_open_with_one_greeting(tmp_path):
    def log(n):
        said = [("assistant", "Hello."), ("user", f"{n}?"), ("assistant", "a")]
        said += [("user", "b"), ("assistant", "c")]
        return {"messages": [{"role": role, "content": text} for role, text in said]}

    source = write_jsonl(tmp_path / "in.jsonl", map(log, range(60)))
    for job, flags in (
        ("dialog", {}),
        ("chat", {"chat_template": template_file("plain"), "add_tokens": True}),
    ):
        run(
            job,
            input=source,
            tokenizer=BERT,
            validation_fraction=0.3,
            output=tmp_path / job,
            **flags,
        )
        train, validation = (len(rows_of(tmp_path / job, split=split)) for split in SPLITS)
        assert 0.1 < validation / (train + validation) < 0.5


@pytest.mark.parametrize("context", [lambda turns: turns[-2:], " ".join])
def test_dialogs_that_do_not_show_their_opening_need_a_field(tmp_path, context):
    dialogs = [[f"turn {n} of dialog {d}" for n in range(5)] for d in range(30)]
    records = [
        {"dialog_id": d, "context": context(turns[:n]), "target": turns[n]}
        for d, turns in enumerate(dialogs)
        for n in range(1, 5)
    ]
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", records), "output": tmp_path / "out"}
    with pytest.raises(JobError, match="Set --split_by to a field"):
        run("dialog", tokenizer=BERT, validation_fraction=0.3, **flags)
    run("dialog", tokenizer=BERT, validation_fraction=0.3, split_by="dialog_id", **flags)
    assert len(rows_of(tmp_path / "out", split="validation")) % 4 == 0


def documents_in(out, split):
    found = [[]]
    for id in (id for ids in ids_of(out, split=split) for id in ids):
        found[-1:] = [found[-1], []] if id == EOD else [[*found[-1], id]]
    return [tuple(ids) for ids in found if ids]


@pytest.mark.parametrize("job", ["convert", "mix"])
@pytest.mark.parametrize(
    "first", [{}, {"format": "bin"}, {"trainer": "trl"}, {"with_labels": True}]
)
def test_copies_in_different_packed_rows(tmp_path, job, first):
    copies = documents(100) * 2
    random.Random(0).shuffle(copies)
    packed = corpus(tmp_path / "packed", copies, seq_length=63, **first)
    flags = {"weights": [1]} if job == "mix" else {"format": "parquet"}
    run(job, input=packed, validation_fraction=0.3, output=(out := tmp_path / "out"), **flags)
    train, validation = (documents_in(out, split) for split in SPLITS)
    assert_apart(set(train), set(validation), 100)
    assert sorted(train + validation) == sorted(map(tuple, copies))
    (old, *_), rows = rows_of(packed), rows_of(out) + rows_of(out, split="validation")
    assert all(row.keys() == old.keys() for row in rows)
    if "trainer" not in first:
        assert {len(row["input_ids"]) for row in rows} == {64}
    for row in rows if "with_labels" in first else ():
        real = sum(row["seq_lengths"])
        assert row["labels"] == row["input_ids"][:real] + [-100] * (64 - real)
        assert row["attention_mask"] == [1] * real + [0] * (64 - real)


@pytest.mark.parametrize("job", ["convert", "mix"])
@pytest.mark.parametrize("fit", ["pack", "concat", "window"])
def test_the_pieces_of_a_document_are_never_parted(tmp_path, job, fit):
    packed = corpus(tmp_path / "packed", documents(100), seq_length=15, fit=fit)
    flags = {"weights": [1]} if job == "mix" else {"format": "parquet"}
    with pytest.raises(JobError, match=r"both splits.\nRun beam-jobs lm_corpus .* --validation_f"):
        run(job, input=packed, validation_fraction=0.3, output=tmp_path / "out", **flags)


def test_a_row_that_a_mixture_repeats_at_once(tmp_path):
    sources = [corpus(tmp_path / name, documents(count)) for name, count in (("a", 3), ("b", 30))]
    out = tmp_path / "out"
    run("mix", input=sources, weights=[9, 1], rows=900, validation_fraction=0.4, output=out)
    assert not {*map(tuple, ids_of(out))} & {*map(tuple, ids_of(out, split="validation"))}


@pytest.mark.parametrize("job", ["convert", "mix"])
@pytest.mark.parametrize("packing", [{"append_eod": True}, {"seq_length": 63}])
def test_one_input_does_not_train_on_what_another_holds_out(tmp_path, job, packing):
    def joined(name, rows, **split):
        inputs = [first, corpus(tmp_path / name, rows, **packing, **split)]
        flags = {"weights": [1, 1]} if job == "mix" else {"format": "parquet"}
        run(job, input=inputs, output=tmp_path / f"{name}-out", **flags)

    first = corpus(tmp_path / "first", documents(100), validation_fraction=0.3, **packing)
    with pytest.raises(JobError, match=r"training text that \S+first holds out"):
        joined("copies", documents(100)[50:])
    joined("alike", documents(100)[50:], validation_fraction=0.3)
    joined("others", documents(100, 1000))
