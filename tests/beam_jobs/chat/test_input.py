"""Each shape of record, in each kind of file, and the records that cannot be used."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.beam_jobs.chat.test_masks import END, TOOL, TOOL_USE, TWO
from tests.support.chats import chat, chat_tokenizer, said, template_ids, trained_texts
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, reasons_by_position, rows_of
from tests.support.tokenizers import GPT2, reference
from trainshards.errors import JobError
from transforms import FilterRows, LayOutChat, MapRows, ReadChats, TokenizeChat

WITH_SYSTEM = said("One?", "Two.", "Three?", "Four.", system="Be brief.")
SHARE_GPT = [
    {"from": name, "value": message["content"]}
    for name, message in zip(["human", "gpt"] * 2, TWO, strict=True)
]
SHAPES = {
    "openai": {"messages": WITH_SYSTEM},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in WITH_SYSTEM]
    },
    "sharegpt": {"conversations": SHARE_GPT, "system": "Be brief.", "tools": "[]"},
    "alpaca": {
        "instruction": "Three?",
        "input": "",
        "output": "Four.",
        "system": "Be brief.",
        "history": [["One?", "Two."]],
    },
    "lists": {"prompt": WITH_SYSTEM[:-1], "completion": WITH_SYSTEM[-1:]},
    "list and text": {"prompt": WITH_SYSTEM[:-1], "completion": "Four."},
}


def write(path, records):
    if path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        spelled = json.dumps if path.suffix == ".csv" else repr  # pandas prints lists
        with open(path, "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, records[0], delimiter="," if spelled != repr else "\t")
            writer.writeheader()
            for one in records:
                writer.writerow(
                    {n: v if isinstance(v, str) else spelled(v) for n, v in one.items()}
                )
    return path


@pytest.mark.parametrize("suffix", ["json", "parquet", "arrow", "csv", "tsv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_file(tmp_path, shape, suffix):
    source = write(tmp_path / f"in.{suffix}", [SHAPES[shape]] * 2)
    run("chat", input=source, tokenizer=chat_tokenizer(), output=tmp_path / "out")
    assert ids_of(tmp_path / "out") == [template_ids(WITH_SYSTEM)] * 2


def test_nested_columns_lose_the_nulls_that_parquet_adds(tmp_path):
    other = json.loads(json.dumps([TOOL_USE, TOOL]).replace('"a"', '"z"'))
    pairs = [(TOOL_USE, TOOL), other]
    source = write(tmp_path / "in.parquet", [{"messages": m, "tools": [t]} for m, t in pairs])
    run("chat", input=source, tokenizer=chat_tokenizer(), output=tmp_path / "out")
    first, second = map(reference(chat_tokenizer()).decode, ids_of(tmp_path / "out"))
    assert ids_of(tmp_path / "out")[0] == template_ids(TOOL_USE, tools=[TOOL])
    assert "null" not in first + second and '"z": 1' in second


def test_sharegpt_tool_use(tmp_path):
    call = json.dumps(TOOL_USE[1]["tool_calls"][0]["function"])
    turns = [
        ("human", "Sum?"),
        ("function_call", call),
        ("observation", "RESULT"),
        ("gpt", "Done."),
    ]
    record = {
        "conversations": [{"from": name, "value": text} for name, text in turns],
        "tools": json.dumps([TOOL["function"]]),
    }
    assert ids_of(chat(tmp_path, [record])) == [template_ids(TOOL_USE, tools=[TOOL])]


def test_named_fields_and_a_default_system_message(tmp_path):
    records = [{"q": "Sum?", "a": 4}, {"q": "x", "a": "y", "system": "Own.", "context": "z"}]
    output = chat(tmp_path, records, prompt_field="q", completion_field="a", system="Usual.")
    expected = [said("Sum?", "4", system="Usual."), said("x\nz", "y", system="Own.")]
    assert ids_of(output) == list(map(template_ids, expected))
    with pytest.raises(JobError, match=r"set --prompt_field and --completion_field .*: q, a"):
        chat(tmp_path, records[:1], max_reject_fraction=0)


def test_alpacas_input_follows_its_instruction(tmp_path):
    output = chat(tmp_path, [{"instruction": "Add.", "input": "1, 2", "output": "3"}])
    assert ids_of(output) == [template_ids(said("Add.\n1, 2", "3"))]


MIXED = [
    {"messages": TOOL_USE, "tools": [TOOL]},
    json.loads(json.dumps({"messages": TOOL_USE, "tools": [TOOL]}).replace('"a"', '"z"')),
    {"messages": said('It\'s "one"} {', "a\nb")},
    SHAPES["parts"],
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "records",
    [
        MIXED,
        [SHAPES["alpaca"] | {"history": [["a", "b"], ["c", "d"]]}],
        [SHAPES["lists"], {"prompt": TWO[:1], "completion": [TWO[1] | {"reasoning_content": "r"}]}],
        [{"conversations": SHARE_GPT[:3], "chosen": SHARE_GPT[3], "rejected": SHARE_GPT[1]}],
    ],
    ids=["mixed", "history", "lists", "pairs"],
)
def test_files_as_datasets_and_pandas_save_them(tmp_path, records):
    import datasets
    import pandas

    expected = rows_of(chat(tmp_path, records))
    data = datasets.Dataset.from_json(str(tmp_path / "chats.jsonl"), cache_dir=tmp_path / "cache")
    savers = {
        "in.parquet": data.to_parquet,
        "saved": data.save_to_disk,
        "pandas.csv": pandas.DataFrame(records).to_csv,
        "datasets.csv": data.to_csv,
    }
    for name, save in savers.items():
        save(str(tmp_path / name))
        output = tmp_path / f"{name}-rows"
        run("chat", input=tmp_path / name, tokenizer=chat_tokenizer(), output=output)
        assert rows_of(output) == expected, name


def test_contents_that_were_printed_as_json_are_rejected(tmp_path):
    quoted = [message | {"content": json.dumps(message["content"])} for message in TWO]
    source = write(tmp_path / "in.tsv", [{"messages": quoted}])
    with pytest.raises(JobError, match="may be JSON in quotes"):
        run("chat", input=source, tokenizer=chat_tokenizer(), output=tmp_path / "out")


def test_an_answer_that_looks_like_messages_is_text(tmp_path):
    answers = [json.dumps(TWO), '[{"value": 1}]', '[{"from": "A", "to": "B"}]']
    records = [{"prompt": "JSON?", "completion": answer} for answer in answers]
    expected = [template_ids(said("JSON?", answer)) for answer in answers]
    assert ids_of(chat(tmp_path, records)) == expected
    flags = {"tokenizer": chat_tokenizer(), "output": tmp_path / "table", "max_reject_fraction": 1}
    run("chat", input=write(tmp_path / "in.csv", records), **flags)
    assert ids_of(tmp_path / "table") == expected[1:]
    assert "a conversation of its own" in reasons_by_position(tmp_path / "table")[2]


def test_a_completion_goes_on_from_its_prompt(tmp_path):
    records = [
        {"prompt": TWO[:2], "completion": TWO[2:]},
        {"messages": TWO[:3], "completion": "Four."},
        {"prompt": TOOL_USE[:2], "completion": TOOL_USE[2:]},
    ]
    assert ids_of(chat(tmp_path, records)) == list(map(template_ids, [TWO, TWO, TOOL_USE]))


def test_a_tools_result_may_be_any_json(tmp_path):
    result = [{"type": "cafe", "name": "X"}]
    given, as_text = (
        [*TOOL_USE[:2], TOOL_USE[2] | {"content": one}, TOOL_USE[3]]
        for one in (result, json.dumps(result))
    )
    assert ids_of(chat(tmp_path, [given])) == [template_ids(as_text)]


OTHER = {"role": "assistant", "content": "Five."}
TRANSCRIPT = "\n\nHuman: One?\n\nAssistant: Two.\n\nHuman: Three?\n\nAssistant: "
PAIRS = [
    {"prompt": TWO[:3], "chosen": "Four.", "rejected": "Five."},
    {"prompt": TWO[:3], "chosen": TWO[3:], "rejected": [OTHER]},
    {"chosen": TWO, "rejected": [*TWO[:3], OTHER]},
    {"prompt": "One?", "chosen": TWO, "rejected": [*TWO[:3], OTHER], "messages": TWO},
    {
        "conversations": SHARE_GPT[:3],
        "chosen": SHARE_GPT[3],
        "rejected": {"from": "gpt", "value": "Five."},
    },
    {
        "instruction": "Three?",
        "history": [["One?", "Two."]],
        "chosen": "Four.",
        "rejected": "Five.",
    },
    {"messages": TWO, "chosen": "Four.", "rejected": "Five."},
    {"chosen": f"{TRANSCRIPT}Four.", "rejected": f"{TRANSCRIPT}Five."},
]


def test_every_shape_of_pair(tmp_path):
    rows = rows_of(chat(tmp_path, PAIRS))
    assert rows == [rows[0]] * len(PAIRS)
    assert list(rows[0]) == [
        *("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")
    ]
    assert rows[0]["chosen_input_ids"] == template_ids(TWO)
    assert rows[0]["rejected_input_ids"] == template_ids([*TWO[:3], OTHER])
    assert trained_texts(rows[0], prefix="chosen_") == [f"Four.{END}"]
    assert trained_texts(rows[0], prefix="rejected_") == [f"Five.{END}"]


def test_a_pair_has_one_prompt_where_a_token_spans_the_border(tmp_path):
    (row,) = rows_of(
        chat(tmp_path, [{"prompt": "Who?", "chosen": "Me", "rejected": "\nHe"}], "inline")
    )
    start = row["chosen_labels"].count(-100)
    assert row["rejected_labels"].count(-100) == start
    assert row["chosen_input_ids"][:start] == row["rejected_input_ids"][:start]
    assert trained_texts(row, prefix="rejected_") == [" \nHe<eos>"]


def _calling(arguments):
    call = {"function": {"name": "add", "arguments": arguments}}
    return [TWO[0], {"role": "assistant", "tool_calls": [call]}]


IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
BAD = [
    ([{"role": "narrator", "content": "x"}, *TWO], "the role 'narrator' is unknown"),
    (said("One?", " \n"), "an answer is empty"),
    ([TWO[0], {"role": "assistant", "content": None}], "an answer is empty"),
    (said("One?", "<think>Hm.</think>\n"), "an answer is empty"),
    ({"prompt": "Why?", "completion": TWO}, "a conversation of its own"),
    (TWO[:1], "no assistant turn"),
    ({"messages": []}, "no assistant turn"),
    ([{"role": "user", "content": [IMAGE]}, TWO[1]], "an image"),
    ({"messages": TWO, "images": ["cat.png"]}, "an image"),
    (_calling('{"a": '), "the JSON of the arguments of a tool call is broken"),
    (_calling("[1]"), "not a JSON object"),
    ({"conversations": [SHARE_GPT[0], {"from": "function_call", "value": "{"}]}, "is broken"),
    ({"messages": TWO, "tools": "[{"}, "the JSON of 'tools' is broken"),
    ([TWO[0], TWO[1] | {"weight": 0}], "nothing is trained"),
    ([TWO[0], TWO[1] | {"weight": 0.5}], "neither 0 nor 1"),
    ([{"role": "user", "body": "x"}, TWO[1]], "has no 'content'"),
    (said("One?", "\ud800"), "not valid UTF-8"),
    (said("One?", "x " * 2**21), "over 4 MiB"),
    ({"prompt": "One?"}, "no field 'completion'"),
    ({"messages": "One?"}, "not a list"),
    (["One?", "Two."], "not an object with a role"),
]
BAD_PAIRS = [
    ({"prompt": "x", "chosen": "y", "rejected": "y"}, "the two sides of the pair are equal"),
    ({"prompt": "x", "chosen": "y", "rejected": "y "}, "the two sides of the pair are equal"),
    ({"prompt": "x", "chosen": "y", "rejected": ""}, "an answer is empty"),
    ({"prompt": "x", "chosen": None, "rejected": "y"}, "'chosen' is null"),
    ({"chosen": TWO, "rejected": said("Other?", "Five.")}, "differ before their final answers"),
    ({"task": "x", "chosen": "y", "rejected": "z"}, "set --prompt_field among"),
]


@pytest.mark.parametrize(
    ("bad", "good"), [(BAD, TWO), (BAD_PAIRS, PAIRS[0])], ids=["chats", "pairs"]
)
def test_a_bad_record_is_rejected_with_its_line(tmp_path, bad, good):
    output = chat(tmp_path, [record for record, _ in bad] + [good], "trims")
    reasons = reasons_by_position(output)
    for line, (_, words) in enumerate(bad, 1):
        assert words in reasons[line]
    assert (len(reasons), len(rows_of(output))) == (len(bad), 1)


def test_pairs_and_conversations_do_not_mix(tmp_path):
    with pytest.raises(JobError, match="both preference pairs and plain conversations"):
        chat(tmp_path, [TWO, PAIRS[0]])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for m in messages %}", "not valid Jinja. In line 1"),
        ("Hello", "does not write a question and its answer"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", "cannot have the attribute"),
    ],
)
def test_a_template_that_cannot_work_stops_the_job(tmp_path, source, words):
    (tmp_path / "own.jinja").write_text(source)
    with pytest.raises(JobError, match=words):
        chat(tmp_path, [TWO], tmp_path / "own.jinja")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"tokenizer": GPT2}, "no chat template.\n.* give --chat_template a Jinja file"),
        ({"chat_template": "chatml"}, "there is no file chatml"),
        ({"template": "alternates", "system": "Hi."}, "leave --system out"),
        ({"template_arguments": "thinking=false"}, "must be a JSON object"),
        ({"template_arguments": '{"messages": []}'}, "cannot set messages"),
        ({"date": "today"}, "--date must be like"),
        ({"fit": "pack"}, "--fit pack needs --max_length"),
        ({"trainer": "mindformers"}, "set --max_length"),
        ({"trainer": "trl", "fit": "pad", "max_length": 9}, "for TRL, --fit must be none or pack"),
        ({"trainer": "trl", "format": "jsonl"}, "reads parquet, so --format must include it"),
        ({"trainer": "mindspeed", "num_shards": 2}, "only one shard"),
        ({"fit": "pad", "max_length": 99, "pad_id": 10**6}, "beyond the tokenizer's"),
    ],
)
def test_flags_that_cannot_work(tmp_path, flags, words):
    with pytest.raises(JobError, match=words):
        chat(tmp_path, [TWO], **flags)


def test_the_probe_speaks_before_the_run(tmp_path, capsys):
    chat(tmp_path, [TWO], "rewrites")
    told = capsys.readouterr().err
    assert "is kept only in the last turn" in told
    assert "rejected, since the chat template drops tool calls" in told
    assert "Warning" not in told


def test_the_saved_tokenizer_has_the_template_and_a_change_of_it_is_seen(tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    output = chat(tmp_path, [TWO], path)
    saved = reference(str(output / "tokenizer"))
    assert [saved.apply_chat_template(TWO)["input_ids"]] == ids_of(output)
    flags = {"input": tmp_path / "chats.jsonl", "tokenizer": chat_tokenizer(), "output": output}
    assert not run("chat", chat_template=path, **flags).is_new
    path.write_text(path.read_text().replace("m.content", "m.role + m.content"))
    with pytest.raises(JobError, match="template_digest"):
        run("chat", chat_template=path, **flags)


def test_the_steps_compose_with_a_users_own(tmp_path):
    def shout(row):
        messages = [m | {"content": m["content"].upper()} for m in json.loads(row["messages"])]
        return row | {
            "messages": json.dumps(messages[:1] if "7" in str(messages) else messages),
            "n": 1,
        }

    source = write(
        tmp_path / "in.json", [{"messages": said("x", a)} for a in ("a", "skip", "7", "b")]
    )
    output = written(
        lambda p: (
            p
            | ReadChats(source)
            | FilterRows(lambda row: "skip" not in row["messages"])
            | MapRows(shout)
            | TokenizeChat(chat_tokenizer(), template_arguments={"unused": 1})
            | LayOutChat()
        ),
        tmp_path / "out",
        max_reject_fraction=0.5,
    )
    assert [(trained_texts(row), row["n"]) for row in rows_of(output)] == [
        ([f"A{END}"], 1),
        ([f"B{END}"], 1),
    ]
    assert reasons_by_position(output) == {3: "the conversation has no assistant turn"}


@pytest.mark.parametrize("fit", ["none", "pad", "pack"])
def test_a_row_whose_ids_and_labels_a_step_has_parted_is_rejected(tmp_path, fit):
    first, second = said("x", "a"), said("y", "b")

    def spoil_the_first(row):
        is_first = row["input_ids"] == template_ids(first)
        return row | {"labels": row["labels"][2:]} if is_first else row

    source = write(tmp_path / "in.json", [{"messages": first}, {"messages": second}])
    output = written(
        lambda p: (
            p
            | ReadChats(source)
            | TokenizeChat(chat_tokenizer())
            | MapRows(spoil_the_first)
            | LayOutChat(fit=fit, max_length=256)
        ),
        tmp_path / "out",
        max_reject_fraction=0.5,
    )
    assert [trained_texts(row) for row in rows_of(output)] == [[f"b{END}"]]
    assert reasons_by_position(output) == {1: "'labels' and 'input_ids' differ in length"}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("alpaca_en_demo.json", {}),
        ("dpo_en_demo.json", {}),
        ("glaive_toolcall_en_demo.json", {}),
        ("kto_en_demo.json", {"task": "kto"}),
        ("gsm8k_test.jsonl", {}),
        ("gsm8k_test.jsonl", {"task": "rl"}),
    ],
)
def test_real_files(tmp_path, real_data, name, flags):
    source = real_data / "chat" / name
    run("chat", input=source, tokenizer=chat_tokenizer(), output=tmp_path, **flags)
    text = source.read_text()
    count = len(json.loads(text) if name.endswith(".json") else text.splitlines())
    assert (len(rows_of(tmp_path)), reasons_by_position(tmp_path)) == (count, {})
