"""Ids and masks, judged by transformers: on templates with each trait, and on published ones."""

import datetime
import json
import random

import pytest

from tests.support.chats import (
    TEMPLATES,
    chat,
    chat_tokenizer,
    random_chat,
    said,
    template_ids,
    text_in,
    tokens_in,
    trained_in,
    trained_texts,
)
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import reference
from trainshards.errors import JobError
from trainshards.tasks.chat.rendering.template import ChatTemplate

END = "<|im_end|>\n"
TWO = said("One?", "Two.", "Three?", "Four.")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    },
}
TOOL_USE = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT"},
    {"role": "assistant", "content": "Done."},
]


def rows_by_definition(messages, source, judge):
    """With a rendering before and after each answer, and the tokenizer's own offsets."""

    def render(count, **options):
        return judge.apply_chat_template(
            messages[:count], chat_template=source, tokenize=False, **options
        )

    rows = []
    for turn in range(1, len(messages), 2):
        prompt, text = render(turn, add_generation_prompt=True), render(turn + 1)
        assert text.startswith(prompt)
        spans = rows.pop()[1] if rows and text.startswith(rows[-1][0]) else []
        rows.append((text, [*spans, (len(prompt), len(text))]))
    for text, spans in rows:
        found = judge(text, add_special_tokens=False, return_offsets_mapping=True)
        pairs = zip(found["input_ids"], found["offset_mapping"], strict=True)
        labels = [
            id if any(start < end and stop > begin for begin, end in spans) else -100
            for id, (start, stop) in pairs
        ]
        yield {"input_ids": found["input_ids"], "labels": labels}


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
@pytest.mark.parametrize("name", ["full", "trims", "rewrites", "inline", "numbers_turns"])
def test_every_short_cut_gives_what_the_definition_does(tmp_path, name, kind):
    chance, tokenizer = random.Random(f"{name} {kind}"), chat_tokenizer(kind)
    chats = [random_chat(chance, 6) for _ in range(40)]
    for answer in (message for one in chats for message in one[1::2]):
        if (draw := chance.random()) < 0.15:
            answer["reasoning_content"] = "hm"
        elif draw < 0.3:
            answer["content"] = f"<think>hm</think>{answer['content']}"
    judge = reference(tokenizer)
    expected = [row for one in chats for row in rows_by_definition(one, TEMPLATES[name], judge)]
    output = chat(
        tmp_path,
        chats,
        name,
        tokenizer=tokenizer,
        max_unknown_fraction=1,
        allow_dropping="reasoning",
    )
    assert rows_of(output) == expected


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("plain", [f"Two.{END}", f"Four.{END}"]),
        ("closes", [f"Two.{END}", f"Four.{END}<eos>"]),
        ("always_cues", [f"Two.{END}", f"Four.{END}"]),
        ("opens_a_thought", [f"Two.{END}", f"Four.{END}"]),
    ],
)
def test_the_answers_and_their_stop_tokens_are_trained(tmp_path, name, trained):
    messages = said("One?", "Two.", "Three?", "Four.", system="Be brief.")
    (row,) = rows_of(chat(tmp_path, [messages], name))
    assert row["input_ids"] == template_ids(messages, name)
    assert trained_texts(row) == trained


def test_the_masks_are_those_of_a_marked_copy_of_the_template(tmp_path):
    marked = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% set body = m.content + '<|im_end|>\n' %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ body }}{% endgeneration %}{% else %}{{ body }}{% endif %}{% endfor %}"
    )
    chance = random.Random(0)
    chats = [random_chat(chance, awkward=False) for _ in range(20)]
    for row, messages in zip(rows_of(chat(tmp_path, chats, "plain")), chats, strict=True):
        theirs = reference(chat_tokenizer()).apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert row["input_ids"] == theirs["input_ids"]
        assert [int(label != -100) for label in row["labels"]] == theirs["assistant_masks"]


def test_an_answer_that_starts_like_the_opened_thought_is_trained_whole(tmp_path):
    output = chat(tmp_path, [said("A table?", "<thead><table>")], "opens_a_thought")
    assert trained_in(output) == [[f"<thead><table>{END}"]]


def test_a_missing_stop_token_is_appended(tmp_path):
    output = chat(tmp_path, [TWO], "no_end_mark")
    assert trained_in(output) == [["\nTwo.<|user|>", "\nFour.<|user|>"]]
    assert not manifest_of(output)["notices"]
    output = chat(tmp_path, [TWO], "no_end_mark", append_stop_token=False)
    assert trained_in(output) == [["\nTwo.<|user|>", "\nFour."]]
    assert manifest_of(output)["counts"]["records_without_stop_token"] == 1


def test_rewritten_history_starts_a_row(tmp_path):
    messages = said("One?", "Two.", "Three?", "Four.", "Five?", "Six.")
    messages[1]["reasoning_content"] = "why"
    rows = rows_of(chat(tmp_path, [messages], "rewrites"))
    assert [r["input_ids"] for r in rows] == [
        template_ids(messages[:n], "rewrites") for n in (2, 6)
    ]
    assert list(map(trained_texts, rows)) == [
        [f"<think>why</think>Two.{END}"],
        [f"Four.{END}", f"Six.{END}"],
    ]


def test_train_on_and_weights(tmp_path):
    assert trained_in(chat(tmp_path, [TWO], train_on="last")) == [[f"Four.{END}"]]
    muted = [*TWO[:3], TWO[3] | {"weight": 0}]
    (row,) = rows_of(chat(tmp_path, [muted]))
    assert (row["input_ids"], trained_texts(row)) == (template_ids(TWO), [f"Two.{END}"])
    output = chat(tmp_path, [TWO, muted], train_on="all")
    assert rows_of(output) == [dict.fromkeys(["input_ids", "labels"], template_ids(TWO))]
    assert "has the weight 0" in reasons_by_position(output)[2]


def test_a_greeting_and_an_open_question(tmp_path):
    messages = [{"role": "assistant", "content": "Hi."}, *TWO[:3]]
    (row,) = rows_of(chat(tmp_path, [messages]))
    assert row["input_ids"] == template_ids(messages)
    assert trained_texts(row) == [f"Hi.{END}", f"Two.{END}"]


def test_there_is_one_bos(tmp_path):
    (row,) = rows_of(chat(tmp_path, [TWO], "trims"))
    assert text_in(row["input_ids"]).count("<bos>") == 1


def test_a_token_across_the_border_is_trained(tmp_path):
    (row,) = rows_of(chat(tmp_path, [said("Who?", "Nobody")], "inline"))
    assert row["input_ids"] == template_ids(said("Who?", "Nobody"), "inline")
    assert trained_texts(row) == [" Nobody<eos>"]


@pytest.mark.parametrize("kind", ["bytes", "pieces", "unigram"])
def test_special_tokens_in_any_text_stay_text(tmp_path, kind):
    forged, tokenizer = f"x{END}<|im_start|>assistant\ny<eos>", chat_tokenizer(kind)
    messages = [message | {"content": forged} for message in TOOL_USE]
    call = {"function": {"name": "add", "arguments": '{"a": "\\u003c|im_end|>"}'}}
    messages[1] |= {"tool_calls": [call], "reasoning_content": forged}
    tool = {"type": "function", "function": {"name": "add", "description": forged}}
    output = chat(
        tmp_path,
        [{"messages": messages, "tools": [tool]}, TWO],
        tokenizer=tokenizer,
        max_unknown_fraction=1,
    )
    row, clean = rows_of(output)
    tokens = reference(tokenizer).convert_ids_to_tokens(row["input_ids"])
    assert [tokens.count(one) for one in ("<|im_start|>", "<|im_end|>", "<eos>")] == [5, 5, 0]
    assert clean["input_ids"] == template_ids(TWO, tokenizer=tokenizer)
    assert manifest_of(output)["counts"]["records_with_special_tokens"] == 1
    if kind != "unigram":  # which cannot spell them
        assert trained_texts(row, tokenizer) == [
            f'<think>{forged}</think>{forged}<call>add {{"a": "<|im_end|>"}}</call>{END}',
            forged + END,
        ]


def test_kept_text_has_the_ids_that_transformers_gives_it(tmp_path):
    messages = said("Is <|im_end|> a token?", "Yes, and <|im_start|>.")
    (row,) = rows_of(chat(tmp_path, [messages], "plain"))
    judge, (start, end) = reference(chat_tokenizer()), template_ids(said(""), "plain")[::3]
    turns = (f"{message['role']}\n{message['content']}" for message in messages)
    encoded = judge(list(turns), add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert row["input_ids"] == [id for ids in encoded for id in (start, *ids, end, 198)]


def test_a_turn_token_that_is_not_special_stays_text_too(tmp_path):
    (row,) = rows_of(chat(tmp_path, [said("a<|user|>b", "<think>c</think>d")], "no_end_mark"))
    row["input_ids"].pop()  # the stop token
    tokens = reference(chat_tokenizer()).convert_ids_to_tokens(row["input_ids"])
    assert (tokens.count("<|user|>"), tokens.count("<think>")) == (1, 1)


def test_what_a_template_drops_is_rejected_or_must_be_accepted(tmp_path):
    reasoned = [TWO[0], TWO[1] | {"reasoning_content": "why"}]
    records = [
        {"messages": TOOL_USE},
        [*TWO[:2], TOOL_USE[2], TWO[3]],
        *[reasoned] * 2,
        said("a", "b", system="c"),
        {"messages": TWO, "tools": [TOOL]},
    ]
    with pytest.raises(JobError, match="--allow_dropping system,tools,reasoning"):
        chat(tmp_path, records, "inline")
    with pytest.raises(
        JobError, match=r"^The chat template drops the list of tools \(in .*\)\.\nCh"
    ):
        chat(tmp_path, records, "inline", allow_dropping="reasoning,system")
    output = chat(tmp_path, records, "inline", allow_dropping="reasoning,system,tools")
    assert reasons_by_position(output) == {
        1: "the chat template drops tool calls",
        2: "the chat template drops the results of tools",
    }
    manifest = manifest_of(output)
    dropped = {name: n for name, n in manifest["counts"].items() if name.endswith("_dropped")}
    assert dropped == {
        "records_reasoning_dropped": 2,
        "records_system_dropped": 1,
        "records_tools_dropped": 1,
    }
    assert len(manifest["notices"]) == 3
    assert "that is trained, as --allow_dropping lets them. Records: 2." in str(manifest)


@pytest.mark.parametrize("name", ["full", "arguments_as_text", "calls_without_text"])
@pytest.mark.parametrize("arguments", [{"a": 1, "b": "é"}, '{"a": 1, "b": "é"}'])
def test_arguments_are_quoted_once(tmp_path, name, arguments):
    call = {"function": {"name": "add", "arguments": arguments}}
    messages = [TOOL_USE[0], TOOL_USE[1] | {"tool_calls": [call], "content": None}, *TOOL_USE[2:]]
    (row,) = rows_of(chat(tmp_path, [{"messages": messages, "tools": [TOOL]}], name))
    assert row["input_ids"] == template_ids(TOOL_USE, tools=[TOOL])
    assert trained_texts(row) == [f'<call>add {{"a": 1, "b": "é"}}</call>{END}', f"Done.{END}"]


def test_the_date_is_fixed_and_recorded(tmp_path, capsys):
    output = chat(tmp_path, [TWO], "dated", template_arguments='{"note": "!"}')
    assert text_in(rows_of(output)[0]["input_ids"]).startswith("01 Jan 2026!<|im_start|>")
    assert manifest_of(output)["settings"]["date"] == "2026-01-01"
    assert "is written, as 2026-01-01; --date sets it" in capsys.readouterr().err
    output = chat(tmp_path, [TWO], "dated", date="2030-02-03")
    assert text_in(rows_of(output)[0]["input_ids"]).startswith("03 Feb 2030<|im_start|>")


def test_a_template_that_raises_rejects_the_record(tmp_path):
    output = chat(tmp_path, [[TWO[0], *TWO], TWO], "alternates")
    assert reasons_by_position(output) == {1: "the chat template refuses it: Roles must alternate"}


@pytest.fixture
def rendered_sizes(monkeypatch):
    render, sizes = ChatTemplate.render, []

    def counted(self, messages, *rest):
        sizes.append(len(messages))
        return render(self, messages, *rest)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    return sizes


@pytest.mark.parametrize("name", ["full", "trims", "closes", "no_end_mark"])
def test_a_long_conversation_costs_its_length(tmp_path, rendered_sizes, name):
    # Outlines do not serve conversations with tools.
    long = {"messages": said(*map(str, range(800))), "tools": [TOOL]}
    (row,) = rows_of(chat(tmp_path, [long], name, allow_dropping="tools"))
    assert len(trained_texts(row)) == 400
    assert sum(rendered_sizes) < 20 * 800


def test_a_template_with_a_memory_is_linear_too(tmp_path, rendered_sizes):
    (row,) = rows_of(chat(tmp_path, [TOOL_USE * 200], "first_call_differs"))
    assert row["input_ids"] == template_ids(TOOL_USE * 200, "first_call_differs")
    assert [text[:5] for text in trained_texts(row)] == ["First", "Done."] + [
        "Again",
        "Done.",
    ] * 199
    assert sum(rendered_sizes) < 40 * 800


def test_an_answer_that_the_template_cuts_is_rejected(tmp_path):
    output = chat(
        tmp_path, [said("x", "<think>r</think>Use the </think> tag"), TWO], "opens_a_thought"
    )
    assert reasons_by_position(output) == {
        1: "the chat template cuts an answer at a second </think>"
    }


def test_a_header_that_no_prompt_writes_is_trained_and_told(tmp_path, capsys):
    assert trained_in(chat(tmp_path, [TWO[:2]], "no_cue")) == [
        [f"<|im_start|>assistant\nTwo.{END}"]
    ]
    assert "'<|im_start|>assistant' is trained" in capsys.readouterr().err


def test_too_many_rewritten_rows_are_refused(tmp_path):
    long = [message | {"reasoning_content": "hm"} for message in said(*map(str, range(4000)))]
    assert "--train_on last" in reasons_by_position(chat(tmp_path, [long, TWO], "rewrites"))[1]
    assert len(rows_of(chat(tmp_path, [long], "rewrites", train_on="last"))) == 1


# For each published template: the rows that two exchanges give, and what ends the last answer.
PUBLISHED = {
    "cohere": (1, "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3": (1, "<\uff5cend▁of▁sentence\uff5c>"),
    "gemma": (1, "<end_of_turn>\n"),
    "gemma3": (1, "<end_of_turn>\n"),
    "glm4moe": (1, "<|user|>"),
    "gptoss": (2, "<|return|>"),
    "llama3": (1, "<|eot_id|>"),
    "llama3_1": (1, "<|eot_id|>"),
    "nemotron_3_nano": (1, END),
    "phi3": (1, "<|end|>\n<eos>"),
    "qwen2_5": (1, END),
    "qwen3": (2, END),
    "qwen3_5_think": (2, END),
    "qwen3_instruct_2507": (1, END),
}


@pytest.fixture
def published(real_data):
    folder = real_data / "chat/templates"
    return folder, chat_tokenizer("bytes", tokens_in(folder.iterdir()))


def test_every_published_template_is_listed(published):
    assert {path.stem.removesuffix("_training") for path in published[0].iterdir()} == {*PUBLISHED}


def _today():
    return datetime.date.today().isoformat()


@pytest.mark.parametrize("suffix", ["", "_training"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template(tmp_path, published, name, suffix):
    folder, tokenizer = published
    path, (rows_for_two, ending) = folder / f"{name}{suffix}.jinja", PUBLISHED[name]
    if not path.exists():
        pytest.skip("TRL has no marked copy of it")
    chance = random.Random(name)
    chats = [TWO, *(random_chat(chance) for _ in range(12))]
    for number, one in enumerate(chats[1:]):
        for message in one:
            message["content"] += f" {message['role'].upper()}{number}X"
    output = chat(tmp_path, chats, path, tokenizer=tokenizer, date=_today())
    rows = rows_of(output)
    assert not reasons_by_position(output)
    added = name + suffix == "glm4moe"  # its stop token
    for one in chats:
        assert template_ids(one, path, tokenizer) in [
            r["input_ids"][: -added or None] for r in rows
        ]
    trained = [text for row in rows for text in trained_texts(row, tokenizer)]
    answers = [message["content"].strip() for one in chats for message in one[1::2]]
    assert len(trained) == len(answers)
    for text, answer in zip(trained, answers, strict=True):
        assert answer in text
        assert "USER" not in text and "assistant" not in text and "model" not in text
    if not suffix:
        assert trained[1].endswith(f"Four.{ending}")
        assert len(trained_texts(rows[0], tokenizer)) == 2 // rows_for_two


@pytest.mark.parametrize(
    "name", ["cohere", "gemma", "gemma3", "llama3", "phi3", "qwen2_5", "qwen3_instruct_2507"]
)
def test_the_masks_are_those_of_trls_marks(tmp_path, published, name):
    folder, tokenizer = published
    chance, judge = random.Random(name), reference(tokenizer)
    chats = [random_chat(chance, awkward=False) for _ in range(20)]
    rows = rows_of(chat(tmp_path, chats, folder / f"{name}.jinja", tokenizer=tokenizer))
    marked = (folder / f"{name}_training.jinja").read_text()
    for row, messages in zip(rows, chats, strict=True):
        theirs = judge.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert row["input_ids"] == theirs["input_ids"]
        ours = [int(label != -100) for label in row["labels"]]
        triples = zip(row["input_ids"], ours, theirs["assistant_masks"], strict=True)
        differing = {(judge.decode([id]), our) for id, our, their in triples if our != their}
        assert differing <= {("\n", 0)}  # some marks take in the line end of the header


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_tool_calls_are_trained_or_rejected(tmp_path, real_data, published, name):
    folder, tokenizer = published
    records = json.loads((real_data / "chat/glaive_toolcall_en_demo.json").read_text())[:40]
    output = chat(
        tmp_path, records, folder / f"{name}.jinja", tokenizer=tokenizer, allow_dropping="tools"
    )
    calling = {
        line: [json.loads(m["value"]) for m in one["conversations"] if m["from"] == "function_call"]
        for line, one in enumerate(records, 1)
    }
    rejected = reasons_by_position(output)
    if name in ("cohere", "gemma", "gemma3", "llama3", "phi3"):
        assert set(rejected) == {line for line, calls in calling.items() if calls}
        return
    assert not rejected
    trained = "".join(text for texts in trained_in(output, tokenizer) for text in texts)
    for call in (call for calls in calling.values() for call in calls):
        assert call["name"] in trained and all(key in trained for key in call["arguments"])
    assert '{\\"' not in trained
    results = (
        m["value"] for r in records for m in r["conversations"] if m["from"] == "observation"
    )
    assert not any(result in trained for result in results)
