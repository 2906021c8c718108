import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import GPT2, reference_ids
from trainshards.errors import JobError, UsageError

LORA = {"tokenizer": GPT2, "add_bos": True, "add_eos": True}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def laid_out(tmp_path, pairs, **flags):
    records = [{"context": context, "completion": completion} for context, completion in pairs]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    flags = {"max_seq_length": 6, "max_reject_fraction": 1, "overwrite": True} | flags
    return run("finetune", input=path, output=tmp_path / "out", **flags).output


@pytest.mark.parametrize("name", ["e2e_valid.txt", "dart_dev.json", "webnlg_dev.json"])
def test_real_data_gives_loras_rows(tmp_path, real_data, name):
    [expected] = [e for e in lines_of(real_data / "expected/nlg.jsonl") if e["file"] == name]
    flags = {"max_reject_fraction": 0.05, **LORA}
    out = run("finetune", input=real_data / "nlg" / name, output=tmp_path, **flags).output
    rows = lines_of(out / "train/part-00000-of-00001.jsonl")
    assert (len(rows), rows[0]) == (expected["rows"], expected["first_row"])
    text = json.dumps([[row["context"], row["completion"]] for row in rows])
    assert hashlib.sha256(text.encode()).hexdigest() == expected["sha256"]
    assert len(lines_of(out / "references/train.jsonl")) == len(rows)


DART = [{"tripleset": [["A", "IS", "b"], ["c", "d", "e"]], "annotations": [{"text": "x"}] * 2}]
WEBNLG = {
    "category": "Food",
    "modifiedtripleset": [{"subject": "A", "property": "IS", "object": "b"}],
    "lexicalisations": [{"comment": "good", "lex": "x"}, {"comment": "toFix", "lex": "y"}],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        (" a : b ||c <|endoftext|> \nbroken\nd||e\n", [("a : b ", "c <|endoftext|>"), ("d", "e")]),
        ('{"context": "a", "completion": "b"}', [("a", "b")]),
        (json.dumps(DART, indent=1), [("A : is : b | c : d : e", "x")] * 2),
        (json.dumps({"entries": [{"1": WEBNLG}]}), [("A : IS : b", "x")]),
    ],
)
def test_inputs_are_told_by_content_and_references_stay_in_step(tmp_path, content, pairs):
    (tmp_path / "in").write_text(content)
    flags = {"max_reject_fraction": 1, **LORA}
    out = run("finetune", input=tmp_path / "in", output=tmp_path / "out", **flags).output
    expected = [[[*ids, 50256] for ids in reference_ids(GPT2, [a, " " + b])] for a, b in pairs]
    assert [[row["context"], row["completion"]] for row in rows_of(out)] == expected
    references = lines_of(out / "references/train.jsonl")
    assert [(line["context"], line["completion"]) for line in references] == pairs


def test_the_padded_columns(tmp_path):
    out = laid_out(tmp_path, [([1, 2], [3, 4]), ([1, 2, 3, 4, 5], [6, 7, 8])], max_eval_length=3)
    assert rows_of(out) == [
        {
            "id": 0,
            "query": [1, 2, 0, 0, 0, 0],
            "query_len": 2,
            "input": [1, 2, 3, 4, 0, 0],
            "target": [2, 3, 4, 0, 0, 0],
            "mask": [0, 1, 1, 0, 0, 0],
        },
        {
            "id": 1,
            "query": [3, 4, 5, 0, 0, 0],
            "query_len": 3,
            "input": [1, 2, 3, 4, 5, 6],
            "target": [2, 3, 4, 5, 6, 7],
            "mask": [0, 0, 0, 0, 1, 0],
        },
    ]


def test_rows_with_nothing_to_learn_are_rejected_for_training_only(tmp_path):
    pairs = [([1] * 6, [2]), ([1], []), ([1], [2])]
    out = laid_out(tmp_path, pairs)
    assert (list(reasons_by_position(out)), [row["id"] for row in rows_of(out)]) == ([1, 2], [0])
    counts = manifest_of(laid_out(tmp_path, pairs, mode="eval"))["counts"]
    assert (counts["rows_written"], counts["empty_masks"]) == (3, 2)


def test_an_empty_context_masks_no_padding(tmp_path):
    [row] = rows_of(laid_out(tmp_path, [([], [7, 8, 9])]))
    assert (row["target"], row["mask"]) == ([8, 9, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0])


def test_joint_lm_never_trains_on_placeholders(tmp_path):
    flags = {"joint_lm": True, "prefix_len": 2, "infix_len": 1, "infix_cursor": 90}
    [row] = rows_of(laid_out(tmp_path, [([5], [6])], **flags))
    assert row["input"] == [1_000_000, 1_000_001, 5, 90, 6, 0]
    assert (row["target"], row["mask"]) == ([0, 5, 0, 6, 0, 0], [0, 1, 0, 1, 0, 0])


def test_limits_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(UsageError, match="must be below max_seq_length"):
        laid_out(tmp_path, [([1], [2])], max_eval_length=6)
    with pytest.raises(UsageError, match="--prefix_len needs --max_seq_length"):
        run("finetune", input=tmp_path / "in.jsonl", output=tmp_path / "o", prefix_len=1)


def test_other_field_names_and_an_empty_text(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"q": "a", "a": " "}, {"q": "a", "a": "b"}])
    flags = {"context_field": "q", "completion_field": "a", "max_reject_fraction": 0.5}
    run("finetune", input=path, output=tmp_path / "out", tokenizer=GPT2, add_eos=True, **flags)
    assert rows_of(tmp_path / "out") == [{"context": [64], "completion": [275, 50256]}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("given", ["", "2, 3"])
def test_an_alpaca_input_that_is_left_out_stops_the_job(tmp_path, suffix, given):
    records = [{"instruction": [1], "input": text, "output": [2]} for text in ("", given)]
    path = write_jsonl(tmp_path / f"in.{suffix}", records)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    fields = {"context_field": "instruction", "completion_field": "output"}
    if given:
        with pytest.raises(JobError, match=r"text in 'input'.*\n.*--ignore_fields input"):
            run("finetune", input=path, output=tmp_path / "out", **fields)
        fields["ignore_fields"] = "input"
    run("finetune", input=path, output=tmp_path / "out", **fields)
    assert rows_of(tmp_path / "out") == [{"context": [1], "completion": [2]}] * 2


def test_so_does_one_beside_fields_of_other_names(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"Prompt": [1], "Input": "a", "Reply": [2]}])
    fields = {"context_field": "Prompt", "completion_field": "Reply"}
    with pytest.raises(JobError, match="text in 'input'"):
        run("finetune", input=path, output=tmp_path / "out", **fields)


def test_that_error_escapes_the_files_name(tmp_path):
    path = write_jsonl(tmp_path / "a\nb", [{"context": [1], "input": "a", "completion": [2]}])
    with pytest.raises(JobError, match=r"a\\nb have text in 'input'"):
        run("finetune", input=path, output=tmp_path / "out")


def test_virtual_ids_pass_through_convert(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"context": "a", "completion": "b"}])
    flags = {"tokenizer": GPT2, "max_seq_length": 8, "prefix_len": 2}
    run("finetune", input=path, output=tmp_path / "out", **flags)
    run("convert", input=tmp_path / "out", format="parquet", output=tmp_path / "again")
    assert rows_of(tmp_path / "again")[0]["input"][:2] == [1_000_000, 1_000_001]
