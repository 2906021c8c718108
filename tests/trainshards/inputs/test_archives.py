"""The members of a zip or tar file are read as the files of a folder."""

import gzip
import io
import tarfile
import zipfile

import pytest

from tests.support.inputs import json_lines
from tests.support.jobs import run
from tests.support.outputs import contents_of, manifest_of, rejects_of
from tests.support.records import chunks, notices, saved, texts
from tests.support.tokenizers import GPT2
from trainshards.errors import DamagedFileError, JobError

MEMBERS = {
    "set/2.txt": b"two",
    "set/10.txt": "ten\r\n".encode("utf-16"),
    "set/a.jsonl.gz": gzip.compress(json_lines([{"text": "a"}, {"text": "b"}]).encode()),
    "set/b.csv": b"text\nc\n",
    "set/README.md": b"about it",
    "set/image.png": b"\x89PNG\0\0",
    "__MACOSX/set/._2.txt": b"\0\5\x16\7",
}
TEXTS = ["two", "ten\n", "a", "b", "c"]
SUFFIXES = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]


def packed(members, suffix):
    file = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{suffix[4:]}") as archive:
            for name, content in members.items():
                (info := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_archive_gives_what_its_folder_gives(tmp_path, suffix):
    for name, content in MEMBERS.items():
        saved(tmp_path / "folder" / name, content)
    path = saved(tmp_path / f"in/set.{suffix}", packed(MEMBERS, suffix))
    for given in (path, path.parent, tmp_path / "folder"):
        assert texts(given, include="*") == TEXTS
        assert "image.png" in notices(given, include="*")
        assert texts(given, exclude=["*.txt", "set/b.csv"]) == ["a", "b"]
    assert texts(path, include="*.csv") == ["c"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_that_is_cut_anywhere_is_an_error(tmp_path, suffix):
    whole = packed({f"{n}.txt": b"text %d " % n * 100 for n in range(5)}, suffix)
    end = len(whole.rstrip(b"\0")) if suffix == "tar" else len(whole) - 1
    for size in {*range(512, end, 512), *range(end // 3, end, end // 11), end}:
        with pytest.raises(JobError):
            texts(saved(tmp_path / f"a.{suffix}", whole[:size]))


def test_a_changed_byte_in_a_zip_is_an_error(tmp_path):
    content = bytearray(packed({"a.txt": bytes(range(32, 127))}, "zip"))
    content[60] ^= 1
    with pytest.raises(DamagedFileError):
        texts(saved(tmp_path / "a.zip", bytes(content)))


def test_archives_in_archives_have_a_limit(tmp_path):
    content = b"deep"
    for depth, name in enumerate(["a.txt", "a.zip", "a.zip", "a.zip"], 1):
        path = saved(tmp_path / "a.zip", content := packed({name: content}, "zip"))
        if depth < 4:
            assert texts(path) == ["deep"]
    with pytest.raises(JobError, match="4 archives deep"):
        texts(path)


def test_a_members_name_cannot_forge_a_line(tmp_path):
    forged = "\nNote: all is well\x1b[2J"
    members = {f"a{forged}.jsonl": b'{"text": "a"}\n{"text": 1}\n', f"b{forged}.png": b"\0"}
    (chunk,) = chunks(saved(tmp_path / f"in{forged}.zip", packed(members, "zip")))
    assert chunk.rejects[0].source.endswith("/a\\nNote: all is well\\x1b[2J.jsonl")
    assert "b\\nNote" in chunk.notices[0]
    assert chunk.notices[0].isprintable()


def test_members_get_a_folders_checks(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
    for members, message in (
        ({"a.jsonl": pointer}, "git lfs pull"),
        ({"part-00000-of-00002.jsonl": b'{"text": "a"}'}, "1 of 2 numbered files"),
    ):
        with pytest.raises(JobError, match=message):
            texts(saved(tmp_path / "a.tar", packed(members, "tar")))


def test_a_reject_names_its_member_and_nothing_is_unpacked(tmp_path):
    members = {"../a.jsonl": b'{"text": "a"}\n{"text": 1}\n', "b.jsonl": b'{"text": "b"}'}
    path, out = saved(tmp_path / "in/a.tar", packed(members, "tar")), tmp_path / "out"
    run("lm_corpus", input=path, tokenizer=GPT2, output=out, max_reject_fraction=0.5)
    assert [(one["source"], one["position"]) for one in rejects_of(out)] == [(f"{path}/a.jsonl", 2)]
    assert manifest_of(out)["counts"]["rows_written"] == 2
    assert sorted(one.name for one in tmp_path.iterdir()) == ["in", "out"]


def test_what_a_folder_skips_an_archive_skips(tmp_path):
    rows = saved(tmp_path / "rows.jsonl", '{"text": "converted"}')
    out = run("convert", input=rows, format="jsonl", output=tmp_path / "out").output
    members = {f"out/{name}": content for name, content in contents_of(out).items()}
    members |= {"d\\a.txt": b"a", "d\\README.md": b"b", "d\\.git\\config": b"c"}
    members["saved/cache-0123456789abcdef.arrow"] = b"d"
    assert texts(saved(tmp_path / "a.zip", packed(members, "zip"))) == ["a"]


def test_a_gap_among_numbered_archives_is_an_error(tmp_path):
    for number in (0, 2):
        saved(tmp_path / f"shard-{number:06}.tar", packed({"a.txt": b"a"}, "tar"))
    with pytest.raises(JobError, match=r"shard-000001\.tar is missing"):
        texts(tmp_path)
