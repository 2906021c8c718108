"""What users really bring, through the reader that all text jobs share."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import json_lines, write_jsonl
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of, reasons_by_position, rejects_of
from tests.support.records import chunks, rejects, saved, texts
from trainshards.errors import DamagedFileError, JobError
from trainshards.inputs import plan
from trainshards.inputs.records import RecordSource, lines
from trainshards.inputs.records.parser import NOT_UNICODE, TextParser
from trainshards.storage import decoding

TEXTS = ["first", "中文 😀", "two\nlines\u2028", 'a "quote"', "last"]
CLEAN = json_lines({"text": text} for text in TEXTS)
COMPRESSORS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN[:-1],
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        ("\ufeff" + CLEAN).encode("utf-32-be"),
        json.dumps([{"text": text} for text in TEXTS]),
        json.dumps([{"text": text} for text in TEXTS], indent=2),
        "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TEXTS),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("name", ["data.jsonl", "data"])
def test_other_spellings_give_the_same_rows(tmp_path, content, name):
    path = saved(tmp_path / name, content)
    assert (texts(path), rejects(path)) == (TEXTS, {})


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_told_from_the_bytes_and_members_are_joined(tmp_path, kind):
    data = CLEAN.encode()
    members = COMPRESSORS[kind](data[:23]) + COMPRESSORS[kind](data[23:])
    assert texts(saved(tmp_path / "wrong.txt", members)) == TEXTS
    assert texts(saved(tmp_path / "plain.jsonl.gz", data)) == TEXTS


@pytest.mark.parametrize("kind", COMPRESSORS)
@pytest.mark.parametrize("missing", [1, 9, 300])
def test_a_cut_compressed_file_is_an_error(tmp_path, kind, missing):
    data = json_lines({"text": str(n**3)} for n in range(20_000)).encode()
    path = saved(tmp_path / "cut", COMPRESSORS[kind](data)[:-missing])
    with pytest.raises(DamagedFileError, match="cut is damaged at byte"):
        texts(path)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_damaged_later_member_is_an_error(tmp_path, kind):
    member = COMPRESSORS[kind](CLEAN.encode())
    with pytest.raises(DamagedFileError):
        texts(saved(tmp_path / "a", member + b"?" + member[1:]))


@pytest.mark.parametrize("kind", ["gzip", "xz"])
def test_members_may_be_padded(tmp_path, kind):
    member = COMPRESSORS[kind](CLEAN.encode()) + bytes(4)
    assert texts(saved(tmp_path / "a", member * 2)) == TEXTS * 2


def test_zstd_may_start_with_a_skippable_frame(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0size"  # as pzstd writes
    assert texts(saved(tmp_path / "a", skippable + COMPRESSORS["zstd"](CLEAN.encode()))) == TEXTS


def test_text_may_start_like_bz2(tmp_path):
    assert texts(saved(tmp_path / "a.txt", "BZh9 is a mark")) == ["BZh9 is a mark"]


def test_bad_lines_are_rejected_by_number(tmp_path):
    bad = {
        b'{"text": "cut': "not valid JSON",
        b'{"text": "\xff"}': "not valid UTF-8",
        b'{"text": "\\ud800"}': "not valid UTF-8",
        b'{"text": null}': "is null",
        b'{"text": 7}': "not a string",
        b'{"text": ""}': "is empty",
        b'{"body": "x", "id": 1}': "set `text_field` to one of: body",
        b"[1]": "not a JSON object",
        b'{"text": "x", "a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}": "nested too deeply",
    }
    path = saved(tmp_path / "a.jsonl", b"".join(line + b'\n{"text": "ok"}\n' for line in bad))
    found = rejects(path)
    assert texts(path) == ["ok"] * len(bad)
    assert list(found) == list(range(1, 2 * len(bad), 2))
    assert all(part in reason for part, reason in zip(bad.values(), found.values(), strict=True))


def test_a_record_above_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 2**21)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": t} for t in ("a", "x" * 2**22, "b")])
    assert texts(path) == ["a", "b"]
    assert list(rejects(path).values()) == ["the record is larger than 2 MiB"]


def test_a_line_of_100_megabytes_is_read(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 10**8}, {"text": "b"}])
    assert list(map(len, texts(path))) == [10**8, 1]


@pytest.mark.parametrize("size", [7, 64, 1000])
def test_a_large_file_is_split_and_line_numbers_still_count_from_its_start(
    tmp_path, monkeypatch, size
):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", size)
    good = [json.dumps({"tokens": [n] * (1 + n % 30)}) for n in range(120)]
    content = ["broken" if n % 17 == 3 else "" if n % 13 == 5 else g for n, g in enumerate(good)]
    path = saved(tmp_path / "a.jsonl", "\n".join(content))
    assert len(list(RecordSource(path, TextParser()).plan().portions())) > 5
    out = run("lm_corpus", input=path, output=tmp_path / "out", max_reject_fraction=1).output
    assert ids_of(out) == [json.loads(line)["tokens"] for line in content if "{" in line]
    assert list(reasons_by_position(out)) == list(range(4, 121, 17))


@pytest.mark.parametrize("limit", [1, 40, 99, 100, 500])
def test_limit_counts_records_across_portions(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 200)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(100)])
    assert texts(path, limit=limit) == [str(n) for n in range(100)][:limit]


def test_parquet_is_read_by_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 200)
    values = [None if n == 70 else f"row {n}" for n in range(100)]
    pq.write_table(pa.table({"id": range(100), "body": values}), tmp_path / "a", row_group_size=9)
    assert len(chunks(tmp_path / "a", "body")) > 3
    assert texts(tmp_path / "a", text_field="body") == [value for value in values if value]
    assert rejects(tmp_path / "a", text_field="body") == {71: "field 'body' is null"}
    saved(tmp_path / "a", (tmp_path / "a").read_bytes()[:-20])
    with pytest.raises(DamagedFileError):
        texts(tmp_path / "a")


def test_a_folder_of_source_files(tmp_path):
    folder = tmp_path / "my 代码 [1] & 'x'"
    files = {
        "a10.py": "ten\r\n",
        "a2.py": "two",
        "package.json": '{"name": "x"}',
        "sub/b.c.gz": gzip.compress(b"packed"),
        "image.png": b"\x89PNG\0\0",
        "ids.raw": b"a\0b\0",
        ".git/config": "hidden",
        "README.md": "about",
        "_SUCCESS": "",
        "latin.py": b"caf\xe9",
    }
    for name, content in files.items():
        saved(folder / name, content)
    assert texts(folder, source_code=True) == ["two", "ten\n", "packed"]
    assert list(rejects(folder, source_code=True).values()) == [NOT_UNICODE]
    assert chunks(folder, source_code=True)[0].notices == (
        "Skipped 1 (hidden): .git",
        "Skipped 2 (a README, licence, marker or index): README.md, _SUCCESS (5 bytes)",
        "Skipped 1 (no source file, among source files): package.json (13 bytes)",
        "Skipped 2 (binary): ids.raw, image.png (10 bytes)",
    )
    assert texts(folder, documents="files") == ["two", "ten\n", '{"name": "x"}', "packed"]


def test_text_files_by_line_and_json_files_whole(tmp_path):
    assert texts(saved(tmp_path / "a.txt", "a\r\n\nb c\n"), documents="lines") == ["a", "b c"]
    assert texts(saved(tmp_path / "a.jsonl", CLEAN), documents="files") == [CLEAN]


def test_an_odd_value_in_a_json_array_spoils_at_most_its_record(tmp_path):
    records = [
        b'{"text": "a", "score": NaN}',
        b'{"text": "\xff"}',
        b'{"text": "x\\ud800y"}',
        b'{"text": "b", "id": %d}' % 2**70,
    ]
    path = saved(tmp_path / "a.json", b"[%s]" % b",".join(records))
    assert texts(path) == ["a", "b"]
    assert rejects(path) == dict.fromkeys([2, 3], NOT_UNICODE)


def test_a_broken_json_array_is_a_damaged_file(tmp_path):
    with pytest.raises(DamagedFileError, match="line 3"):
        texts(saved(tmp_path / "a.json", '[\n{"text": "a"},\n{"text": "b'))


def test_no_record_has_the_field(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"content": "a", "id": 1}])
    with pytest.raises(JobError, match=r"set --text_field to one of: content \("):
        run("lm_corpus", input=path, output=tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_large_ids_never_wrap(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"tokens": [1, 70_000]}, {"tokens": [-1]}])
    flags = {"input": path, "format": "megatron", "max_reject_fraction": 1}
    out = run("lm_corpus", output=tmp_path / "out", **flags).output
    assert ids_of(out) == [[1, 70_000]]
    assert rejects_of(out)[0]["reason"] == "an id is negative"
    assert manifest_of(out)["counts"]["records_read"] == 2
    with pytest.raises(JobError, match="uint16 cannot hold"):
        run("lm_corpus", output=tmp_path / "forced", megatron_dtype="uint16", **flags)


@pytest.mark.slow
def test_field_names_with_escapes_are_printed_as_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"\x1b[2J[bold]": 1}])
    ended = command("lm_corpus", input=path, output=tmp_path / "out", status=1)
    assert "\\x1b[2J[bold]" in ended.stderr


def test_code_is_never_records(tmp_path):
    code = 'LABELS = [\n{"text": "yes"},\n{"text": "no"}\n]'
    assert texts(saved(tmp_path / "labels.py", code)) == [code]


@pytest.mark.parametrize("seed", range(30))
def test_lines_end_where_pythons_text_files_end_them(seed):
    draw = random.Random(seed)
    weights = [draw.choice([1, 200]), 9, 9, 9, 3]
    content = b"".join(draw.choices([b"\n", b"\r", b"\r\n", b" ", b"a"], weights, k=2000))
    size = draw.choice([1, 7, 500])
    blocks = (content[start : start + size] for start in range(0, len(content), size))
    found = [(n, line.removesuffix(b"\r")) for n, line in lines.numbered_lines(blocks)]
    assert found == list(enumerate(content.splitlines(), 1))


def test_zstd_with_the_largest_window(tmp_path):
    parameter = decoding.zstd.CompressionParameter
    packer = decoding.zstd.ZstdCompressor(options={parameter.window_log: 31})
    content = packer.compress(CLEAN.encode()) + packer.flush()
    assert content[5] >> 3 == 31 - 10  # the frame asks for the whole window
    assert texts(saved(tmp_path / "a.jsonl.zst", content)) == TEXTS


def test_a_lone_return_parts_objects_and_is_white_space_within_one(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"text":\r"a"}\n{"text":"b"}\r{"text":"c"}\r\n{}\n')
    assert (texts(path), list(rejects(path))) == (["a", "b", "c"], [4])
