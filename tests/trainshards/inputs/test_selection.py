"""Which files are data, and what is said of those that are not what they seem."""

import gzip
import json
import os
import re
import shlex
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.inputs import json_lines
from tests.support.jobs import command, run
from tests.support.outputs import manifest_of, rejects_of, rows_of
from tests.support.records import notices, saved, texts
from tests.support.tokenizers import GPT2
from tests.trainshards.inputs.test_archives import packed
from trainshards.errors import DamagedFileError, JobError
from trainshards.inputs.options import globs_of
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.parser import TextParser


def records(*texts):
    return json_lines({"text": text} for text in texts).encode()


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), file := pa.BufferOutputStream())
    return file.getvalue().to_pybytes()


RECORDS = records("a", "b")
BOOK = "It was a long story. " * 1000
CODE = {f"src/f{n}.{['py', 'c', 'go', 'vue', 'zig'][n % 5]}": f"code {n} " * 9 for n in range(19)}
HUB_CLONE = {
    ".gitattributes": "*.jsonl filter=lfs",
    "README.md": "About the data",
    "CITATION.cff": "cff-version: 1.2.0",
    "stories.py": "import datasets\n" * 100,
    "dataset_infos.json": json.dumps({"default": {"features": {"text": {}}}}, indent=2),
    "data/train.jsonl": RECORDS,
}
PAGE = "<!DOCTYPE html>\n<html><body>404</body></html>"


def folder_of(folder, files):
    for name, content in files.items():
        saved(folder / name, content)
    return folder


def choices(path, **options):
    """Pastes each option that the error offers, and gives the texts that are then read."""
    with pytest.raises(JobError) as raised:
        texts(path, **options)
    offered = re.findall(r"(?m): `(include|exclude)` (.*)$", str(raised.value))
    return [texts(path, **options, **{name: shlex.split(globs)}) for name, globs in offered]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"europarl.cs": "Ahoj"}, ["Ahoj"]),
        ({f"{n}.jsonl": records(n) for n in ("authors", "license-mit", "notice", "x")}, None),
        ({f"{n}.txt": n for n in ("license-plates", "readme_data", "urls")}, None),
        ({"a.txt": BOOK, "b.txt": BOOK, "notes.jsonl": RECORDS}, [BOOK, BOOK]),
        ({"a.jsonl": records(BOOK), "a.py": "pass", "a.log": "ran", "a.json": "{}"}, [BOOK]),
        ({"a.jsonl": RECORDS, "nohup.out": BOOK, "slurm-12.out": BOOK}, ["a", "b"]),
        ({f"a.jsonl{end}": RECORDS for end in ("", ".bak", ".orig", "~", ".tmp")}, ["a", "b"]),
        ({"a.jsonl": RECORDS, "b.jsonl.gz": gzip.compress(records("c"))}, ["a", "b", "c"]),
        ({"wiki_00": "a", "wiki_01": "b", "wiki.2": "c"}, ["c", "a", "b"]),
        ({"server.log": "started"}, ["started"]),
        (HUB_CLONE, ["a", "b"]),
        (CODE, list(CODE.values())),
    ],
    ids=range(12),
)
def test_the_one_kind_that_remains_is_read(tmp_path, files, expected, is_packed):
    expected = expected or [name.partition(".")[0] for name in files]
    path = saved(tmp_path / "a.zip", packed(files, "zip")) if is_packed else tmp_path
    assert texts(path if is_packed else folder_of(path, files)) == expected


@pytest.mark.parametrize("layout", ["folder", "glob", "archive", "beside another input"])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"e.cs": "Ahoj", "e.pl": "Hej"}, [["Ahoj"], ["Hej"], ["Ahoj", "Hej"]]),
        ({"a.txt": "book", "n.jsonl": RECORDS}, [["a", "b"], ["book"], ["book", "a", "b"]]),
        ({"x.jsonl": RECORDS, "x.parquet": parquet("a")}, [["a"], ["a", "b"], ["a", "b", "a"]]),
        ({"x.jsonl": RECORDS, "x.jsonl.1": records("c")}, [["a", "b"], ["c"], ["a", "b", "c"]]),
        ({"a.jsonl": RECORDS, "run.log": BOOK}, [[BOOK], ["a", "b"], ["a", "b", BOOK]]),
        ({"-a 'b' [1]\n$c": "odd", "d.txt": "d"}, [["odd"], ["d"], ["odd", "d"]]),
        ({"x.jsonl": RECORDS, "x.jsonl.gz": gzip.compress(records("b"))}, [["a", "b"]]),
        ({"x.jsonl": RECORDS, "x (1).jsonl": records("a")}, [["a", "b"]]),
        ({"x/a.txt": "ab", "x.bak/a.txt": "a"}, [["ab"]]),
        (
            {"x.txt": "new", "x.txt.gz": gzip.compress(b"old"), "y.txt.gz": gzip.compress(b"y")},
            [["new", "y"]],
        ),
        ({"notes.txt": "hi", "book.pdf": b"%PDF-1.7\n" * 99}, [["hi"]]),
        ({"a.txt": "a", "b.txt": "床前明月光，疑是地上霜".encode("gbk")}, [["a"]]),
        ({"a.txt": "a", "b.txt": "wide".encode("utf-16-le")}, [["a"]]),
    ],
    ids=range(13),
)
def test_each_choice_that_an_error_offers_works_when_pasted(tmp_path, files, expected, layout):
    folder = tmp_path / "my [data]"
    if layout == "archive":
        path = saved(folder / "a.zip", packed(files, "zip"))
    else:
        path = folder_of(folder, files) / ("*" if layout == "glob" else "")
    if layout == "beside another input":
        others = {"p.cs": "p", "q.txt": "q", "r.jsonl.gz": gzip.compress(records("r"))}
        path = [path, *(saved(tmp_path / name, content) for name, content in others.items())]
        expected = [[*one, "p", "q", "r"] for one in expected]
    assert choices(path) == expected


def test_only_a_job_for_code_takes_records_for_fixtures(tmp_path):
    assert choices(folder_of(tmp_path, CODE | {"x.jsonl": RECORDS}))[:2] == [
        list(CODE.values()),
        ["a", "b"],
    ]


def test_an_archive_beside_its_files_is_not_read_twice(tmp_path):
    folder_of(tmp_path, {"a.zip": packed({"a/1.txt": b"packed"}, "zip"), "a/1.txt": "unpacked"})
    assert choices(tmp_path)[:2] == [["packed"], ["unpacked"]]


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
@pytest.mark.parametrize("name", ["a.{}.gz", "a.{}.zst", "a.{}.bak", "a - Copy.{}", "a (2).{}"])
def test_an_equal_copy_is_read_once_even_if_a_shell_named_it(tmp_path, name, suffix):
    content, expected = (RECORDS, ["a", "b"]) if suffix == "jsonl" else (b"book", ["book"])
    codec = {"gz": "gzip", "zst": "zstd"}.get(name.rpartition(".")[2])
    copy = pa.compress(content, codec, asbytes=True) if codec else content
    paths = [saved(tmp_path / f"a.{suffix}", content), saved(tmp_path / name.format(suffix), copy)]
    assert texts(tmp_path) == texts(paths) == expected
    assert "a copy, so read once" in notices(paths)


def test_a_repository_gives_its_source_files_and_a_data_set_its_records(tmp_path):
    others = {
        "tests/fixtures.jsonl": RECORDS,
        "tests/broken.json": "<html>",
        "tests/table.csv": "a,b\n1,2\n",
        "package.json": '{"name": "x"}',
        "package-lock.json": json.dumps({"packages": BOOK}),
        "manual.pdf": b"%PDF-1.7\n" * 999,
        "build.log": BOOK,
    }
    repository = folder_of(tmp_path / "repo", CODE | others)
    assert texts(repository, source_code=True) == list(CODE.values())
    assert texts(folder_of(tmp_path / "hub", HUB_CLONE), source_code=True) == ["a", "b"]


@pytest.mark.parametrize("source_code", [False, True])
def test_many_small_files_are_no_sliver(tmp_path, source_code):
    folder_of(tmp_path, CODE | {"fixtures.jsonl": records(BOOK * 99)})
    with pytest.raises(JobError, match=r"JSON named \.jsonl: 1 file, 2\.0 MiB, such as fixtures"):
        texts(tmp_path, source_code=source_code)


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        ({"include": "*.txt"}, "abc"),
        ({"include": "*"}, "abc"),
        ({"include": "*.bak"}, "d"),
        ({"include": "drafts"}, "bc"),
        ({"include": ["a.txt", "in/drafts/*.txt"]}, "ab"),
        ({"include": "drafts/**/*.txt", "exclude": "old/"}, "b"),
        ({"exclude": ["in", "test*"]}, "abc"),
    ],
)
def test_a_glob_matches_a_name_a_folder_or_a_path_below_the_input(tmp_path, globs, expected):
    files = {"a.txt": "a", "drafts/b.txt": "b", "drafts/old/c.txt": "c", "d.txt.bak": "d"}
    assert texts(folder_of(tmp_path / "in", files), **globs) == list(expected)


def test_the_plan_lists_each_skipped_file_with_its_size(tmp_path):
    files = {"a.jsonl": records(BOOK), "b.jsonl": RECORDS, "c.py": "pass", "d~": "x", "e": b"\0\0"}
    folder_of(tmp_path, files | {".env": "key", ".git/config": "x"})
    plan = RecordSource(tmp_path, TextParser(), globs=globs_of((), "b.*")).plan()
    assert [(os.path.basename(path), size, why) for path, size, why in plan.skipped] == [
        (".env", 3, "hidden"),
        (".git", None, "hidden"),
        ("b.jsonl", len(RECORDS), "excluded"),
        ("c.py", 4, "a sliver beside the JSON named .jsonl"),
        ("d~", 1, "a backup or a scratch file"),
        ("e", 2, "binary"),
    ]


def test_globs_enter_the_fingerprint_only_through_the_files(tmp_path):
    files = {"a.jsonl": RECORDS, "b.jsonl": records("c")}
    flags = {"tokenizer": GPT2, "output": tmp_path / "out", "overwrite": True}

    def fingerprints(path):
        choices = [{"include": "a.*"}, {"exclude": "b.*"}, {"exclude": "a.*"}]
        runs = (run("lm_corpus", input=path, **flags, **globs) for globs in choices)
        return [result.manifest["fingerprint"] for result in runs]

    first, same, other = fingerprints(folder_of(tmp_path / "in", files))
    assert first == same != other
    _, first, other = fingerprints(saved(tmp_path / "in.zip", packed(files, "zip")))
    assert first != other


def test_convert_follows_the_rule_and_the_globs(tmp_path):
    folder = folder_of(tmp_path / "in", {"x.jsonl": RECORDS, "x.parquet": parquet("a", "b")})
    flags = {"format": "jsonl", "num_shards": 2, "output": tmp_path / "out"}
    with pytest.raises(JobError, match=r"to read only these: --include '\*\.parquet'"):
        run("convert", input=folder, **flags)
    with pytest.raises(JobError, match="Give a glob"):
        trainshards.open(folder)
    assert len(trainshards.open(folder / "*.parquet")) == 2
    out = run("convert", input=folder, include="*.parquet", **flags).output
    run("convert", input=out, exclude="part-00000-*", format="jsonl", output=tmp_path / "half")
    assert rows_of(tmp_path / "half") == [{"text": "b"}]


@pytest.mark.slow
@pytest.mark.parametrize("odd", [os.fsdecode(b"caf\xe9"), "a\nError: forged\x1b[2J"])
def test_an_odd_name_is_read_and_stays_on_its_line(tmp_path, odd):
    folder, out = tmp_path / "in", tmp_path / "out"
    files = {f"{odd}.jsonl": RECORDS + b"broken\n", f"{odd}.png": b"\0"}
    flags = {"tokenizer": GPT2, "output": out, "max_reject_fraction": 0.5}
    ended = [command("lm_corpus", input=folder_of(folder, files), **flags)]
    assert [one["source"] for one in rejects_of(out)] == [f"{folder}/{odd}.jsonl"]
    saved(folder / f"{odd}-2.jsonl", records("c"))
    run("lm_corpus", input=folder, append=True, **flags)
    assert manifest_of(out)["counts"]["rows_written"] == 3
    saved(folder / f"{odd}.txt", "text")
    ended.append(command("lm_corpus", input=folder, **flags, status=1))
    assert not re.search("\nError: forged|\x1b", "".join(one.stdout + one.stderr for one in ended))


@pytest.mark.parametrize("job", ["lm_corpus", "convert"])
@pytest.mark.parametrize(
    "name", ["b.jsonl", "b.parquet", "b.arrow", "b.csv", "b.jsonl.gz", "b.tfrecord"]
)
def test_an_error_page_under_a_data_files_name_is_an_error(tmp_path, job, name):
    folder = folder_of(tmp_path / "in", {"a.jsonl": RECORDS, name: PAGE})
    flags = {"tokenizer": GPT2} if job == "lm_corpus" else {"format": "jsonl"}
    for path in (folder, folder / name):
        with pytest.raises(JobError, match=name):
            run(job, input=path, output=tmp_path / "out", **flags)


def test_a_download_that_was_unpacked_under_its_old_name_is_read(tmp_path):
    assert texts(saved(tmp_path / "a.jsonl.gz", RECORDS)) == ["a", "b"]
    assert texts(saved(tmp_path / "a.jsonl", gzip.compress(RECORDS))) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.xlsx", None, "an Excel workbook; save it as CSV UTF-8"),
        ("a.docx", None, "a document; extract its text"),
        ("a.pdf", b"%PDF-1.7\n", "a PDF file"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0", "a 7-Zip archive; unpack it"),
        ("a.npy", b"\x93NUMPY\1\0", "a NumPy array"),
    ],
)
def test_a_sound_file_that_is_not_read_is_named(tmp_path, name, content, said):
    path = saved(tmp_path / "in" / name, content or b"")
    if content is None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("[Content_Types].xml", "<Types/>")
    for read in (
        texts,
        lambda path: run("convert", input=path, format="jsonl", output=tmp_path / "o"),
    ):
        with pytest.raises(JobError, match=said) as raised:
            read(path)
        assert not isinstance(raised.value, DamagedFileError)
    saved(path.parent / "b.jsonl", records(BOOK))
    assert "Skipped 1 (a sliver" in notices(path.parent)


@pytest.mark.parametrize(
    ("job", "name", "content"),
    [
        ("codegeex", "train.jsonl", records(*["x = 1"] * 200)),
        ("lm_corpus", "train.out", BOOK[:4000]),
    ],
    ids=["records", "a log"],
)
def test_what_lies_beside_source_code_is_not_guessed_at(tmp_path, job, name, content):
    for number in range(3):
        saved(tmp_path / f"in/{number}.py", f"print({number})\n".encode() * 400)
    saved(tmp_path / "in" / name, content if isinstance(content, bytes) else content.encode())
    with pytest.raises(JobError, match="holds several kinds of files"):
        run(job, input=tmp_path / "in", tokenizer=GPT2, output=tmp_path / "out")


def test_a_loading_script_is_left_out_whatever_its_path_holds(tmp_path):
    assert texts(folder_of(tmp_path / "a\tb\nc", HUB_CLONE), source_code=True) == ["a", "b"]
