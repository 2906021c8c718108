"""CSV and TSV, as spreadsheets and programs save them."""

import csv
import gzip
import io
import random

import pyarrow as pa
import pyarrow.csv
import pytest

import trainshards
from tests.support.jobs import run
from tests.support.outputs import ids_of, rejects_of, rows_of
from tests.support.records import chunks, rejects, saved, texts
from tests.support.tokenizers import GPT2, reference_ids
from trainshards.errors import DamagedFileError, JobError

TEXTS = ["plain", "a, b; c", 'a "quote"', "two\n\nlines", "中文 😀", "007", "NA", "=1+1"]


def table(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


ROWS = [("id", "text"), *enumerate(TEXTS)]
CLEAN = table(ROWS, lineterminator="\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", CLEAN[:-1]),
        ("a.csv", "\n\r\n" + table(ROWS, delimiter=";")),
        ("a.csv", "\nsep=;\n\n" + table(ROWS, delimiter=";")),
        ("a.csv", CLEAN + ",\n,\n\n"),
        ("a.csv", CLEAN.replace("id,text", " id , text ", 1)),
        ("a.csv", table(ROWS, quoting=csv.QUOTE_ALL)),
        ("a.csv", table(ROWS, delimiter=";")),
        ("a.csv", "sep=|\r\n" + table(ROWS, delimiter="|")),
        ("a.csv", table([(*row, "", "") for row in ROWS])),
        ("a.csv", table(ROWS, delimiter="\t").encode("utf-16")),
        ("a.tsv", table(ROWS, delimiter="\t")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
    ],
)
def test_every_way_to_save_gives_the_same_texts(tmp_path, name, content):
    assert texts(saved(tmp_path / name, content)) == TEXTS
    assert texts(tmp_path) == TEXTS


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_are_read_as_arrow_reads_them(tmp_path, seed):
    draw = random.Random(seed)
    cells = ["x" + "".join(draw.choices('ab ,;\t"\n\u2028é', k=9)) for _ in range(60)]
    suffix, delimiter = draw.choice([("csv", ","), ("csv", ";"), ("tsv", "\t")])
    rows = [("text", "other"), *zip(cells[::2], cells[1::2], strict=True)]
    path = saved(tmp_path / f"a.{suffix}", table(rows, delimiter=delimiter))
    options = pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    assert texts(path) == pa.csv.read_csv(path, parse_options=options)["text"].to_pylist()


def test_quotes_that_a_program_wrote_bare_in_tsv_stay(tmp_path):
    said = ['"Hello," he said.', '"An open quote', "next", 'closed"']
    path = saved(tmp_path / "a.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in said))
    assert texts(path) == said


def test_a_bad_row_costs_only_itself_and_is_found_by_its_first_line(tmp_path):
    content = b'id,text\n1,"two\nlines"\n2\n3,a,b\n4,"a"b\n5,caf\xe9\n6,last\n'
    path = saved(tmp_path / "a.csv", content)
    assert texts(path) == ["two\nlines", "last"]
    assert rejects(path) == {
        4: "the row has fewer cells than the first, which must name the columns",
        5: "the row has more cells than the first, which must name the columns",
        6: "a cell has text after its closing quote",
        7: "the text is not valid UTF-8; `encoding` names another encoding",
    }


def test_what_leaves_the_rows_in_doubt_is_an_error(tmp_path):
    with pytest.raises(DamagedFileError, match="starts in line 3"):
        texts(saved(tmp_path / "a.csv", 'id,text\n1,a\n2,"cut\nshort'))
    with pytest.raises(JobError, match="several columns named 'text'"):
        texts(saved(tmp_path / "a.csv", "text,text\na,b\n"))


def test_only_whole_columns_of_numbers_become_numbers(tmp_path):
    content = "text,n,x,zip,big\n1,1,0.5,01234,12345678901234567890123\n2,-2,3,98765,1\n"
    path = saved(tmp_path / "a.csv", content)
    run("convert", input=path, format="parquet", output=tmp_path / "out")
    assert rows_of(tmp_path / "out") == [
        {"text": 1, "n": 1, "x": 0.5, "zip": "01234", "big": "12345678901234567890123"},
        {"text": 2, "n": -2, "x": 3.0, "zip": "98765", "big": "1"},
    ]
    (chunk,) = chunks(path, keep=("n",))
    assert chunk.table.to_pydict() == {"text": ["1", "2"], "n": [1, -2]}
    with pytest.raises(JobError, match="beam-jobs convert"):
        trainshards.open(path)


def test_jobs_take_tables(tmp_path):
    content = "id,context,completion\nq1,a,b\nq2,c,\n"
    flags = {"input": saved(tmp_path / "a.csv", content), "tokenizer": GPT2}
    run("finetune", **flags, output=tmp_path / "pairs", max_reject_fraction=0.5)
    assert rows_of(tmp_path / "pairs") == [{"context": [64], "completion": [275]}]
    assert [(one["position"], one["id"]) for one in rejects_of(tmp_path / "pairs")] == [(3, "q2")]
    code = {"text_field": "context", "language": "none", "seq_length": 30, "fit": "pad"}
    run("codegeex", **flags, **code, output=tmp_path / "code")
    assert [row[:1] for row in ids_of(tmp_path / "code")] == reference_ids(GPT2, ["a", "c"])


def test_a_typed_table_and_a_stray_nul(tmp_path):
    path = saved(tmp_path / "a.csv", 'id, text\n1, "a, b"\n2, c\0\n')
    assert texts(path) == ["a, b", "c\0"]
    out = run("convert", input=path, format="jsonl", output=tmp_path / "out").output
    assert rows_of(out) == [{"id": 1, "text": "a, b"}, {"id": 2, "text": "c\0"}]


@pytest.mark.parametrize("job", ["convert", "lm_corpus", "finetune"])
def test_a_title_above_the_header_is_named_as_the_cause(tmp_path, job):
    path = saved(tmp_path / "a.csv", "My export\n\ntext,context,completion\na,b,c\n")
    flags = {"format": "jsonl"} if job == "convert" else {"tokenizer": GPT2}
    with pytest.raises(JobError, match="the first, which must name the columns"):
        run(job, input=path, output=tmp_path / "out", **flags)


def test_convert_says_which_columns_stayed_text(tmp_path):
    path = saved(tmp_path / "a.csv", "id;score\n1;0,5\n2;1\n")
    result = run("convert", input=path, format="jsonl", output=tmp_path / "out")
    (notice,) = result.manifest["notices"]
    assert notice == "The first row of a.csv gave the columns: id (int64), score (string)."


def test_a_whole_sheet_of_empty_rows_is_passed_over(tmp_path):
    assert texts(saved(tmp_path / "a.csv", "text,n\n" + ",\n" * (2**20 + 1) + "a,1\n")) == ["a"]


def test_versions_stay_apart(tmp_path):
    (chunk,) = chunks(saved(tmp_path / "a.csv", "text,v\na,1.1\nb,1.10\n"), keep=("v",))
    assert chunk.table["v"].to_pylist() == ["1.1", "1.10"]


def test_a_table_is_never_taken_for_lines_of_text(tmp_path):
    path = saved(tmp_path / "a.csv", "sentence,label\na,1\n")
    assert "set `text_field` to one of: sentence" in rejects(path, documents="lines")[2]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("Entry not found", "only the line 'Entry not found'"),
        ("文本\n你好\n".encode("gbk"), "encoding=gbk"),
    ],
    ids=["an error", "another encoding"],
)
def test_what_is_no_usable_table_is_named(tmp_path, content, said):
    with pytest.raises(JobError, match=said):
        texts(saved(tmp_path / "a.csv", content))
