"""`trace --row` and `trace --source`, judged by the input files."""

import json
import random
import shutil
import tarfile
from collections import defaultdict

import pytest

import trainshards
from beam_jobs.cli.reports.traces import as_text
from tests.docs.pages import ROOT
from tests.support.chats import chat_tokenizer, said
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import command, run, written
from tests.support.tokenizers import GPT2
from tests.support.tracing import traced
from trainshards import JobError
from transforms import FilterRows, ReadShards

EOD = 0


def tokenized(source, output, **flags):
    flags = {"format": "parquet", "append_eod": True, "eod_id": EOD} | flags
    run("lm_corpus", input=source, output=output, max_reject_fraction=0.9, **flags)
    return output


def documents(path, numbers):
    return write_jsonl(path, [{"tokens": [n, n]} for n in numbers])


def answer(output, source, length=2**31):
    """The rows with the record's first `length` tokens, and each reason's kind and output."""
    found = traced(output, source=source)
    rows = sorted({(row["split"], row["row"]) for row in found["rows"] if row["offset"] < length})
    return rows + [(one["kind"], one["output"].rpartition("/")[2]) for one in found["reasons"]]


def holders(output):
    """The rows in which each token id occurs."""
    found = defaultdict(list)
    for split in trainshards.open(output).manifest["splits"]:
        for index, row in enumerate(trainshards.open(output, split)):
            for id in set(row["input_ids"].tolist()):
                found[id].append((split, index))
    return found


@pytest.mark.parametrize("seed", range(3))
def test_every_line_is_accounted_for_through_a_chain_of_jobs(tmp_path, seed, many_portions):
    """Each document repeats a token of its own, so the rows themselves tell where it went."""
    chance, fates = random.Random(seed), {}
    for first, name in ((100, "a"), (200, "b")):
        source, lines = tmp_path / f"{name}.jsonl", []
        for id in range(first, first + 24):
            fate = chance.choice(["no_record", "rejected", *["kept"] * 6]) if id % 100 else "kept"
            length = chance.randint(1, 20)
            kept = json.dumps({"id": id, "tokens": [id] * length})
            lines.append({"no_record": "", "rejected": "{broken", "kept": kept}[fate])
            fates[id] = f"{source.name}:{len(lines)}", length, (fate, name)
        source.write_text("\r\n".join(lines), encoding="utf-8-sig")
        tokenized(source, tmp_path / name, validation_fraction=0.2, shuffle=True, num_shards=2)
    mixed, packed = tmp_path / "mixed", tmp_path / "packed"
    sources = {"input": [tmp_path / "a", tmp_path / "b"], "weights": [5, 1], "shares_of": "rows"}
    run("mix", output=mixed, rows=30, **sources)
    fit = ["pack", "concat", "window"][seed]
    run("convert", input=mixed, output=packed, seq_length=9, fit=fit, format="arrow", shuffle=True)

    rows, kinds = holders(packed), set()
    for id, (place, length, fate) in fates.items():
        expected = rows[id] or [("not_drawn", "mixed") if fate[0] == "kept" else fate]
        assert answer(packed, place, length) == expected  # a row may have only its EOD
        kinds.add(expected[0][0])
        for split, row in rows[id][:1]:
            sequences = traced(packed, row=row, split=split)["rows"][0]["sequences"]
            texts = [one["text"] for one in sequences if one["id"] == id]
            assert texts and {word for text in texts for word in text.split()} <= {str(id), "0"}
    assert kinds >= {"train", "validation", "not_drawn", "rejected", "no_record"}


def test_files_that_were_skipped_copied_appended_or_never_seen(tmp_path, monkeypatch):
    folder, output = tmp_path / "in", tmp_path / "out"
    documents(folder / "a.jsonl", [1, 2])
    documents(folder / "more/a.jsonl", [3])
    documents(folder / ".hidden/c.jsonl", [4])
    documents(folder / "old.jsonl.bak", [5])
    shutil.copy(folder / "a.jsonl", folder / "b.jsonl")
    tokenized(folder, output, append=True)
    with tarfile.open(tmp_path / "week.tar", "w") as archive:
        archive.add(documents(tmp_path / "d.jsonl", [6, 7]), "inner/d.jsonl")
    tokenized([folder, tmp_path / "week.tar"], output, append=True)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    for place, expected in {
        "in/a.jsonl:2": [("train", 1)],
        "link/a.jsonl:2": [("train", 1)],
        "more/a.jsonl:1": [("train", 2)],
        "inner/d.jsonl:2": [("train", 4)],
        "week.tar/inner/d.jsonl:3": [("no_record", "out")],
        "b.jsonl:2": [("train", 1), ("copy", "out")],
        "old.jsonl.bak": [("skipped", "out")],
        "in/.hidden/c.jsonl:1": [("skipped", "out")],
        "d.jsonl:1": [("no_such_input", "out")],  # that is a file here, and not the member
        "e.jsonl:1": [("no_such_input", "out")],
    }.items():
        assert answer(output, place) == expected, place
    with pytest.raises(JobError, match="2 inputs end with"):
        traced(output, source="a.jsonl:1")
    with pytest.raises(JobError, match="which record"):
        traced(output, source="in/a.jsonl")


def test_a_limit_is_told_from_a_blank_line_and_from_the_end_of_a_file(tmp_path):
    documents(tmp_path / "in/a.jsonl", [1])
    (tmp_path / "in/b.jsonl").write_text('{"tokens": [2]}\n\n{"tokens": [3]}\n{"tokens": [4]}\n')
    documents(tmp_path / "in/c.jsonl", [5])
    first = tokenized(tmp_path / "in", tmp_path / "first", limit=3)
    run("convert", input=first, output=tmp_path / "second", limit=2, format="arrow")
    for place, expected in {
        "a.jsonl:2": ("no_record", "first"),
        "b.jsonl:1": ("train", 1),
        "b.jsonl:2": ("no_record", "first"),
        "b.jsonl:3": ("beyond_limit", "second"),
        "b.jsonl:4": ("beyond_limit", "first"),
        "c.jsonl:1": ("beyond_limit", "first"),
    }.items():
        assert answer(tmp_path / "second", place) == [expected], place


def test_later_outputs_that_filter_or_read_a_part_and_earlier_ones_that_are_gone(tmp_path):
    source, flags = documents(tmp_path / "a.jsonl", range(1, 7)), {"num_shards": 2}
    first, part = tokenized(source, tmp_path / "first", **flags), tmp_path / "part"
    run("convert", input=max(first.glob("train/*")), output=part, format="arrow")
    assert answer(part, "a.jsonl:3") == [("not_read", "part")]

    def pipeline(p):
        return p | ReadShards(str(first)) | "Five" >> FilterRows(lambda r: r["input_ids"][0] != 5)

    (reason,) = traced(written(pipeline, tmp_path / "own"), source="a.jsonl:5")["reasons"]
    assert (reason["kind"], reason["step"]) == ("dropped", "Five")
    tokenized(source, first, shuffle=True, overwrite=True, **flags)
    assert "has changed" in traced(part, source="a.jsonl:3")["reasons"][0]["message"]
    shutil.rmtree(first)
    assert answer(part, "a.jsonl:3") == [("unknown", "part")]
    assert answer(part, "a.jsonl:4") == [("train", 0)]


def test_whole_files_and_keys_are_records_too(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a:1.py").write_text("print(1)\n")
    run("codegeex", input=tmp_path / "src", output=tmp_path / "code", seq_length=31)
    assert answer(tmp_path / "code", "a:1.py") == [("train", 0)]
    database = codegeex_lmdb(tmp_path / "db", [[1, 2], [3, 4]])
    run("codegeex", input=database, output=tmp_path / "ids", seq_length=7)
    assert answer(tmp_path / "ids", "db:0") == [("train", 0)]
    assert answer(tmp_path / "ids", "db:2") == [("no_record", "ids")]


def test_a_row_without_text_shows_its_values(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"score": 1.5}])
    run("convert", input=source, output=tmp_path / "out", format="parquet")
    (sequence,) = traced(tmp_path / "out", row=0)["rows"][0]["sequences"]
    assert (sequence["span"], sequence["text"]) == (None, "1.5")


def test_conversations_have_their_marks_and_a_filtered_one_its_reason(tmp_path):
    records = [{"messages": said(f"Q{n}?", f"A{n}."), "label": n != 1} for n in range(3)]
    source, output = write_jsonl(tmp_path / "chats.jsonl", records), tmp_path / "out"
    run("chat", input=source, output=output, tokenizer=chat_tokenizer(), fit="pack", max_length=256)
    for sequence in traced(output, row=0)["rows"][0]["sequences"]:
        trained = [one["text"] for one in sequence["texts"]["input_ids"] if one["role"] == "plain"]
        assert [text[:3] for text in trained] == [f"A{sequence['position'] - 1}."]
    assert answer(output, "chats.jsonl:2") == [("dropped", "out")]


def test_an_older_output_says_that_it_has_no_origins():
    step = {"step": 1, "batch_size": 1, "order": "sampler"}
    for flags in ({"row": 0}, {"source": "a.jsonl:1"}, step):
        with pytest.raises(JobError, match="has no origins"):
            traced(ROOT / "tests/stored/version-2/chat", **flags)


@pytest.mark.slow
def test_names_ids_and_texts_cannot_control_a_terminal(tmp_path):
    text, output = "red \x1b[31m\u202e\nRow 9", tmp_path / "out"
    source = write_jsonl(tmp_path / "a\x1b\nRow 8.jsonl", [{"id": "\x07\nRow 7", "text": text}])
    run("lm_corpus", input=source, output=output, tokenizer=GPT2, format="parquet")
    printed = command("trace", output, row=0).stdout
    assert "red \\x1b[31m\\u202e\\nRow 9" in printed
    for shown in (printed, as_text(traced(output, source=f"{source}:1")).plain):
        assert all(line.isprintable() for line in shown.split("\n"))
        assert shown.count("\nRow") == (shown is printed)
    (sequence,) = json.loads(command("trace", output, row=0, json=True).stdout)["rows"][0][
        "sequences"
    ]
    assert (sequence["source"], sequence["text"]) == (str(source), f"{text}<|endoftext|>")
