"""The user names an encoding, and nothing is detected but a byte order mark."""

import gzip
import json

import pytest

from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.records import rejects, saved, texts
from tests.trainshards.inputs.test_archives import packed
from trainshards.errors import JobError, UsageError
from trainshards.inputs import plan

CHINESE, FRENCH = ["床前明月光", "疑是地上霜"], ["déjà vu", "l\u2019été à Noël"]
# The second byte of each of these is a backslash or a brace in Shift JIS.
JAPANESE = ["表示能力ソース", "ボタン本日"]
LAYOUTS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in rows),
    "a.json": lambda rows: json.dumps([{"text": text} for text in rows], ensure_ascii=False),
    "a.csv": lambda rows: "\n".join(["text", *rows]),
    "a.txt": "\n".join,
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "rows"),
    [("gbk", CHINESE), ("cp1252", FRENCH), ("shift_jis", JAPANESE), ("utf-16-le", FRENCH)],
)
def test_a_named_encoding_is_read_and_the_error_points_to_it(
    tmp_path, monkeypatch, name, encoding, rows
):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 16)
    content = LAYOUTS[name](rows).encode(encoding)
    forms = {name: content, f"{name}.gz": gzip.compress(content)}
    for path, stored in (forms | {"a.zip": packed({name: content}, "zip")}).items():
        assert texts(saved(tmp_path / path, stored), documents="lines", encoding=encoding) == rows
    if encoding != "utf-16-le" or name.endswith(".txt"):
        with pytest.raises(JobError, match="`encoding"):
            texts(tmp_path / name, documents="lines")


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_decides(tmp_path, marked):
    assert texts(saved(tmp_path / "a.txt", "été".encode(marked)), encoding="gbk") == ["été"]


def test_a_byte_that_does_not_fit_spoils_only_its_record(tmp_path):
    path = saved(tmp_path / "a.txt", b"caf\xe9\n\x81\nlast")
    assert texts(path, documents="lines", encoding="cp1252") == ["café", "last"]
    assert list(rejects(path, documents="lines", encoding="cp1252")) == [2]


def test_a_whole_file_is_not_lost_among_a_few_rejects(tmp_path):
    saved(tmp_path / "b.jsonl", LAYOUTS["a.jsonl"](["sound"] * 1000))
    saved(tmp_path / "a.jsonl", LAYOUTS["a.jsonl"](CHINESE).encode("gbk"))
    with pytest.raises(JobError, match=r"(?s)a\.jsonl is not in UTF-8.*`exclude` a\.jsonl"):
        texts(tmp_path)


def test_a_book_is_judged_whole_and_a_source_file_is_only_rejected(tmp_path):
    saved(tmp_path / "a.txt", ("A preface. " * 2000 + FRENCH[1]).encode("cp1252"))
    with pytest.raises(JobError, match=r"a\.txt is not in UTF-8"):
        texts(tmp_path)
    assert list(rejects(tmp_path, source_code=True)) == [1]


def test_convert_takes_the_flag_and_a_change_of_it_is_noticed(tmp_path):
    path = saved(tmp_path / "a.csv", "文本\n你好\n".encode("gbk"))
    flags = {"input": path, "format": "jsonl", "output": tmp_path / "out"}
    assert rows_of(run("convert", encoding="gbk", **flags).output) == [{"文本": "你好"}]
    with pytest.raises(JobError, match="--encoding was gbk, and is now cp1252"):
        run("convert", encoding="cp1252", **flags)


@pytest.mark.parametrize("name", ["gkb", "base64"])
def test_what_is_no_encoding_of_text_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="there is no `encoding`"):
        texts(saved(tmp_path / "a.txt", "a"), encoding=name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_utf8_is_not_read_as_the_named_encoding(tmp_path, name):
    saved(tmp_path / "in" / name, LAYOUTS[name](FRENCH).encode("cp1252"))
    saved(tmp_path / "in" / f"b{name}", LAYOUTS[name](["x" * 20_000, "déjà"]).encode())
    with pytest.raises(JobError, match=f"b{name} is in UTF-8, and not in cp1252"):
        texts(tmp_path / "in", encoding="cp1252")


def test_a_book_is_not_lost_for_one_accent(tmp_path):
    saved(tmp_path / "in/a.txt", b"A page.")
    saved(tmp_path / "in/book.txt", b"A long story. " * 9000 + "Café".encode("cp1252"))
    with pytest.raises(JobError, match=r"book.txt is not in UTF-8"):
        texts(tmp_path / "in")
