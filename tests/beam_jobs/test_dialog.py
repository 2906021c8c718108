import json
import shutil

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download

from tests.support.inputs import write_jsonl
from tests.support.jobs import command, new_pipeline, run
from tests.support.memory import capped
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import BERT, T5, reference_ids
from trainshards.core.errors import BadRecordError
from trainshards.errors import JobError, UsageError
from trainshards.inputs.records import RecordSource
from trainshards.tasks.dialog import features, parser
from trainshards.tasks.dialog.parser import DialogParser
from transforms import DictsToChunks, ReadDialogs, TokenizeDialog, WriteToParquet

pytestmark = pytest.mark.slow

CHINESE_BERT = "google-bert/bert-base-chinese"
CLS, SEP, (A, B, C, D, E) = 101, 102, range(1037, 1042)
CT_START, CT_END, KN_START, KN_END = range(30522, 30526)
TURN = {"context": ["a b", "c"], "knowledge": "d e", "target": "e a"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def convert(*records, **flags):
        path = write_jsonl(tmp_path / "in.jsonl", records)
        run("dialog", **{"input": path, "tokenizer": BERT, "output": out} | flags, overwrite=True)
        return rows_of(out)

    return convert


@pytest.mark.parametrize(
    ("data", "tokenizer"),
    [
        ("topicalchat_valid_freq", T5),
        ("topicalchat_valid_freq", BERT),
        ("kdconv_travel_dev", CHINESE_BERT),
    ],
)
def test_real_data_gives_the_expected_arrays(real_data, convert, data, tokenizer):
    expected = np.load(real_data / f"expected/dialog.{data}.{tokenizer.split('/')[1]}.npz")
    rows = convert(input=real_data / f"dialog/{data}.jsonl", tokenizer=tokenizer, eos_token_id=1)
    for name in rows[0]:
        assert [len(row[name]) for row in rows] == expected[f"{name}_len"].tolist()
        assert np.array_equal(np.concatenate([row[name] for row in rows]), expected[name])


def test_the_layout(convert, out):
    assert convert(TURN) == [
        {
            "input_ids": [CT_START, CLS, A, B, SEP, CLS, C, SEP, CT_END, KN_START, D, E, KN_END],
            "token_types": [0, 0, 0, 0, 0, 1, 1, 1, 0, 2, 2, 2, 2],
            "attention_mask": [1] * 13,
            "labels": [E, A, SEP],
        }
    ]
    assert manifest_of(out)["tokenizer"]["vocab_size"] == 30526


@pytest.mark.parametrize(
    ("tokenizer", "texts", "markers"),
    [
        (T5, ["Seen it?", "Not yet.", "It is long.", "Go."], [32100, 32101, 32103, 32104]),
        (CHINESE_BERT, ["去过吗？", "还没有。", "门票5元", "去吧"], [21128, 21129, 21130, 21131]),
    ],
)
def test_the_layout_with_other_tokenizers(convert, tokenizer, texts, markers):
    first, second = reference_ids(tokenizer, texts[:2], add_special_tokens=True)
    known, reply = reference_ids(tokenizer, texts[2:])
    record = {"context": texts[:2], "knowledge": texts[2], "target": texts[3]}
    (row,) = convert(record, tokenizer=tokenizer, eos_token_id=1)
    assert row["input_ids"] == [markers[0], *first, *second, *markers[1:3], *known, markers[3]]
    speakers = [0] * (1 + len(first)) + [1] * len(second)
    assert row["token_types"] == [*speakers, 0] + [2] * (len(known) + 2)
    assert row["labels"] == [*reply, 1]


def test_the_context_is_cut_from_the_left_even_inside_a_turn(convert):
    (row,) = convert(TURN, max_seq_length=7, max_knowledge_length=3, max_target_length=2)
    assert row["input_ids"] == [CT_START, C, SEP, CT_END, KN_START, D, KN_END]
    assert row["token_types"] == [1, 1, 1, 0, 2, 2, 2]
    assert row["labels"] == [E, SEP]


@pytest.mark.parametrize(
    "flags", [{"max_seq_length": 130}, {"max_knowledge_length": 1}, {"max_target_length": 1}]
)
def test_limits_that_leave_no_room_are_refused(convert, flags):
    with pytest.raises(UsageError, match=next(iter(flags))):
        convert(TURN, **flags)


def test_other_shapes_of_context_and_knowledge(convert):
    assert convert(TURN | {"context": "a b"}) == convert(TURN | {"context": ["a b"]})
    assert convert(TURN | {"knowledge": ["d", "e"]}) == convert(TURN)
    rows = convert(TURN | {"knowledge": None}, {"context": ["a"], "target": ""})
    assert [row["input_ids"][-2:] for row in rows] == [[KN_START, KN_END]] * 2


def test_bad_records_are_rejected(convert, out):
    bad = [TURN | {"context": context} for context in ([], "", [" "], [1], None)] + [
        {"context": ["a"]}
    ]
    assert len(convert(*bad, TURN, max_reject_fraction=0.9)) == 1
    assert list(reasons_by_position(out).values())[:3] == ["the context is empty"] * 3


@pytest.mark.parametrize("tokenizer", [BERT, T5])
def test_a_literal_marker_stays_text(convert, out, tokenizer):
    (row,) = convert(
        TURN | {"knowledge": "[KNEND] </s>"}, tokenizer=tokenizer, max_unknown_fraction=1
    )
    ids = manifest_of(out)["tokenizer"]["ids"]
    knowledge = row["input_ids"][row["input_ids"].index(ids["[KNSTART]"]) + 1 : -1]
    assert len(knowledge) > 4
    assert not {ids["[KNEND]"], ids["eos"]} & set(knowledge)


def test_a_chat_gives_a_row_for_each_assistant_turn(convert):
    said = [
        ("system", "d e"),
        ("assistant", "a b"),
        ("user", "c"),
        ("assistant", "e a"),
        ("user", "b"),
        ("assistant", "c"),
    ]
    messages = [{"role": role, "content": content} for role, content in said]
    messages[2]["content"] = [{"type": "text", "text": "c"}]
    later = TURN | {"context": ["a b", "c", "e a", "b"], "target": "c"}
    assert convert({"messages": messages}) == convert(TURN, later)


def test_a_long_chat_keeps_its_speakers(convert):
    turns = [f"{n}" for n in range(40)]
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)
    ]
    limits = {"max_seq_length": 13, "max_knowledge_length": 2}
    flat = [{"context": turns[:n], "target": turns[n]} for n in range(1, 40, 2)]
    assert convert({"messages": messages}, **limits) == convert(*flat, **limits)


@pytest.mark.parametrize(
    ("name", "file", "config", "flags", "eos"),
    [
        (T5, "spiece.model", None, {}, 1),
        (BERT, "vocab.txt", None, {}, SEP),
        (BERT, "vocab.txt", {"model_type": "mt5", "eos_token_id": 7}, {}, 7),
        (
            BERT,
            "vocab.txt",
            {"model_type": "mt5"},
            {"tokenizer_type": "bert_tokenizer", "eos_token_id": 9},
            9,
        ),
    ],
)
def test_a_folder_with_only_a_vocabulary(convert, tmp_path, name, file, config, flags, eos):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(hf_hub_download(name, file), folder)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    (row,) = convert(TURN | {"target": "Hello, world"}, tokenizer=folder, **flags)
    assert row["labels"] == [*reference_ids(name, ["Hello, world"])[0], eos]


def test_the_originals_flags(tmp_path, out):
    from transformers import AutoTokenizer

    flags = {
        "train_data_path": write_jsonl(
            tmp_path / "train", [TURN | {"context": f"{n}"} for n in range(100)]
        ),
        "valid_data_path": write_jsonl(tmp_path / "valid", [TURN | {"target": "b"}] * 3),
        "pretrained_model_path": T5,
        "new_vocab_path": tmp_path / "vocabulary",
        "preprocessing_num_workers": 1,
        "train_split_size": 0.8,
    }
    assert "32,105 ids" in command("dialog", **flags, output=out).stdout
    splits = {name: split["rows"] for name, split in manifest_of(out)["splits"].items()}
    assert splits["train"] + splits["validation"] == 103
    assert 70 < splits["train"] < 90
    saved = AutoTokenizer.from_pretrained(tmp_path / "vocabulary")
    assert saved.convert_tokens_to_ids(
        ["[CTSTART]", "[CTEND]", "[SEP]", "[KNSTART]", "[KNEND]"]
    ) == list(range(32100, 32105))


def test_the_transforms(convert, tmp_path):
    expected = convert(TURN | {"context": "a"})
    sources = [
        ReadDialogs(tmp_path / "in.jsonl"),
        beam.Create([TURN | {"context": "a", "knowledge": ["d", "e"]}]) | DictsToChunks(),
    ]
    for number, source in enumerate(sources):
        with new_pipeline() as pipeline:
            pipeline | source | TokenizeDialog(BERT) | WriteToParquet(tmp_path / str(number))
        assert rows_of(tmp_path / str(number)) == expected


def test_what_one_side_says_in_a_row_is_one_turn(convert):
    said = [("user", "a"), ("assistant", None), ("user", "b"), ("Assistant", "c")]
    messages = [{"role": role, "content": content} for role, content in said]
    assert convert({"messages": messages}) == convert({"context": "a b", "target": "c"})


def test_a_wrong_tokenizer_type_or_a_shared_file_is_refused(convert, tmp_path):
    with pytest.raises(JobError, match=r"vocab\.txt"):
        convert(TURN, tokenizer=T5, tokenizer_type="bert_tokenizer")
    with pytest.raises(JobError, match="both train and validation"):
        convert(TURN, valid_data_path=tmp_path / "in.jsonl")


def test_a_bare_cased_vocabulary_keeps_its_case(convert, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nada\nAda\n")
    rows = convert(
        TURN | {"target": "Ada"}, tokenizer=tmp_path / "vocab.txt", max_unknown_fraction=1
    )
    assert rows[0]["labels"] == [6, 3]


def chat(*said, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(said[::2], said[1::2], strict=True)]


def parsed(record):
    return [row[:3] for row in DialogParser(512).rows(record, "")]


def test_other_names_of_the_two_sides_are_known_and_strangers_are_rejected():
    messages = chat("human", "q1", "gpt", "a1", "user", "q2", "assistant", "a2")
    assert parsed({"messages": messages}) == [(["q1"], "", "a1"), (["q1", "a1", "q2"], "", "a2")]
    with pytest.raises(BadRecordError, match="the role 'narrator' is unknown"):
        parsed({"messages": chat("user", "q", "narrator", "x", "assistant", "a")})


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"prompt": "q"}, "the record has no field 'completion'"),
        ({"prompt": "q", "chosen": "a"}, "the pair has no field 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, "the record has no known shape"),
    ],
)
def test_a_reject_advises_only_flags_that_this_job_has(record, problem):
    with pytest.raises(BadRecordError, match=f"^{problem}; `map_fields` can name its fields$"):
        parsed(record)


def test_tool_output_is_knowledge_until_the_user_speaks():
    messages = [
        *chat("system", "be kind", "user", "weather?"),
        {"role": "assistant", "tool_calls": [{}]},
        *chat("tool", "sunny", "assistant", "It is sunny", "user", "thanks", "assistant", "sure"),
    ]
    assert parsed({"messages": messages}) == [
        (["weather?"], "be kind sunny", "It is sunny"),
        (["weather?", "It is sunny", "thanks"], "be kind", "sure"),
    ]


def test_sharegpt_as_json_and_parquet(convert, tmp_path):
    said = ("human", "a", "function_call", "{}", "observation", "e", "gpt", "b")
    record = {"system": "d", "conversations": chat(*said, keys=("from", "value"))}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "in.parquet")
    expected = convert({"context": "a", "knowledge": "d e", "target": "b"})
    assert convert(record) == convert(input=tmp_path / "in.parquet") == expected


def test_lcccs_lists_of_turns(convert, tmp_path, out):
    turns, path = ["a", "b", "c"], tmp_path / "lccc.json"
    expected = convert({"context": "a", "target": "b"}, {"context": ["a", "b"], "target": "c"})
    assert convert({"dialog": turns}) == expected
    path.write_text(json.dumps([turns], indent=1))
    assert convert(input=path) == expected
    path.write_text(json.dumps({"valid": [["d", "e"]], "train": [turns]}))
    assert convert(input=path, valid_data_path=path) == expected
    assert [row["labels"] for row in rows_of(out, split="validation")] == [[E, SEP]]


def test_shared_texts_give_the_same_rows(convert, monkeypatch, out):
    said = [one for n in range(30) for one in (("user", "assistant")[n % 2], f"turn {n % 7}")]
    records = [{"messages": chat("system", "d", *said)}, TURN | {"context": " "}, TURN] * 4
    flags = {"max_reject_fraction": 0.5, "shuffle": True}
    expected = convert(*records, **flags), manifest_of(out)["counts"]["tokens_kept"]
    monkeypatch.setattr(parser, "_MAX_PLAIN_CHARACTERS", 0)
    monkeypatch.setattr(features, "_TURNS_AT_ONCE", 70)
    shutil.rmtree(out)
    assert (convert(*records, **flags), manifest_of(out)["counts"]["tokens_kept"]) == expected


def test_a_chat_of_10000_messages_under_a_cap(tmp_path, out):
    said = [one for n in range(10_000) for one in (("user", "gpt")[n % 2], f"{n} " + "word " * 40)]
    path = write_jsonl(tmp_path / "in", [{"messages": chat("system", "know " * 30_000, *said)}])
    status, output = capped("dialog", 800, input=path, tokenizer=BERT, output=out)
    assert status == 0, output
    assert manifest_of(out)["counts"]["rows_written"] == 5000


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (["a"] * 30_001, "over 30,000 messages"),
        (chat("assistant", "a" * 200) * 10_000, "grows with so many replies"),
        (chat("user", "a", "system", "b" * 200, "assistant", "c") * 3000, "grows with so many"),
    ],
)
def test_a_chat_past_a_limit_is_rejected(messages, reason):
    with pytest.raises(BadRecordError, match=reason):
        parsed({"messages": messages})


@pytest.mark.parametrize(
    ("record", "knowledge"),
    [
        (["a", "b"], ""),
        ({"system": "s", "messages": chat("user", "a", "assistant", "b")}, "s"),
        (
            {
                "messages": [
                    {"from": who, "value": text, "role": None}
                    for who, text in ((" Human", "a"), ("gpt", "b"))
                ]
            },
            "",
        ),
        ({"messages": chat("user", "a", "assistant", [{"type": "tool_use"}, {"text": "b"}])}, ""),
    ],
)
def test_more_shapes_of_one_exchange(tmp_path, record, knowledge):
    path = write_jsonl(tmp_path / "a.jsonl", [record, record])
    (portion,) = RecordSource(path, parser.DialogParser(9), "none").plan().portions()
    (chunk,) = portion.read()
    assert (
        chunk.table.to_pylist() == [{"context": ["a"], "knowledge": knowledge, "target": "b"}] * 2
    )
