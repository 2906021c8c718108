import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.chats import template_file
from tests.support.corpora import (
    EOD,
    corpus,
    documents,
    sequences_in,
    texts,
    write_ids,
    write_texts,
)
from tests.support.inputs import json_lines, write_jsonl
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, manifest_of, reasons_by_position, rows_of, shard_files
from tests.support.tokenizers import BERT, GPT2
from trainshards.core.columns import Column
from trainshards.core.hashing import hash_of, row_hashes
from trainshards.errors import JobError, UsageError
from transforms import MapRows, ReadDocuments, SplitValidation

PAGES = texts(300)
RECORDS = [{"text": t, "repo": n % 40, "meta": {"repo": f"{n % 40}"}} for n, t in enumerate(PAGES)]


def validation_of(source, out, job="lm_corpus", **flags):
    usual = {"tokenizer": GPT2, "format": "parquet", "validation_fraction": 0.25}
    run(job, input=source, output=out, **usual | flags)
    return sorted(ids_of(out, split="validation"))


def other_forms(folder):
    """The same records, cut, named, ordered and stored otherwise."""
    folder.mkdir()
    write_jsonl(folder / "cut/b.jsonl", RECORDS[:77][::-1])
    (folder / "cut/a.jsonl.gz").write_bytes(gzip.compress(json_lines(RECORDS[77:]).encode()))
    table = pa.Table.from_pylist(RECORDS)
    pq.write_table(table, folder / "x.parquet", row_group_size=50)
    with pa.ipc.new_stream(folder / "x.arrow", table.schema) as writer:
        writer.write_table(table)
    return [folder / name for name in ("cut", "x.parquet", "x.arrow")]


@pytest.mark.parametrize("by", ["content", "repo", "meta.repo"])
def test_a_side_does_not_depend_on_the_files(tmp_path, many_portions, by):
    source = write_jsonl(tmp_path / "web.jsonl", RECORDS)
    expected = validation_of(source, tmp_path / "out", split_by=by)
    assert 30 < len(expected) < 130
    for number, form in enumerate(other_forms(tmp_path / "forms")):
        assert validation_of(form, tmp_path / f"out{number}", split_by=by) == expected
    assert validation_of(source, tmp_path / "seed", split_by=by, seed=1) != expected


def sides_of_repositories(out):
    return [{row["repo"] for row in rows_of(out, split=split)} for split in ("train", "validation")]


def test_a_field_keeps_its_records_together_as_a_column_too(tmp_path):
    records = [{"repo": n % 40, "input_ids": [n]} for n in range(300)]
    source, flags = write_jsonl(tmp_path / "rows.jsonl", records), {"validation_fraction": 0.25}
    run("convert", input=source, output=tmp_path / "a", format="jsonl", split_by="repo", **flags)
    train, validation = sides_of_repositories(tmp_path / "a")
    assert len(train | validation) == len(train) + len(validation) == 40
    expected = [[n] for n in range(300) if n % 40 in validation]

    only = {"columns": "input_ids", "format": "bin", "split_by": "repo", **flags}
    run("convert", input=source, output=tmp_path / "b", **only)
    assert ids_of(tmp_path / "b", split="validation") == expected
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text", "repo"], *([f"{n}", n % 40] for n in range(300))])
    assert len(validation_of(tmp_path / "rows.csv", tmp_path / "c", split_by="repo")) == len(
        expected
    )


def test_equal_texts_fall_on_one_side_in_any_job(tmp_path):
    source = write_jsonl(
        tmp_path / "web.jsonl", [{"text": t, "id": n} for n, t in enumerate(PAGES * 2)]
    )
    found = validation_of(source, tmp_path / "text", split_by="content", append_eod=True)
    assert found[::2] == found[1::2]
    assert not set(map(tuple, found)) & set(map(tuple, ids_of(tmp_path / "text")))
    code = {"fit": "none", "language": "none", "plain_spaces": True, "split_by": "content"}
    assert validation_of(source, tmp_path / "code", "codegeex", **code) == found


@pytest.mark.parametrize("by", ["content", "group"])
@pytest.mark.parametrize("job", ["finetune", "dialog", "chat", "squad"])
def test_the_other_jobs(tmp_path, job, by):
    def record(n):
        turns = [{"role": r, "content": f"{r} {n}"} for r in ("user", "assistant") * 2]
        answers = {"text": [f"{n}"], "answer_start": [0]}
        return {"group": n // 2} | {
            "finetune": {"context": f"{n}", "completion": "b"},
            "squad": {"id": f"{n}", "question": "Q?", "context": f"{n} is", "answers": answers},
        }.get(job, {"messages": turns})

    flags = {"tokenizer": BERT if job in ("dialog", "squad") else GPT2, "format": "jsonl"}
    flags |= {"chat_template": template_file("plain"), "add_tokens": True} if job == "chat" else {}
    sides = []
    for name, numbers in (("a", range(60)), ("b", range(59, -1, -1))):
        source, out = write_jsonl(tmp_path / f"{name}.jsonl", map(record, numbers)), tmp_path / name
        run(job, input=source, output=out, validation_fraction=0.4, split_by=by, **flags)
        rows = rows_of(out, split="validation")
        sides.append(sorted(row.get("input_ids") or row["context"] for row in rows))
    assert sides[0] == sides[1]
    assert by == "content" or len(sides[0]) % 2 == 0


def test_a_record_without_the_field_is_rejected(tmp_path):
    source = write_jsonl(
        tmp_path / "web.jsonl", [*RECORDS, {"text": "a"}, {"text": "b", "repo": None}]
    )
    validation_of(source, tmp_path / "out", split_by="repo")
    reason = "the record has no field 'repo' to split by"
    assert reasons_by_position(tmp_path / "out") == {301: reason, 302: reason}
    with pytest.raises(JobError, match="no field 'rep' to split by"):
        validation_of(source, tmp_path / "typo", split_by="rep")
    with pytest.raises(JobError, match=r"no column 'rep' to split by. The rows have: input_ids"):
        run(
            "convert",
            input=tmp_path / "out",
            output=tmp_path / "c",
            format="bin",
            validation_fraction=0.5,
            split_by="rep",
        )


def test_a_column_of_a_users_step(tmp_path):
    source = write_texts(tmp_path / "web.jsonl", PAGES)
    out = written(
        lambda p: (
            p
            | ReadDocuments(source)
            | MapRows(lambda row: row | {"repo": len(row["text"]) % 9})
            | SplitValidation(0.4, by="repo")
        ),
        tmp_path / "out",
    )
    train, validation = sides_of_repositories(out)
    assert len(train | validation) == len(train) + len(validation) == 9


def test_the_hashes_never_change():
    assert hash_of("abc") == 1 << 63 | 3 << 32 | 0x352441C2
    assert hash_of(17) == hash_of("17") == hash_of(b"17")
    ids = [Column("ids", "int64", (-1,))]
    narrow, wide = (
        pa.table({"ids": pa.array([[1, 2]], pa.list_(t))}) for t in (pa.uint8(), pa.int64())
    )
    assert (
        row_hashes(narrow, ids).tolist() == row_hashes(wide, ids).tolist() == [10873922726457593957]
    )


def test_a_run_that_would_move_records_warns(tmp_path, capsys):
    def warns(**flags):
        usual = {
            "format": "jsonl",
            "validation_fraction": 0.3,
            "overwrite": True,
            "split_by": "place",
        }
        run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out", **usual | flags)
        return "validation records can move into train" in capsys.readouterr().err

    write_ids(tmp_path / "in/a.jsonl", documents(50))
    assert not warns()
    assert not warns(format="bin")
    write_ids(tmp_path / "in/b.jsonl", documents(50, 50))
    assert warns()
    warns(split_by="content")
    before = ids_of(tmp_path / "out", split="validation")
    write_ids(tmp_path / "in/0.jsonl", documents(50, 100))
    assert not warns(split_by="content")
    assert ids_of(tmp_path / "out", split="validation")[-len(before) :] == before


@pytest.mark.parametrize(("length", "share", "kept"), [(30, 0.1, 27), (101, 0.1, 90), (2, 0.99, 1)])
def test_a_tail(tmp_path, length, share, kept):
    ids = list(range(length))
    source = write_jsonl(tmp_path / "a.jsonl", [{"tokens": ids, "num_words": 11}])
    out = tmp_path / "out"
    run("lm_corpus", input=source, output=out, split_by="tail", validation_fraction=share)
    assert (ids_of(out), ids_of(out, split="validation")) == ([ids[:kept]], [ids[kept:]])
    infos = (shard_files(out, split=split)[0][1] for split in ("train", "validation"))
    assert sum(json.loads(info.read_text())["num_words"] for info in infos) == 11


def test_a_tail_is_cut_before_packing(tmp_path):
    flags = {"split_by": "tail", "validation_fraction": 0.2}
    out = corpus(tmp_path / "out", [list(range(1, 100))], seq_length=15, fit="concat", **flags)
    joined = [
        [id for ids in sequences_in(rows_of(out, split=s)) for id in ids]
        for s in ("train", "validation")
    ]
    assert joined == [[*range(1, 81), EOD], [*range(81, 100), EOD]]
    assert not manifest_of(out)["notices"][1:]
    with pytest.raises(JobError, match="needs documents, and these rows are padded or packed"):
        run("convert", input=out, output=tmp_path / "again", format="bin", **flags)
    with pytest.raises(UsageError, match="--split_by tail is for the documents of"):
        run("finetune", input=out, **flags)
    several = corpus(tmp_path / "several", documents(3), **flags)
    assert "cut each of several documents in two" in manifest_of(several)["notices"][-1]
