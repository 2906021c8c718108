"""Copies and splits among the input of a job that cleans, or that reads what was cleaned."""

import gzip
import json
import shlex
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from beam_jobs.cli.reports.html_page import as_html
from beam_jobs.cli.reports.terminal import as_text
from tests.support.chats import chat_tokenizer, said
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_recipe
from tests.support.outputs import manifest_of
from tests.support.tokenizers import GPT2
from trainshards.audit.description import describe
from trainshards.core.arrays import Ragged
from trainshards.errors import JobError
from trainshards.kernels.prose import measure

RECORDS = [{"text": f"Page {n}.", "messages": said(f"Why {n}?", "So.")} for n in range(40)]


def counts_of(output):
    return manifest_of(output)["counts"]


@pytest.fixture
def years(tmp_path):
    for year in ("2023", "2024"):
        (tmp_path / "in" / year).mkdir(parents=True)
    write_jsonl(tmp_path / "in/2023/a.jsonl", RECORDS)
    write_jsonl(tmp_path / "in/2023/b.jsonl", RECORDS[:3])
    flags = {"input": tmp_path / "in", "output": tmp_path / "out", "max_drop_fraction": 1}
    return flags | {"where": "file() ~ '/2024/|gz$'"}


@pytest.mark.parametrize("kind", ["copy", "link", "packed"])
def test_no_copy_stands_for_another_under_a_condition_on_the_path(tmp_path, years, kind):
    original, copy = tmp_path / "in/2023/a.jsonl", tmp_path / "in/2024/a.jsonl"
    if kind == "packed":
        original.with_suffix(".jsonl.gz").write_bytes(gzip.compress(original.read_bytes()))
    elif kind == "link":
        copy.symlink_to(original)
    else:
        shutil.copy(original, copy)
    with pytest.raises(JobError, match="is a copy of") as error:
        run("clean", **years)
    globs = shlex.split(str(error.value).splitlines()[1].partition(": ")[2])[1:]
    run("clean", **years, exclude=globs)
    assert counts_of(years["output"])["rows_written"] == 40
    run("clean", **years | {"where": "len(text) > 0", "overwrite": True})
    assert counts_of(years["output"])["records_read"] == 43


def test_a_condition_on_the_path_notices_a_move_and_an_appended_copy(tmp_path, years):
    write_jsonl(tmp_path / "in/2024/c.jsonl", RECORDS[:1])
    run("clean", **years | {"input": [tmp_path / "in", tmp_path / "in/2024"]})
    assert not run("clean", **years).is_new
    shutil.move(tmp_path / "in/2023/b.jsonl", tmp_path / "in/2024/b.jsonl")
    with pytest.raises(JobError, match="overwrite"):
        run("clean", **years)
    with pytest.raises(JobError, match=r"2024/b.jsonl is a copy of \S+2023/b.jsonl"):
        run("clean", **years, append=True)
    write_jsonl(tmp_path / "in/2024/d.jsonl", RECORDS[5:7])
    run("clean", **years, append=True, exclude="b.jsonl")
    assert counts_of(years["output"])["rows_written"] == 3


def test_equal_documents_are_read_beside_files_of_records(tmp_path):
    for folder in ("docs", "mirror"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text("One document.")
    for name in ("a.jsonl", "b.jsonl"):
        write_jsonl(tmp_path / name, RECORDS)
    paths = [tmp_path / name for name in ("a.jsonl", "b.jsonl", "docs", "mirror")]
    flags = {"output": tmp_path / "out", "dedup": "exact", "max_drop_fraction": 1}
    run("clean", input=paths, **flags)
    assert counts_of(tmp_path / "out")["records_read"] == 42
    copies = (tmp_path / "out/copies.jsonl").read_text().splitlines()
    assert [json.loads(line)["path"] for line in copies] == [str(paths[1])]

    # A document may begin as an old one does, which a file of records may not.
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.txt").write_text("One document. And more.")
    run("clean", input=[*paths, tmp_path / "new"], **flags, append=True)
    assert counts_of(tmp_path / "out")["records_read"] == 43


@pytest.mark.parametrize("job", ["clean", "lm_corpus", "codegeex", "chat"])
def test_a_job_merges_the_splits_of_an_output_only_if_each_is_named(tmp_path, job):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    cleaned, out = tmp_path / "cleaned", tmp_path / "out"
    run("clean", input=tmp_path / "a.jsonl", output=cleaned, validation_fraction=0.3)
    flags = {
        "clean": {},
        "lm_corpus": {"tokenizer": GPT2},
        "codegeex": {"tokenizer": GPT2, "language": "python"},
        "chat": {"tokenizer": chat_tokenizer()},
    }[job] | {"output": out}
    for whole in (cleaned, f"{cleaned}/*/*.jsonl"):
        with pytest.raises(JobError, match=f"one of:\n +{cleaned}/train\n +{cleaned}/validation"):
            run(job, input=whole, **flags)
    if job == "clean":
        run(job, input=cleaned, exclude="validation", **flags)
        assert counts_of(out)["records_read"] == manifest_of(cleaned)["splits"]["train"]["rows"]
        run(job, input=[cleaned / "train", cleaned / "validation"], **flags, overwrite=True)
        assert counts_of(out)["records_read"] == 40


def test_describe_leads_to_the_cleaning_of_a_recipes_sources(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    write_jsonl(tmp_path / "b.jsonl", RECORDS[:9])
    recipe = {
        "job": "lm_corpus",
        "tokenizer": str(GPT2),
        "sources": {"a": {"input": "a.jsonl", "where": "len(text) > 7"}, "b": {"input": "b.jsonl"}},
        "outputs": {"gpu": {"for": "megatron"}},
        "output": "out",
    }
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    run_recipe(tmp_path / "r.yaml")
    source, options = f"{tmp_path}/out/sources/a", {"samples": 0, "rows": 1, "tokenizer": None}
    description = describe(f"{tmp_path}/out/gpu", **options)
    assert description["cleaned_in"] == [source]
    assert source in as_text(description).plain
    assert source in as_html(description)
    with pytest.raises(JobError, match=f"out/gpu\nEach source, with its cleaning:\n  {source}"):
        describe(f"{tmp_path}/out", **options)


def test_the_measures_of_quality_are_the_same_in_both_normal_forms():
    texts = ["", "The café is naïve.", "Plain “text”.", "Sáng nay chúng tôi", "한국어 がぎ", "é"]

    def measured(form):
        rows = pa.array([unicodedata.normalize(form, text) for text in texts], pa.large_string())
        return np.vstack(measure(Ragged.from_arrow(rows[1:])))

    assert measured("NFD").tolist() == measured("NFC").tolist()
