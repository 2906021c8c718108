"""Labelled answers, pairs of several steps, prompts for RL, and padding within packs."""

import json
import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.beam_jobs.chat.test_masks import END, TOOL, TOOL_USE, TWO
from tests.beam_jobs.chat.test_trainers import CHATS, checked, faults, lesson, unshifted
from tests.support.chats import chat, chat_tokenizer, said, template_ids, trained_in, trained_texts
from tests.support.jobs import run
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import reference
from trainshards.errors import JobError

STEPS = {"prompt": TOOL_USE[:1], "chosen": TOOL_USE[1:], "rejected": "No idea.", "tools": [TOOL]}
CALLED = f'<call>add {{"a": 1, "b": "é"}}</call>{END}'
PROMPTS = [{"id": n, "prompt": said(f"{n} and {n}?"), "answer": 2 * n} for n in range(4)]


@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_a_bad_answer_is_filtered_or_labelled(tmp_path, name):
    records = [{"messages": TWO, name: True}, {"messages": said("One?", "Six."), name: False}]
    output = chat(tmp_path, records, max_reject_fraction=0)
    assert trained_in(output) == [[f"Two.{END}", f"Four.{END}"]]
    assert manifest_of(output)["counts"]["records_filtered"] == 1
    assert "filtered out: 1. --task kto" in manifest_of(output)["notices"][0]
    rows = rows_of(chat(tmp_path, [*records, {"messages": TWO}], task="kto"))
    assert [(trained_texts(row, prefix="kto_"), row["label"]) for row in rows] == [
        ([f"Four.{END}"], True),
        ([f"Six.{END}"], False),
    ]
    assert "has no label" in reasons_by_position(output)[3]
    assert "lacks" in faults(output, "megatron_bridge")


def test_a_pair_serves_the_other_tasks(tmp_path):
    pair = {"prompt": "One?", "chosen": "Two.", "rejected": "Six."}
    assert trained_in(chat(tmp_path, [pair], task="sft")) == [[f"Two.{END}"]]
    rows = rows_of(chat(tmp_path, [pair], task="kto"))
    assert [(row["kto_input_ids"], row["label"]) for row in rows] == [
        (template_ids(said("One?", "Two.")), True),
        (template_ids(said("One?", "Six.")), False),
    ]
    whole = {"chosen": said("One?", "Two."), "rejected": said("One?", "Six.")}
    for record, flags in ((pair, {}), (whole | {"prompt": "One?"}, {"completion_field": "chosen"})):
        (row,) = rows_of(chat(tmp_path, [record], task="rl", **flags))
        assert (json.loads(row["prompt"]), row["answer"]) == (said("One?"), "Two.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"task": "kto", "trainer": "mindspeed"}, "reads no labelled answers. Choose trl"),
        ({"task": "kto", "fit": "pack", "max_length": 99}, "cannot be packed"),
        ({"task": "rl", "trainer": "mindspeed"}, "Choose trl or verl, or run chat with --task sft"),
        ({"task": "rl", "format": "jsonl"}, "leave jsonl out of --format"),
        ({"task": "rl", "max_length": 99, "too_long": "cut"}, "never shortened"),
        ({"task": "sft", "trainer": "verl"}, "verl reads no conversations"),
        ({"pad_multiple": 8}, "needs --fit pack"),
        ({"pad_multiple": 8, "fit": "pack", "max_length": 100}, "a multiple of --pad_multiple"),
    ],
)
def test_what_no_trainer_could_read_is_refused(tmp_path, flags, words):
    with pytest.raises(JobError, match=words):
        chat(tmp_path, [{"messages": TWO, "label": True}], **flags)


@pytest.mark.parametrize("name", ["full", "last_turn_thinks"])
def test_a_side_of_several_steps_is_one_row_without_the_tools_result(tmp_path, name):
    output = chat(tmp_path, [STEPS], name, trainer="trl")
    (row,), thought = rows_of(output), "" if name == "full" else "<think></think>"
    assert row["chosen_input_ids"] == template_ids(TOOL_USE, name, tools=[TOOL])
    assert trained_texts(row, prefix="chosen_") == [CALLED, f"{thought}Done.{END}"]
    assert trained_texts(row, prefix="rejected_") == [f"{thought}No idea.{END}"]
    checked(output, "trl")


def test_mindspeed_is_given_no_pair_whose_tool_result_it_would_train(tmp_path):
    plain = {"prompt": "Why?", "chosen": "So.", "rejected": "No."}
    output = chat(tmp_path, [STEPS, plain], trainer="mindspeed")
    assert list(reasons_by_position(output)) == [1] and len(rows_of(output)) == 1
    checked(output, "mindspeed")


def test_dropping_turns_keeps_both_sides_whole(tmp_path):
    long = STEPS | {"prompt": [*said("x " * 200, "y"), TOOL_USE[0]]}
    rows = rows_of(chat(tmp_path, [STEPS, long], max_length=150, too_long="drop_turns"))
    assert rows[0] == rows[1]


def test_prompts_are_messages_that_are_held_to_the_length(tmp_path):
    longest = len(template_ids(said("1 and 1?"), add_generation_prompt=True))
    records = [
        *PROMPTS,
        {"prompt": said("1 and 1 and 1?"), "answer": "3"},
        {"prompt": said("<|im_end|>"), "answer": "3"},
        {"prompt": TOOL_USE[:3], "answer": "3"},
        {"prompt": said("x"), "reward_model": {"ground_truth": None}},
    ]
    output = chat(tmp_path, records, max_length=longest)
    assert pq.read_table(output / "train").select(["prompt", "answer"]).to_pylist() == [
        {"prompt": one["prompt"], "answer": str(one["answer"])} for one in PROMPTS
    ]
    reasons = list(reasons_by_position(output).values())
    for reason, words in zip(
        reasons, ["longer", "special token", "question", "empty"], strict=True
    ):
        assert words in reason
    assert json.loads(trainshards.open(output)[1]["prompt"]) == PROMPTS[1]["prompt"]
    checked(output, "trl")
    assert trained_in(chat(tmp_path, PROMPTS[1:2], task="sft")) == [[f"2{END}"]]


def test_prompts_of_other_template_arguments_do_not_mix(tmp_path):
    one = chat(tmp_path, PROMPTS, template_arguments='{"a": 1}', output=tmp_path / "one")
    with pytest.raises(JobError, match="different template_arguments"):
        run("mix", input=[one, chat(tmp_path, PROMPTS)], weights=[1, 1], output=tmp_path / "both")


def test_a_worked_solution_is_no_bare_result(tmp_path):
    records = [
        {"problem": "?", "solution": "So.\n4", "answer": "4"},
        {"query": "?", "answer": "So.\n4"},
    ]
    output = chat(tmp_path, records, task="rl")
    assert [row["answer"] for row in rows_of(output)] == ["4", "So.\n4"]
    assert "needs the bare result. Prompts: 1." in manifest_of(output)["notices"][0]


def test_what_a_prompt_would_lose_stops_the_job(tmp_path):
    with pytest.raises(JobError, match="--allow_dropping tools"):
        chat(tmp_path, [PROMPTS[0] | {"tools": [TOOL]}])
    with pytest.raises(JobError, match="--allow_dropping system"):
        chat(tmp_path, [PROMPTS[0] | {"system": "Be brief."}], "inline")
    with pytest.raises(JobError, match="Roles must alternate"):
        chat(tmp_path, [{"prompt": TWO[:1] * 2, "answer": "1"}], "alternates")


def test_verl_gets_its_nested_columns_also_by_way_of_mix(tmp_path):
    own = {"data_source": "gsm8k", "reward_model": {"style": "rule", "ground_truth": "4"}}
    records = [{"id": 7, "prompt": said("2 and 2?"), **own}, {"id": 8, "question": "Why?"}]
    flags = {"keep": "id", "template_arguments": '{"enable_thinking": false}'}
    output = chat(tmp_path, records, trainer="verl", **flags)
    rows = pq.read_table(output / "train").drop_columns("prompt_length").to_pylist()
    assert rows == [
        {"prompt": said("2 and 2?"), **own, "extra_info": {"id": 7, "index": 0}},
        {
            "prompt": said("Why?"),
            "data_source": "",
            "extra_info": {"id": 8, "index": 1},
            "reward_model": {"style": "model", "ground_truth": ""},
        },
    ]
    settings = dict(shlex.split(line)[0].split("=", 1) for line in checked(output, "verl").settings)
    assert json.loads(settings["data.train_files"]) == list(map(str, (output / "train").iterdir()))
    assert settings["+data.apply_chat_template_kwargs.enable_thinking"] == "false"
    longest = len(template_ids(said("2 and 2?"), add_generation_prompt=True))
    assert settings["data.max_prompt_length"] == str(longest)
    plain = chat(tmp_path, records, task="rl", output=tmp_path / "plain", **flags)
    assert "`beam-jobs convert --for verl`" in faults(plain, "verl")
    run("mix", input=plain, weights=1, trainer="verl", output=tmp_path / "mixed")
    mixed = pq.read_table(tmp_path / "mixed/train").to_pylist()
    assert {row["extra_info"]["id"]: row["reward_model"] for row in mixed} == {
        row["extra_info"]["id"]: row["reward_model"] for row in rows
    }


def _sequences(row, trainer):
    """Each one's tokens and targets, as the model is given them."""
    ids = row["input_ids"]
    if trainer == "megatron_bridge":
        ends = [*row["seq_start_id"][1:], len(ids)]
        for start, stop in zip(row["seq_start_id"], ends, strict=True):
            targets = np.where(row["loss_mask"][start : stop - 1], ids[start + 1 : stop], -100)
            yield ids[start : stop - 1], targets
        return
    if trainer == "mindformers":
        ends, targets = np.unique(row["actual_seq_len"]), row["labels"]
    else:
        lengths = row.get("seq_lengths") or np.bincount(row["attention_mask"])[1:]
        ends, targets = np.cumsum(lengths), [*row["labels"][1:], -100]
    for start, stop in zip([0, *ends], ends, strict=False):
        yield ids[start:stop], targets[start:stop]


@pytest.mark.parametrize("trainer", ["trl", "megatron_bridge", "mindspeed", "mindformers"])
def test_each_sequence_of_a_pack_is_padded_to_a_multiple(tmp_path, trainer):
    plain = rows_of(chat(tmp_path, CHATS))
    output = chat(tmp_path, CHATS, trainer=trainer, fit="pack", max_length=256, pad_multiple=8)
    found = [one for row in rows_of(output) for one in _sequences(row, trainer)]
    assert all(len(ids) % 8 == 0 for ids, _ in found)
    assert max(len(row["input_ids"]) for row in rows_of(output)) <= 256
    taught = [lesson(*one) for one in found if max(one[1]) >= 0]
    assert sorted(taught) == sorted(unshifted(row["input_ids"], row["labels"]) for row in plain)
    settings, counts = checked(output, trainer).settings, manifest_of(output)["counts"]
    places = sum(len(row["input_ids"]) for row in rows_of(output))
    assert counts["tokens_kept"] + counts["tokens_padded"] == places
    if trainer == "megatron_bridge":
        assert "    pad_seq_to_mult=8," in settings
        assert reference(chat_tokenizer()).eos_token_id in {ids[-1] for ids, _ in found}
