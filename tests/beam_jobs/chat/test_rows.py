"""Lengths, packing and padding, and how describe shows them."""

import random

import pytest

import trainshards
from beam_jobs.cli.reports.html_page import as_html
from beam_jobs.cli.reports.terminal import as_text
from tests.beam_jobs.chat.test_masks import END, TWO
from tests.support.chats import chat, random_chat, said, template_ids, trained_in, trained_texts
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from trainshards.audit.description import describe
from trainshards.errors import JobError

SHORT = said("Hi?", "Ho.")


def counts_of(output, *names):
    return [manifest_of(output)["counts"].get(name, 0) for name in names]


def unpacked(row):
    start = 0
    for length in row["seq_lengths"]:
        yield {name: row[name][start : start + length] for name in ("input_ids", "labels")}
        start += length
    assert start == len(row["input_ids"])


def test_a_long_conversation_is_rejected_by_default(tmp_path):
    length = len(template_ids(TWO))
    assert len(rows_of(chat(tmp_path, [TWO], max_length=length))) == 1
    output = chat(tmp_path, [TWO, SHORT], max_length=length - 1)
    assert f"longer than {length - 1} tokens; raise --max_length" in reasons_by_position(output)[1]
    assert counts_of(output, "tokens_kept") == [len(template_ids(SHORT))]


def test_a_cut_is_counted(tmp_path):
    ids, question = template_ids(TWO), said("word " * 50, "Ho.")
    output = chat(tmp_path, [TWO, question, SHORT], max_length=len(ids) - 2, too_long="cut")
    assert rows_of(output)[0]["input_ids"] == ids[:-2]
    assert "no token of an answer is among the first" in reasons_by_position(output)[2]
    assert counts_of(output, "rows_cut", "rows_cut_before_stop", "tokens_cut") == [1, 1, 2]
    output = chat(tmp_path, [TWO], max_length=len(ids) - 1, too_long="cut")
    assert counts_of(output, "rows_cut", "rows_cut_before_stop") == [1, 0]


def test_a_cut_keeps_the_rows_of_earlier_answers(tmp_path):
    messages = [m | {"reasoning_content": "hm"} for m in said("a", "b", "word " * 50, "c")]
    output = chat(tmp_path, [messages], "rewrites", max_length=30, too_long="cut")
    assert trained_in(output) == [[f"<think>hm</think>b{END}"]]
    assert counts_of(output, "rows_cut_away", "records_rejected") == [1, 0]


@pytest.mark.parametrize("template", ["plain", "closes"])
@pytest.mark.parametrize("train_on", ["assistant", "last"])
def test_as_many_whole_turns_as_fit_are_kept(tmp_path, template, train_on):
    chance, system = random.Random(0), said(system="Be brief.")
    chats = [random_chat(chance, 7) for _ in range(40)]
    expected, shortened = [], 0
    for one in chats:
        sizes = range(len(one), 0, -2)
        parts = [system + (one[-size:] if train_on == "last" else one[:size]) for size in sizes]
        fitting = [ids for part in parts if len(ids := template_ids(part, template)) <= 70]
        expected += fitting[:1]
        shortened += 0 < len(fitting) < len(parts)
    flags = {"max_length": 70, "too_long": "drop_turns", "train_on": train_on}
    output = chat(tmp_path, [system + one for one in chats], template, **flags)
    assert [row["input_ids"] for row in rows_of(output)] == expected
    assert counts_of(output, "records_shortened", "records_rejected") == [
        shortened,
        40 - len(expected),
    ]
    assert shortened > 10


def test_a_pair_is_kept_or_rejected_whole(tmp_path):
    pairs = [
        {"prompt": "x", "chosen": "y", "rejected": "word " * 50},
        {"prompt": said("word " * 50, "a", "x"), "chosen": "y", "rejected": "z"},
        {"prompt": "x", "chosen": "word " * 50, "rejected": "word " * 51},
        {"prompt": "x", "chosen": "y", "rejected": "z"},
    ]
    for too_long, rejected in {"reject": {1, 2, 3}, "cut": {2, 3}, "drop_turns": {1, 3}}.items():
        output = chat(tmp_path, pairs, max_length=30, too_long=too_long)
        assert set(reasons_by_position(output)) == rejected
        assert len(rows_of(output)) == 4 - len(rejected)
    assert rows_of(output)[0] == rows_of(output)[1]
    with pytest.raises(JobError, match="cannot be packed"):
        chat(tmp_path, pairs, max_length=300, fit="pack")


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_packs_hold_whole_conversations(tmp_path, train_on):
    chance = random.Random(1)
    chats = [random_chat(chance) for _ in range(300)]
    plain = rows_of(chat(tmp_path, chats, train_on=train_on))
    packs = rows_of(chat(tmp_path, chats, train_on=train_on, fit="pack", max_length=512))
    for row in plain:
        row["labels"][0] = -100
    assert sorted((one for row in packs for one in unpacked(row)), key=str) == sorted(
        plain, key=str
    )
    lengths = [len(row["input_ids"]) for row in packs]
    assert max(lengths) <= 512 and sum(lengths) > 0.97 * 512 * len(packs)


def test_padding_with_the_stop_token_leaves_it_trained(tmp_path):
    output = chat(tmp_path, [TWO], fit="pad", max_length=50)
    (row,), real = rows_of(output), len(template_ids(TWO))
    assert row["input_ids"] == template_ids(TWO) + [template_ids(TWO)[-2]] * (50 - real)
    assert row["attention_mask"] == [1] * real + [0] * (50 - real)
    assert trained_texts(row) == [f"Two.{END}", f"Four.{END}"]
    assert counts_of(output, "tokens_kept", "tokens_padded", "tokens_trained") == [
        real,
        50 - real,
        8,
    ]
    (row,) = rows_of(
        chat(
            tmp_path, [{"prompt": "x", "chosen": "y", "rejected": "z z"}], fit="pad", max_length=50
        )
    )
    assert (len(row), set(map(len, row.values()))) == (6, {50})


def test_small_pieces_give_the_same_rows(tmp_path, monkeypatch):
    chance = random.Random(2)
    chats = [random_chat(chance) if n % 7 else TWO[:1] for n in range(60)]
    flags = {"max_length": 60, "fit": "pad"}
    whole = chat(tmp_path, chats, **flags)
    rows, rejects = rows_of(whole), reasons_by_position(whole)
    monkeypatch.setattr("trainshards.tasks.chat.tokenizing.features._CHARACTERS_PER_PIECE", 500)
    monkeypatch.setattr("trainshards.tasks.chat.laying_out._TOKENS_PER_PIECE", 100)
    pieces = chat(tmp_path, chats, output=tmp_path / "pieces", **flags)
    assert (rows_of(pieces), reasons_by_position(pieces)) == (rows, rejects)
    assert manifest_of(pieces)["counts"] == manifest_of(whole)["counts"]


def test_the_loaders_batch_pairs(tmp_path):
    from trainshards.loaders.batches import collation_for

    pairs = [{"prompt": "x", "chosen": "y " * n, "rejected": "z"} for n in (1, 4)]
    rows = trainshards.open(chat(tmp_path, pairs))
    batch = collation_for(rows)({name: [rows[n][name] for n in (0, 1)] for name in rows.columns})
    assert batch["chosen_labels"][0, -3:].tolist() == [-100] * 3


@pytest.mark.parametrize("trainer", [None, "trl", "megatron_bridge", "mindspeed", "mindformers"])
def test_describe_shows_masks_boundaries_and_shares(tmp_path, trainer):
    chats, flags = [said("<b>Hi?</b>", "Ho."), TWO], {"trainer": trainer} if trainer else {}
    output = chat(tmp_path, chats, fit="pack", max_length=100, **flags)
    description = describe(str(output), samples=1, rows=100, tokenizer=None)
    (sample,) = description["splits"]["train"]["samples"]
    shown = [(span["role"], span["text"]) for span in sample["texts"]["input_ids"]]
    assert [text for role, text in shown if role in ("plain", "boundary")] == [
        *(f"Ho.{END}", "", f"Two.{END}", f"Four.{END}")
    ]
    real = sum(len(template_ids(one)) for one in chats)
    for page in (as_text(description).plain, as_html(description)):
        assert f"{12 / real:.1%} of these tokens are trained" in page
        assert f"of max_length 100, the mean is {real}.0%" in page
        assert "2 sequences measured" in page and "next sequence" in page
    assert "<b>" not in as_html(description)
