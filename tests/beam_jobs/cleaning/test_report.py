"""The report's pairs and borderline records, whose texts it reads again from the input."""

import gzip
import html
import random
import re
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import describe
from tests.support.chats import chat, said
from tests.support.filters import AtLeast
from tests.support.inputs import json_lines, write_jsonl
from tests.support.jobs import run, written
from tests.support.outputs import contents_of
from trainshards.audit.cases import cases_of
from trainshards.audit.comparison import compare_copies, compare_words
from trainshards.errors import UsageError
from transforms import Decontaminate, ReadDocuments


def prose(seed, count=150):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghij", k=6)) for _ in range(count))


def edited(text, new):
    words = text.split()
    return " ".join([*words[:70], new, *words[71:]]), words[70]


def page_of(output):
    path = output.parent / "report.html"
    flags = [str(output), "--html", str(path), "--samples", "0"]
    describe._describe(describe.make_parser().parse_args(flags))
    return path.read_text()


def marks_in(page):
    return list(map(html.unescape, re.findall("<mark>(.*?)</mark>", page, re.DOTALL)))


def write(folder, kind, texts):
    """Saves the texts as one kind of input, and gives the flags that read it."""
    records, path = [{"body": text} for text in texts], folder / f"in.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
    elif kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.jsonl", json_lines(records[:20]))
            archive.writestr("deep/b.jsonl", json_lines(records[20:]))
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress(json_lines(records).encode()))
    elif kind == "csv":
        path.write_text("\r\n".join(["body", *texts]), encoding="utf-16")
    elif kind == "txt":
        path.write_text("\n\n".join(texts), encoding="gbk")
        return {"input": path, "documents": "lines", "encoding": "gbk"}
    elif kind == "files":
        path.mkdir()
        for number, text in enumerate(texts):
            (path / f"{number}.txt").write_text(text)
        return {"input": path}
    else:
        path.write_text("\ufeff\n" + json_lines(records).replace("\n", "\r\n"))
    return {"input": path, "text_field": "body"}


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "zip", "csv", "txt", "files"])
def test_twins_stand_side_by_side_with_their_differences(tmp_path, many_portions, kind):
    texts = [prose(n) for n in range(30)]
    copy, replaced = edited(texts[13], "<script>字</script>")
    flags = write(tmp_path, kind, [*texts, copy, texts[14]])
    run("clean", **flags, output=tmp_path / "out", dedup="near")
    pairs = {(one["text"], one["match"]["text"]) for one in cases_of(str(tmp_path / "out"))}
    assert pairs == {(copy, texts[13]), (texts[14], texts[14])}
    page = page_of(tmp_path / "out")
    assert marks_in(page) == ["<script>字</script>", replaced] and "<script" not in page
    assert "dropped 2 of 32 (6.2%)" in page and "The texts are the same." in page
    assert not any(b"<script>" in content for content in contents_of(tmp_path / "out").values())


def test_conversations_are_shown_by_their_turns(tmp_path):
    copy, replaced = edited(prose(1), "changed")
    records = [{"q": "Why?", "a": answer} for answer in (prose(1), prose(2), copy)]
    out = chat(tmp_path, records, dedup="near", prompt_field="q", completion_field="a")
    (case,) = cases_of(str(out))
    assert case["text"] == f"Why?\n\n{copy}"
    assert marks_in(page_of(out)) == ["changed", replaced]


def test_a_twin_is_read_as_its_own_output_read_it(tmp_path):
    chats = write_jsonl(tmp_path / "old.jsonl", [{"messages": said("Why?", prose(1))}])
    run("clean", input=chats, output=tmp_path / "old", dedup="near", conversations=True)
    copy, replaced = edited(prose(1), "changed")
    path = write_jsonl(tmp_path / "new.jsonl", [{"text": f"Why? {copy}"}, {"text": prose(2)}])
    run("clean", input=path, output=tmp_path / "out", dedup="near", dedup_against=tmp_path / "old")
    assert marks_in(page_of(tmp_path / "out")) == ["changed", replaced]
    shutil.rmtree(tmp_path / "old")
    assert f"The output {tmp_path}/old is no longer there." in page_of(tmp_path / "out")


@pytest.mark.parametrize("mode", ["drop", "report"])
def test_an_item_is_marked_within_a_long_page(tmp_path, mode):
    items = [{"question": prose(n, 30), "answer": "4"} for n in range(5)]
    benchmark = write_jsonl(tmp_path / "test.jsonl", items)
    planted = items[3]["question"].upper().replace(" ", ",\n", 3)
    texts = [prose(7), f"{prose(8, 9000)} {planted} {prose(9, 9000)}"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    out = tmp_path / "out"
    run("clean", input=path, output=out, decontaminate=benchmark, decontaminate_mode=mode)
    page = page_of(out)
    assert "1 of 5 items found" in page
    assert marks_in(page) == [planted, items[3]["question"]] and len(page) < 20_000
    assert not any(items[3]["question"].encode() in one for one in contents_of(out).values())

    write_jsonl(benchmark, items[::-1])
    page = page_of(out)
    assert f"{benchmark} has changed since" in page and items[1]["question"] not in page
    benchmark.unlink()
    assert f"{benchmark} is no longer there." in page_of(out)


@pytest.mark.parametrize("layout", ["archive", "a file for each item"])
def test_items_are_found_again_in_archives_and_folders_by_named_fields(tmp_path, layout):
    items = [{"question": prose(n, 30), "task": prose(10 + n, 30)} for n in range(3)]
    benchmark = tmp_path / "items"
    if layout == "archive":
        with zipfile.ZipFile(benchmark := tmp_path / "b.zip", "w") as archive:
            archive.writestr("in/test.jsonl", json_lines(items))
    for number, item in enumerate(items):
        write_jsonl(tmp_path / f"items/{number}.json", [item])
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(7)}, {"text": items[1]["task"]}])
    step = Decontaminate(benchmark, fields=["task"])
    out = written(lambda p: p | ReadDocuments(path) | step, tmp_path / "out")
    assert [case["match"].get("text") for case in cases_of(str(out))] == [items[1]["task"]]


def test_borderline_records_are_shown_only_while_their_file_is_the_same(tmp_path):
    folder, out = tmp_path / "<i>", tmp_path / "out"
    for name, values in {"a": (1, 2, 3, 7, 8, 9), "b": (4, 5, 6)}.items():
        path = write_jsonl(folder / f"{name}.jsonl", [{"text": f"0.{n} <t{n}>"} for n in values])
        written(lambda p: p | ReadDocuments(folder) | AtLeast(0.5), out, append=True)

    def shown():
        page = page_of(out)
        assert "<i>" not in page and "b.jsonl, line 2" in page
        return "".join(re.findall(r"&lt;t(\d)&gt;", page)), page

    assert shown()[0] == "432567"
    content = path.read_text()
    path.write_text(content)  # only touched
    assert shown()[0] == "432567"
    path.write_text(content.replace("t", "u"))
    assert shown()[0] == "327" and "b.jsonl has changed since the job read it." in shown()[1]
    path.unlink()
    assert shown()[0] == "327" and "b.jsonl is no longer there." in shown()[1]


@pytest.mark.parametrize(
    ("compare", "texts", "different"),
    [
        (compare_copies, ["a b c d. a b c d.", "a b c d. a B c d."], ["b ", "B "]),
        (compare_copies, ["今天天气很好我们去玩", "今天天气不好我们去玩"], ["很", "不"]),
        (compare_copies, ["x " * 9000 + "y", "x  " * 9000 + "z"], ["y", "z"]),
        (compare_copies, ["", "a"], ["a"]),
        (compare_words, ["so A, b c d e no", "a b\nc d e"], ["so ", "no"]),
    ],
    ids=range(5),
)
def test_the_runs_make_up_the_text_and_show_what_differs(compare, texts, different):
    sides = compare(texts)
    assert ["".join(run.text for run in runs) for runs in sides] == texts
    assert [run.text for runs in sides for run in runs if not run.is_shared] == different


def test_a_report_replaces_only_a_report(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "One."}])
    run("clean", input=path, output=tmp_path / "out")
    assert page_of(tmp_path / "out") == page_of(tmp_path / "out")
    (tmp_path / "report.html").write_text(mine := "<!doctype html>\n<h1>Mine</h1>")
    with pytest.raises(UsageError, match="is no report"):
        page_of(tmp_path / "out")
    assert (tmp_path / "report.html").read_text() == mine
