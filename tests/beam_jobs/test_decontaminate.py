"""Jobs with --decontaminate."""

import json
import pickle
import shutil
from unittest import mock

import apache_beam as beam
import pytest

from beam_jobs.cli.summary import summary_lines
from tests.support.chats import chat_tokenizer, said
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_pipeline, run_recipe
from tests.support.outputs import assert_manifest_describes, contents_of, manifest_of
from tests.support.quizzes import QUESTIONS, page, prose
from trainshards.errors import JobError
from transforms import Decontaminate, ReadDocuments, WriteToParquet, two_pass


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_pages(path, held):
    """Every fourth page holds the items with the next of these lists of numbers."""
    items = [own if n == 0 else [] for own in held for n in range(4)]
    texts = (page(*(QUESTIONS[i] for i in own), seed=(path.name, n)) for n, own in enumerate(items))
    write_jsonl(path, [{"text": text} for text in texts])
    return path


@pytest.fixture
def flags(tmp_path, many_portions):
    write_jsonl(tmp_path / "a.jsonl", [{"question": one} for one in [*QUESTIONS[:9], "Why?"]])
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": one} for one in QUESTIONS[9:]])
    return {
        "input": write_pages(tmp_path / "web.jsonl", [[0], [0, 1, 9], [1]]),
        "output": tmp_path / "out",
        "decontaminate": [tmp_path / "a.jsonl", tmp_path / "b.jsonl"],
    }


def found_in(output):
    return [(one["contaminated"], one["items"]) for one in manifest_of(output)["contamination"]]


@pytest.mark.parametrize("dedup", ["none", "near"])
@pytest.mark.parametrize("mode", ["drop", "report"])
def test_each_item_counts_once_over_chunks_and_parts(tmp_path, flags, mode, dedup):
    out, flags = flags["output"], flags | {"decontaminate_mode": mode, "dedup": dedup}
    run("clean", **flags)
    assert found_in(out) == [(2, 10), (1, 3)]
    assert manifest_of(out)["counts"]["rows_written"] == (9 if mode == "drop" else 12)
    if mode == "drop":
        first, *others = lines_of(out / "dropped.jsonl")
        assert [line["position"] for line in (first, *others)] == [1, 5, 9]
        assert (first["step"], first["rule"], first["value"]) == (
            "decontaminate",
            "benchmark_item",
            1,
        )
        assert first["match"] == {
            "source": str(tmp_path / "a.jsonl"),
            "unit": "line",
            "position": 1,
        }
        assert not any(QUESTIONS[0].encode() in file for file in contents_of(out).values())
    else:
        flagged = lines_of(out / "flagged.jsonl")
        pairs = [(line["position"], line["match"]["position"]) for line in flagged]
        assert pairs == [(1, 1), (5, 1), (5, 2), (5, 1), (9, 2)]

    run(
        "clean", **flags | {"input": write_pages(tmp_path / "more.jsonl", [[1, 2]]), "append": True}
    )
    assert found_in(out) == [(3, 10), (1, 3)]
    assert [line["position"] for line in lines_of(out / "contaminated.jsonl")] == [1, 2, 1]
    assert [line["position"] for line in lines_of(out / "contaminated-added-0001.jsonl")] == [3]
    summary = "\n".join(summary_lines(manifest_of(out), out))
    assert "a.jsonl: 3 of 10 items found (30.0%), 1 too short to search for" in summary
    assert_manifest_describes(out)


def test_a_stopped_job_resumes_to_the_same_files(tmp_path, flags):
    run("clean", **flags | {"output": tmp_path / "whole"})
    with (
        mock.patch.object(two_pass, "lay_out", side_effect=JobError("stop")),
        pytest.raises(Exception, match="stop"),
    ):
        run("clean", **flags)
    with mock.patch(
        "trainshards.cleaning.decontamination.step.overlaps", side_effect=AssertionError
    ):
        run("clean", **flags)
    assert contents_of(flags["output"]) == contents_of(tmp_path / "whole")


def test_a_benchmark_counts_by_its_content(tmp_path, flags):
    run("clean", **flags)
    flags["decontaminate"][1] = shutil.move(tmp_path / "b.jsonl", tmp_path / "moved.jsonl")
    assert not run("clean", **flags).is_new
    write_jsonl(tmp_path / "moved.jsonl", [{"prompt": one} for one in QUESTIONS[8:]])
    with pytest.raises(JobError, match="Nothing was appended"):
        run("clean", **flags, append=True)


def test_any_turn_of_a_conversation_counts(tmp_path, flags):
    system = [{"role": "system", "content": QUESTIONS[0]}]
    chats = [system + said("a", "b"), said("a", "b", QUESTIONS[1], "d"), said("a", QUESTIONS[2])]
    chats += [said(prose(n), "b") for n in range(4)]
    write_jsonl(flags["input"], [{"messages": chat} for chat in chats])
    run("chat", **flags, tokenizer=chat_tokenizer())
    dropped = lines_of(flags["output"] / "dropped.jsonl")
    assert [line["match"]["position"] for line in dropped] == [1, 2, 3]


def test_a_recipe_names_benchmarks_beside_itself(tmp_path, flags):
    keys = "job: clean\ninput: web.jsonl\noutput: out\ndecontaminate: [a.jsonl, b.jsonl]\n"
    (tmp_path / "recipe.yaml").write_text(keys)
    run_recipe(tmp_path / "recipe.yaml")
    run_recipe(tmp_path / "out/recipe.yaml", output=tmp_path / "again")
    assert found_in(tmp_path / "out") == found_in(tmp_path / "again") == [(2, 10), (1, 3)]


def test_the_index_stays_out_of_the_graph_and_serves_two_sinks(tmp_path, flags):
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": prose(n)} for n in range(2000)])
    step, sizes = Decontaminate(flags["decontaminate"]), []
    assert len(pickle.dumps(step.work)) > 10**6
    shutil.move(tmp_path / "b.jsonl", tmp_path / "gone")

    def pipeline(p):
        kept = p | ReadDocuments(flags["input"]) | step
        return [kept | name >> WriteToParquet(tmp_path / name) for name in ("x", "y")]

    def measured(p, real=beam.Pipeline.run, **options):
        sizes.append(p.to_runner_api().ByteSize())
        return real(p, **options)

    with mock.patch.object(beam.Pipeline, "run", measured):
        run_pipeline(pipeline)
    assert max(sizes) < 300_000
    assert found_in(tmp_path / "x") == found_in(tmp_path / "y") == [(2, 10), (0, 2000)]
