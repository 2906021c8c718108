"""Every field of a record is used, or counted, or stops the job, however it is spelt."""

import csv
import datetime
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.beam_jobs.chat.test_input import write
from tests.beam_jobs.chat.test_masks import END, TOOL, TOOL_USE, TWO
from tests.support.chats import chat, chat_tokenizer, said, template_ids, trained_in
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import BERT
from trainshards.core.chunk import UNUSED_FIELD
from trainshards.errors import JobError

ONE = {"prompt": "One?", "completion": "Two."}
PAIR = {"prompt": "One?", "chosen": "Two.", "rejected": "Six."}
BRIEF = said("One?", "Two.", system="Be brief.")
ARGUMENTS = {"a": 1, "b": "é"}
CALL_TEXT = json.dumps({"name": "add", "arguments": ARGUMENTS})
WITH_TOOLS = {"messages": [BRIEF[0], *TOOL_USE], "tools": [TOOL]}
THINKING = {"messages": [TWO[0], TWO[1] | {"reasoning_content": "Hm."}]}


def unused_in(output):
    counts = manifest_of(output)["counts"].items()
    return {n.removeprefix(UNUSED_FIELD): v for n, v in counts if n.startswith(UNUSED_FIELD)}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


# A record as some tool spells it, and the same in the plainest form.
SPELLINGS = {
    "query": ({"query": "One?", "response": "Two."}, ONE),
    "question": ({"Question": "One?", "ANSWER": "Two."}, ONE),
    "problem": ({"problem": "One?", "solution": "Two.", "answer": "2.0 cm"}, ONE),
    "input alone": ({"input": "One?", "output": "Two."}, ONE),
    "dolly": (
        {"instruction": "One?", "context": "Ann.", "response": "Two.", "category": "qa"},
        {"prompt": "One?\nAnn.", "completion": "Two."},
    ),
    "system_prompt": (ONE | {"system_prompt": "Be brief."}, {"messages": BRIEF}),
    "exchanges": ({"conversation": [{"human": "One?", "assistant": "Two."}]}, ONE),
    "xtuner": (
        {"conversation": [{"system": "Be brief.", "input": "One?", "output": "Two."}]},
        {"messages": BRIEF},
    ),
    "capitals": (
        {"messages": [{"Role": m["role"], "Content": m["content"]} for m in TWO[:2]]},
        ONE,
    ),
    "values": (
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in TWO[:2]]},
        ONE,
    ),
    "reasoning beside": (ONE | {"reasoning_content": "Hm."}, THINKING),
    "thinking block": (
        {
            "messages": [
                TWO[0],
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                        {"type": "text", "text": "Two."},
                    ],
                ),
            ]
        },
        THINKING,
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "x"}}],
            "tools": [
                {"input_schema" if n == "parameters" else n: v for n, v in TOOL["function"].items()}
            ],
            "messages": [
                TOOL_USE[0],
                turn(
                    "assistant",
                    [{"type": "tool_use", "id": "1", "name": "add", "input": ARGUMENTS}],
                ),
                turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": "RESULT"}]),
                TOOL_USE[3],
            ],
        },
        WITH_TOOLS,
    ),
    "tools on system": ({"messages": [BRIEF[0] | {"tools": [TOOL]}, *TOOL_USE]}, WITH_TOOLS),
    "dolci": (
        {
            "messages": [
                BRIEF[0] | {"functions": json.dumps([TOOL]), "function_calls": None},
                TOOL_USE[0],
                turn("assistant", None, function_calls='add(a=1, b="é")'),
                turn("environment", "RESULT"),
                TOOL_USE[3],
            ]
        },
        WITH_TOOLS,
    ),
    "thought before a call": (
        {
            "conversations": [
                {"from": "human", "value": "Sum?"},
                {"from": "function_call", "value": f"<think>Hm.</think>\n\n{CALL_TEXT}"},
            ]
        },
        {"messages": [TOOL_USE[0], TOOL_USE[1] | {"reasoning_content": "Hm."}]},
    ),
    "langchain": (
        {
            "messages": [
                TOOL_USE[0],
                turn("ai", "", tool_calls=[{"name": "add", "args": ARGUMENTS}]),
            ]
        },
        {"messages": TOOL_USE[:2]},
    ),
    "calls beside": ({"query": "Sum?", "tool_calls": f"[{CALL_TEXT}]"}, {"messages": TOOL_USE[:2]}),
    "responses": (
        {
            "messages": [
                TOOL_USE[0],
                {"type": "function_call", "call_id": "c", "name": "add", "arguments": ARGUMENTS},
                {"type": "function_call_output", "call_id": "c", "output": "RESULT"},
                TOOL_USE[3],
            ]
        },
        {"messages": TOOL_USE},
    ),
    "gemini": (
        {"messages": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in TWO[:2]]},
        ONE,
    ),
    "torchtune": (
        {
            "messages": [
                m | {"content": [{"type": "text", "content": m["content"]}]} for m in TWO[:2]
            ]
        },
        ONE,
    ),
    "orca": ({"question": "One?", "chosen": "Two.", "rejected": "Six."}, PAIR),
    "swift": ({"messages": TWO[:2], "rejected_response": "Six."}, PAIR),
    "swift's query": ({"query": "One?", "response": "Two.", "rejected_response": "Six."}, PAIR),
    "openai's pair": (
        {
            "input": {"messages": TWO[:1], "parallel_tool_calls": True},
            "preferred_output": TWO[1:2],
            "non_preferred_output": [turn("assistant", "Six.")],
        },
        PAIR,
    ),
    "sides as JSON": (
        {
            "chosen": json.dumps({"messages": TWO[:2], "tools": []}),
            "rejected": json.dumps({"messages": said("One?", "Six."), "tools": []}),
        },
        PAIR,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_tools_spelling_gives_the_plain_records_rows(tmp_path, name):
    record, plain = SPELLINGS[name]
    first, second = rows_of(chat(tmp_path, [plain, record], max_reject_fraction=0))
    assert first == second
    for suffix in ("csv", "tsv"):  # with JSON in the cells, and as pandas prints them
        source, output = write(tmp_path / f"in.{suffix}", [record]), tmp_path / suffix
        run("chat", input=source, tokenizer=chat_tokenizer(), output=output)
        assert rows_of(output) == [first], suffix


@pytest.mark.parametrize("name", ["lists.jsonl", "lists.json"])
def test_bare_lists(tmp_path, name):
    lines = [json.dumps(TWO), json.dumps(BRIEF)]
    text = f"[{','.join(lines)}]" if name.endswith(".json") else "\r\n".join(lines)
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    run("chat", input=tmp_path / name, tokenizer=chat_tokenizer(), output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [template_ids(TWO), template_ids(BRIEF)]


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"loss_weight": 0.0}, {"training": "FALSE"}, {"masked": True}, {"Train": 0}],
    ids=str,
)
def test_a_turn_that_is_marked_is_not_trained(tmp_path, mark):
    messages = [TWO[0] | mark, TWO[1] | mark, *TWO[2:]]
    assert trained_in(chat(tmp_path, [messages])) == [[f"Four.{END}"]]


MATTERING = {
    "passage": ONE | {"passage": "The book was written by Ann."},
    "source_text": ONE | {"source_text": "Eins?"},
    "source": ONE | {"source": "def f(x): return x"},
    "sources": ONE | {"sources": ["The book was written by Ann."]},
    "task": ONE | {"task": "Translate the sentence to French."},
    "材料": ONE | {"材料": "安"},
    "document": ONE | {"document": "One? It says Two."},
    "status": {"prompt": "Is it an error?", "completion": "No.", "status": "error"},
    "message.type": {"messages": [TWO[0], TWO[1] | {"type": "reasoning"}]},
    "excerpt": ONE | {"excerpt": "Two."},
    "reasoning": ONE | {"reasoning": "off"},
    "sample_type": ONE | {"sample_type": "negative_sample"},
    "rating": ONE | {"rating": "thumbs_down"},
    "correctness": ONE | {"correctness": [False]},
    "target": ONE | {"target": 42},
    "metadata": ONE | {"metadata": {"about": {"train": False}}},
    "message.metadata": {"messages": [TWO[0], TWO[1] | {"metadata": {"weight": 0}}]},
    "call.kw": {"messages": [TWO[0], turn("ai", "", tool_calls=[{"name": "f", "kw": {"a": 1}}])]},
    "is_correct": ONE | {"is_correct": False},
    "accepted": ONE | {"accepted": 0},
    "label": ONE | {"label": 0},
    "type": ONE | {"type": "rejected"},
    "sample_weight": ONE | {"sample_weight": 0.25},
    "image_url": ONE | {"image_url": "cat.png"},
    "chat_template_kwargs": ONE | {"chat_template_kwargs": {"enable_thinking": False}},
    "answer": ONE | {"answer": "Another."},
    "system": {"messages": BRIEF, "system": "Be long."},
    "context": {"messages": TWO, "context": "Ann."},
    "message.learn": {"messages": [TWO[0], TWO[1] | {"learn": False}]},
    "message.loss": {"messages": [TWO[0] | {"loss": True}, TWO[1]]},
    "message.refusal": {"messages": [TWO[0], TWO[1] | {"refusal": "I cannot."}]},
    "part.skip": {"messages": [TWO[0], turn("assistant", [{"text": "Two.", "skip": True}])]},
}


@pytest.mark.parametrize("name", MATTERING)
def test_a_field_that_may_matter_stops_the_job_until_it_is_named(tmp_path, name):
    with pytest.raises(JobError, match=rf"(?s)\n  {name}: .*--ignore_fields '?{name}"):
        chat(tmp_path, [ONE, MATTERING[name]])
    assert not (tmp_path / "out/manifest.json").exists()
    output = chat(tmp_path, [ONE, MATTERING[name]], ignore_fields=name)
    assert (len(rows_of(output)), unused_in(output)) == (2, {name: 1})


def test_any_name_with_text_or_a_switch_stops_the_job(tmp_path):
    chance = random.Random(0)
    names = ["x" + "".join(chance.choices("bcdfghjkvwz", k=6)) for _ in range(9)]
    values = [True, False, "Some more words.", ["a", "b"], {"a": "b"}, "no", "bad", 0, "1"]
    records = [ONE | {name: value} for name, value in zip(names, values, strict=True)]
    with pytest.raises(JobError, match=f"--ignore_fields {','.join(names)}"):
        chat(tmp_path, [{"id": 1} | ONE | {n: v for one in records for n, v in one.items()}])


BOOKKEEPING = {
    "id": 0,
    "prompt_id": "a1",
    "conversationId": "b",
    "source": "web",
    "dataset": "d",
    "score": 1,
    "score_chosen": 0,
    "chosen-rating": 4.5,
    "helpfulness": 0,
    "num_turns": 1,
    "timestamp": "2026-01-01",
    "created_at": 17,
    "@timestamp": "now",
    "model": "m",
    "lang": "en",
    "category": "qa",
    "tags": ["a", "b"],
    "meta": {"a": "b"},
    "perplexity": 12.5,
    "row_number": 1,
    "id_str": "x",
    "编号": 1,
    "label_source": "m",
    "pass_rate": 0.0,
    "rm_score_avg": 1.0,
    "scraped_on": "2026-01-01T10:00:00Z",
    "subcategory": "Math & Logic",
    "hashed_ip": "0a" * 32,
    "total_tokens": 1,
    "url": "https://a.example/?q=1",
    "来源": "知乎",
    "extra_info": {"index": 0, "question": "Why?", "answer": "It is so."},
    "text": "### Question\nOne?\n### Answer\nTwo.",
    "first_turn": "One?",
}


def test_bookkeeping_stops_nothing_and_is_listed(tmp_path):
    stamped = [one | {"timestamp": 1, "name": "Ann"} for one in TWO[:2]]
    records = [ONE | BOOKKEEPING | {"empty": "", "none": None}] * 2 + [{"messages": stamped}]
    source = write(tmp_path / "in.json", records)
    ended = command("chat", input=source, tokenizer=chat_tokenizer(), output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [template_ids(TWO[:2])] * 3
    expected = dict.fromkeys([*BOOKKEEPING, "message.timestamp"], 2) | {"message.name": 1}
    assert unused_in(tmp_path / "out") == expected
    assert all(f"{name} ({count})" in ended.stdout for name, count in expected.items())


def test_tables_list_the_same_fields(tmp_path):
    import pandas

    records = [ONE | {"id": n, "score": n, "label": n > 0} for n in range(3)]
    expected = rows_of(chat(tmp_path, records))
    pandas.DataFrame(records).to_csv(tmp_path / "pandas.csv")  # with its nameless index
    with open(tmp_path / "excel.csv", "w", encoding="utf-8-sig", newline="") as file:
        rows = [[str(v).upper() if type(v) is bool else v for v in r.values()] for r in records]
        csv.writer(file, delimiter=";").writerows([map(str.title, records[0]), *rows])
    times = pa.array([datetime.datetime(2026, 1, 1)] * 3, pa.timestamp("ns", "UTC"))
    pq.write_table(pa.Table.from_pylist(records).append_column("at", times), tmp_path / "t.parquet")
    for name in ("pandas.csv", "excel.csv", "t.parquet"):
        output = tmp_path / f"{name}-rows"
        run("chat", input=tmp_path / name, tokenizer=chat_tokenizer(), output=output)
        assert rows_of(output) == expected and len(expected) == 2
        assert {n.lower(): v for n, v in unused_in(output).items()}.items() >= {
            ("id", 2),
            ("score", 2),
        }


def test_mapped_fields_are_used(tmp_path):
    messages = [TWO[0], TWO[1] | {"learn": False}, *TWO[2:]]
    records = [
        {"chat": messages, "meta": {"persona": "Be brief."}},
        ONE | {"passage": "Ann.", "good": 1},
        ONE | {"good": 0},
    ]
    names = "chat=messages,message.learn=loss,meta.persona=system,Passage=context,good=kto_tag"
    output = chat(tmp_path, records, map_fields=names)
    assert ids_of(output) == [
        template_ids([BRIEF[0], *TWO]),
        template_ids(said("One?\nAnn.", "Two.")),
    ]
    assert trained_in(output) == [[f"Four.{END}"], [f"Two.{END}"]]
    assert unused_in(output) == {}
    for name, values in (("is_bad", [False, "TRUE"]), ("kto_tag", ["good", "bad"])):
        records = [{"prompt": "?", "completion": f"{n}", "x": one} for n, one in enumerate(values)]
        assert trained_in(chat(tmp_path, records, map_fields=f"x={name}")) == [[f"0{END}"]]
    with pytest.raises(JobError, match=r"NEW is one of: .*context"):
        chat(tmp_path, records, map_fields="passage=background")


def test_ignoring_a_records_field_leaves_a_messages_alone(tmp_path):
    messages = [TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]]
    output = chat(tmp_path, [{"messages": messages, "weight": 2}], ignore_fields="weight")
    assert trained_in(output) == [[f"Four.{END}"]]


def test_flags_take_paths_and_what_lies_beside_is_accounted_for(tmp_path):
    record = {"data": {"turns": TWO[:2], "id": 3}}
    flags = {"prompt_field": "data.turns.0.content", "completion_field": "data.turns.-1.content"}
    output = chat(tmp_path, [record], **flags)
    assert ids_of(output) == [template_ids(TWO[:2])]
    assert set(unused_in(output)) == {"data.id", "data.turns.0.role", "data.turns.1.role"}
    with pytest.raises(JobError, match=r"\n  data\.turns\.1: "):
        chat(tmp_path, [{"data": {"turns": TWO}}], **flags)
    with pytest.raises(JobError, match="the fields of 'data' are: id"):
        chat(tmp_path, [{"data": {"id": 3}}], **flags)


def test_a_pair_with_other_names(tmp_path):
    record = {"question": "One?", "response_j": "Two.", "response_k": "Six."}
    with pytest.raises(JobError, match="--chosen_field and --rejected_field"):
        chat(tmp_path, [record])
    named = rows_of(
        chat(tmp_path, [record], chosen_field="response_j", rejected_field="response_k")
    )
    assert named == rows_of(chat(tmp_path, [PAIR]))


def test_a_field_that_is_kept_or_split_by_is_used(tmp_path):
    records = [ONE | {"hint": f"h{n}", "owner": f"o{n}"} for n in range(20)]
    output = chat(tmp_path, records, keep="hint", split_by="owner", validation_fraction=0.5)
    hints = [
        row["hint"] for split in ("train", "validation") for row in rows_of(output, None, split)
    ]
    assert (sorted(hints), unused_in(output)) == (sorted(one["hint"] for one in records), {})


def test_keeping_one_field_of_an_object_does_not_excuse_the_others(tmp_path):
    with pytest.raises(JobError, match=r"--ignore_fields doc\.passage"):
        chat(tmp_path, [ONE | {"doc": {"id": "d", "passage": "Ann."}}], keep="doc.id")


def test_records_past_the_limit_neither_count_nor_stop_the_job(tmp_path):
    records = [ONE | {"label": False}, ONE | {"id": 1}, ONE | {"id": 2, "passage": "Ann."}]
    output = chat(tmp_path, records, limit=2)
    counts = manifest_of(output)["counts"]
    assert (counts["records_read"], counts["records_filtered"], counts["rows_written"]) == (2, 1, 1)
    assert unused_in(output) == {"id": 1}


def test_a_reply_tree_is_named(tmp_path):
    tree = {"prompt": {"role": "prompter", "text": "One?", "replies": []}}
    assert "a tree of replies" in reasons_by_position(chat(tmp_path, [tree, ONE]))[1]


def test_dialog_reads_the_same_shapes_by_the_same_rules(tmp_path):
    def rows(*records, **flags):
        source = write(tmp_path / "in.json", list(records))
        run("dialog", input=source, tokenizer=BERT, output=tmp_path / "d", overwrite=True, **flags)
        return rows_of(tmp_path / "d")

    (plain,) = rows({"context": ["One?"], "target": "Two."})
    names = ("query", "exchanges", "values", "swift")
    bad = ONE | {"kto_tag": False}
    muted = {"messages": [*TWO[:3], TWO[3] | {"loss": False}]}
    assert rows(*(SPELLINGS[name][0] for name in names), bad, muted) == [plain] * 5
    with pytest.raises(JobError, match=r"--ignore_fields message\.learn"):
        rows(MATTERING["message.learn"])
    assert rows(MATTERING["passage"], ignore_fields="passage") == [plain]
