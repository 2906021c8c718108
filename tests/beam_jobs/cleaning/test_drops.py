"""The lists of drops, the funnel of each source, and the stop when cleaning takes most of one."""

import json
import os
import random
import re
import zipfile
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pytest
import yaml

from beam_jobs.cli.summary import summary_lines
from tests.support.filters import AtLeast, Least
from tests.support.inputs import json_lines, write_jsonl
from tests.support.jobs import run, run_recipe, written
from tests.support.large_jobs import WAYS, treat_as_large
from tests.support.outputs import assert_manifest_describes, contents_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2
from tests.support.tracing import traced
from trainshards.errors import JobError
from trainshards.ops.step import Step
from trainshards.sink.sources import Sources
from transforms import (
    ChunksToDicts,
    DictsToChunks,
    FilterRows,
    ReadDocuments,
)
from transforms.base import StepTransform


def numbers(values):
    return [{"text": f"{value} number {n}"} for n, value in enumerate(values)]


def saved(path, values):
    return write_jsonl(path, numbers(values))


def cleaned(paths, output, *steps, **flags):
    def chunks(p):
        rows = p | ReadDocuments(paths)
        for step in steps or [AtLeast(0.3)]:
            rows |= step
        return rows

    return written(chunks, output, **flags)


def listed(output, stem):
    """Reads a list as a strict reader would, which takes neither NaN nor bad UTF-8."""
    lines = (output / f"{stem}.jsonl").read_bytes().decode().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def places(entries):
    return [(entry["source"], entry["position"]) for entry in entries]


def funnel_of(output):
    return manifest_of(output)["funnel"]


def ends_of(output):
    return {name: (one["read"], one["kept"]) for name, one in funnel_of(output).items()}


@dataclass(frozen=True)
class Halving(Step):
    def __call__(self, chunk):
        halves = np.array_split(np.arange(chunk.table.num_rows), 2)
        return chunk.divided((chunk.table.take(rows), rows) for rows in halves)


@pytest.mark.parametrize("way", ["small", *WAYS, "pieces", "dicts", "appended"])
def test_the_lists_and_the_funnel_account_for_each_record(
    tmp_path, monkeypatch, many_portions, way
):
    chance, values, paths = random.Random(way), {}, []
    for name in "abc":
        own = [chance.choice([None, *[round(chance.random(), 2)] * 9]) for _ in range(120)]
        records = [{} if v is None else {"text": f"{v} x{n % 7}"} for n, v in enumerate(own)]
        paths.append(write_jsonl(tmp_path / f"{name}.jsonl", records))
        values |= {(str(paths[-1]), n + 1): (value, n % 7) for n, value in enumerate(own)}
    steps = [AtLeast(0.2), FilterRows(lambda row: row["text"][-1] != "0"), AtLeast(0.4, "second")]
    flags = {"max_reject_fraction": 1}
    if way in WAYS:
        treat_as_large(monkeypatch, way)
    elif way == "pieces":
        steps.insert(2, StepTransform(Halving()))
    elif way == "dicts":
        steps += [ChunksToDicts(on_reject="log"), DictsToChunks()]
    elif way == "appended":
        flags["append"] = True
        cleaned(paths[:1], tmp_path / "out", *steps, **flags)
    out = cleaned(paths, tmp_path / "out", *steps, **flags)

    def fate(value, mark):
        if value is None or value < 0.2:
            return "rejected" if value is None else "least"
        return "FilterRows" if not mark else "second" if value < 0.4 else "kept"

    def in_all_parts(stem):
        return listed(out, stem) + (listed(out, f"{stem}-added-0001") if "append" in flags else [])

    fates = {place: fate(*value) for place, value in values.items()}
    dropped = in_all_parts("dropped")
    gone = [(place, one) for place, one in fates.items() if one not in ("kept", "rejected")]
    found = list(zip(places(dropped), [entry["step"] for entry in dropped], strict=True))
    assert (sorted(found) if way == "pieces" else found) == gone
    for entry in (entry for entry in dropped if entry["step"] != "FilterRows"):
        assert entry["value"] == values[entry["source"], entry["position"]][0] < entry["threshold"]
    high = [place for place, (value, _) in values.items() if (value or 0) > 0.9]
    flagged = [entry for entry in in_all_parts("flagged") if entry["step"] == "least"]
    assert places(flagged) == sorted(high * 2)

    for path in map(str, paths):
        count = [one for place, one in fates.items() if place[0] == path].count
        steps = funnel_of(out)[path]["steps"]
        ends = {"rejected": count("rejected"), "filtered": count("FilterRows")}
        assert funnel_of(out)[path] == {"read": 120, **ends, "kept": count("kept"), "steps": steps}
        assert list(steps) == ["least", "second"]
        assert steps["second"]["reached"] == count("second") + count("kept")
        assert steps["least"] == {
            "reached": 120 - count("rejected"),
            "dropped": count("least"),
            "flagged": sum(source == path for source, _ in high),
            "rules": {"low": count("least")},
        }
    part = [(p, v) for p, (v, _) in values.items() if v is not None]
    part = [one for one in part if way != "appended" or one[0][0] == str(paths[0])]
    nearest = sorted(part, key=lambda one: abs(one[1] - 0.2))
    cases = [one for one in listed(out, "borderline") if one["step"] == "least"]
    for verdict in ("kept", "dropped"):
        side = [place for place, value in nearest if (value >= 0.2) == (verdict == "kept")]
        assert places(case for case in cases if case["verdict"] == verdict) == side[:3]
    assert_manifest_describes(out)


def test_odd_names_ids_and_values_give_plain_json(tmp_path, monkeypatch):
    monkeypatch.setattr("trainshards.sink.drops._LINES_AT_ONCE", 2)
    path = tmp_path / os.fsdecode(b'\xff"position":0}\n.jsonl')
    ids = ["\ud800\n", 2**70, "字", 4, None]
    records = numbers(["nan", "-inf", 0.1, 0.2, 0])
    lines = (json.dumps(one | {"id": id}) for one, id in zip(records, ids, strict=True))
    path.write_text("\n".join([*lines, '{"text": "0.5"}']))
    out = cleaned(path, tmp_path / "out", max_drop_fraction=1)
    found = [(one["source"], one.get("id"), one["value"]) for one in listed(out, "dropped")]
    values = [None, None, 0.1, 0.2, 0]
    assert found == [(str(path), *own) for own in zip(ids, values, strict=True)]
    assert {one["position"] for one in listed(out, "borderline")} == {1, 3, 4, 5, 6}


def test_a_source_that_loses_most_stops_the_job_until_that_is_allowed(tmp_path, monkeypatch):
    paths = [saved(tmp_path / "good.jsonl", [0.5] * 99), saved(tmp_path / "bad.jsonl", [1, 0, 0.1])]
    out = tmp_path / "out"
    with pytest.raises(JobError) as raised:
        cleaned(paths, out)
    message = str(raised.value)
    assert "--max_drop_fraction 0.5" in message and "good.jsonl" not in message
    assert f"{paths[1]}: least dropped 2 of 3 (66.7%)" in message
    assert f"{paths[1]}, line 3: its number is low (rule low, value 0.1, threshold 0.3)" in message
    with open(re.search(r"All the drops are in (.*)\.", message)[1]) as waiting:
        assert len(waiting.readlines()) == 2
    assert os.listdir(out) == [".beam-jobs"]

    fresh = contents_of(cleaned(paths, tmp_path / "fresh", max_drop_fraction=0.7))
    monkeypatch.setattr(Least, "judge", None)
    assert contents_of(cleaned(paths, out, max_drop_fraction=0.7)) == fresh
    with pytest.raises(JobError, match="least dropped 2 of 3"):
        cleaned(paths, out)


@pytest.mark.parametrize(
    ("steps", "stops"),
    [
        ([AtLeast(0.5)], False),  # just half
        ([FilterRows(lambda row: row["text"] > "0.8"), AtLeast(0)], False),
        ([AtLeast(0.4), AtLeast(0.7, "second")], False),  # half of what reaches it
        ([AtLeast(0.4), AtLeast(0.8, "second")], True),  # under half of what was read
        ([AtLeast(0.4), StepTransform(Halving()), AtLeast(0.6)], True),  # one name is one step
    ],
)
def test_the_share_is_of_what_reaches_one_cleaning_step(tmp_path, steps, stops):
    path = saved(tmp_path / "a.jsonl", [n / 10 for n in range(10)])
    if stops:
        with pytest.raises(JobError, match="max_drop_fraction"):
            cleaned(path, tmp_path / "out", *steps)
    else:
        assert rows_of(cleaned(path, tmp_path / "out", *steps))


def test_an_appended_part_is_judged_by_itself(tmp_path):
    saved(tmp_path / "in/a.jsonl", [0.5] * 20)
    out = cleaned(tmp_path / "in", tmp_path / "out", append=True)
    before = contents_of(out)
    saved(tmp_path / "in/b.jsonl", [0, 0])
    with pytest.raises(JobError, match="dropped 2 of 2"):
        cleaned(tmp_path / "in", out, append=True)
    assert before.items() <= contents_of(out).items()
    cleaned(tmp_path / "in", out, append=True, max_drop_fraction=1)
    assert ends_of(out) == {str(tmp_path / "in"): (22, 20)}


def test_folders_globs_archives_and_the_hub_are_sources_and_documents_are_not(tmp_path, hub):
    for number, name in enumerate(["web/1", "web/deep/2", "news/a1", "news/a2", "news/b"]):
        saved(tmp_path / f"{name}.jsonl", [0.5 + number / 100, 0.6, 0])
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("in/x.jsonl", json_lines(numbers([0.7, 0])))
        archive.writestr("y.jsonl", json_lines(numbers([0.8])))
    hub.push("me/set", {"data/train.jsonl": json_lines(numbers([0.4] * 4))})
    for name, text in {"low.txt": "0 prose", "high.txt": "1 prose"}.items():
        (tmp_path / "news" / name).write_text(text)
    names = ["web", "news/a*.jsonl", "news/b.jsonl", "z.zip", "news/low.txt", "news/high.txt"]
    paths = [*(f"{tmp_path}/{name}" for name in names), "hf://datasets/me/set/data"]
    assert ends_of(cleaned(paths, tmp_path / "out")) == {
        **dict(zip(paths, [(6, 4), (6, 4), (3, 2), (3, 2)], strict=False)),
        "single documents": (2, 1),
        "hf://datasets/me/set/data": (4, 4),
    }
    assert ends_of(cleaned([paths[0], paths[4]], tmp_path / "lone"))["single documents"] == (1, 0)


def test_a_store_holds_the_input_and_the_output(tmp_path, gcs):
    from trainshards.storage import write_atomically
    from trainshards.storage.locations import locate

    for name, values in {"a/1.jsonl": [0.5, 0], "a/2.jsonl": [0.6], "b.jsonl": [0.7]}.items():
        content = json_lines(numbers(values)).encode()
        write_atomically(locate(f"{gcs}/{name}"), [content], scratch=tmp_path, durable=False)
    out = locate(cleaned([f"{gcs}/a/", f"{gcs}/b.jsonl"], f"{gcs}/out"))
    funnel = json.loads((out / "manifest.json").read_bytes())["funnel"]
    assert {n: one["read"] for n, one in funnel.items()} == {f"{gcs}/a": 3, f"{gcs}/b.jsonl": 1}
    assert json.loads((out / "dropped.jsonl").read_bytes())["position"] == 2


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("s3://b/v2/part-{n:05d}-of-3000.jsonl", "s3://b/v2/part-*-of-3000.jsonl"),
        ("/d/web/{word}.jsonl", "/d/web"),
        ("/d/web/{word}/train.jsonl", "/d/web"),
        ("s3://b/{word}", "s3://b"),
        ("/{word}", "/*"),
    ],
)
def test_the_paths_of_an_expanded_glob_are_one_source(form, name):
    letters = str.maketrans("0123456789", "abcdefghij")
    paths = [form.format(n=n, word=str(n).translate(letters)) for n in range(3000)]
    others = [] if name == "/*" else ["/d/books/deep/down/1.jsonl", "/d/wiki"]
    sources = Sources.given([*paths, *others], ())
    assert sources.paths == (name, *others)
    assert sources.of_files([*paths, *others]) == dict.fromkeys(paths, name) | {
        path: path for path in others
    }


def test_the_summary_of_many_sources_is_short_and_shows_the_worst(tmp_path):
    paths = [saved(tmp_path / f"{n}.jsonl", [0.5] * (n + 1) + [0]) for n in range(12)][::-1]
    out = cleaned(paths, tmp_path / "out")
    lines = summary_lines(manifest_of(out), out)
    text = re.sub(" +", " ", "\n".join(lines))
    assert "all 12 sources: 90 read, 0 rejected, 78 kept (86.7%)\n least dropped 12 of 90" in text
    assert re.findall(r"/(\d+)\.jsonl: ", text) == ["0", "1", "2"]
    assert f"listed in {out}/dropped.jsonl" in text and len(lines) < 16


def test_a_job_without_cleaning_has_no_funnel(tmp_path):
    path = saved(tmp_path / "a.jsonl", [0, 1])
    out = cleaned(path, tmp_path / "out", FilterRows(lambda row: row["text"] > "1"))
    assert not funnel_of(out) and not (out / "borderline.jsonl").exists()


def test_dicts_from_elsewhere_are_a_source_too(tmp_path):
    def chunks(p):
        return p | beam.Create(numbers([0, 0, 1])) | DictsToChunks() | AtLeast(0.3)

    with pytest.raises(JobError, match="other input: least dropped 2 of 3"):
        written(chunks, tmp_path / "out")


def test_a_recipe_judges_each_source_as_a_whole(tmp_path):
    texts = [{"text": text} for text in "abcdefgh"]
    write_jsonl(tmp_path / "a.jsonl", texts[:5])
    write_jsonl(tmp_path / "b.jsonl", texts[:1])
    write_jsonl(tmp_path / "c.jsonl", texts[2:6])

    def ran(second, **top):
        sources = {"web": {"input": ["a.jsonl", "b.jsonl"]}, "more": second}
        keys = {"job": "lm_corpus", "tokenizer": GPT2, "dedup": "exact", "sources": sources}
        (tmp_path / "r.yaml").write_text(yaml.safe_dump(keys | top, sort_keys=False))
        run_recipe(tmp_path / "r.yaml", output=tmp_path / "out")
        return ends_of(tmp_path / "out/sources/web") | ends_of(tmp_path / "out/sources/more")

    with pytest.raises(JobError, match=r"(?s)source more.*more: dedup dropped 3 of 4"):
        ran({"input": "c.jsonl"})
    assert ran({"input": "c.jsonl", "max_drop_fraction": 0.8}) == {"web": (6, 5), "more": (4, 1)}
    assert ran({"input": "c.jsonl"}, max_drop_fraction=0.8)
    with pytest.raises(JobError, match=r"(?s)source more.*No record is left.*out of the recipe"):
        ran({"input": "b.jsonl"}, max_drop_fraction=1)


def test_trace_gives_the_rule_the_value_and_the_match(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "id": n} for n, t in enumerate("aba")])
    run("clean", input=path, output=tmp_path / "out", dedup="exact")
    (reason,) = traced(tmp_path / "out", source=f"{path}:3")["reasons"]
    assert reason["match"] == {"source": str(path), "unit": "line", "position": 1, "id": 0}
    said = f"(rule exact_duplicate, value 1); it matches {path}, line 1, id 0"
    assert reason["message"].endswith(said)


def test_the_error_says_that_its_record_is_the_nearest_to_the_threshold(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "x", "n": n} for n in (0, 2, 1, 5)])
    with pytest.raises(JobError, match=r"(?s)nearest to the threshold is .*line 2:.*Check those"):
        run("clean", input=path, output=tmp_path / "out", where="n >= 3")


def test_trace_says_that_a_record_was_flagged(tmp_path):
    question = "A baker packs forty rolls into bags of eight and sells three. How many are left?"
    items = write_jsonl(tmp_path / "items.jsonl", [{"question": question}])
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "Nothing of it."}, {"text": question}])
    flags = {"decontaminate": items, "decontaminate_mode": "report", "tokenizer": GPT2}
    run("lm_corpus", input=path, output=tmp_path / "out", **flags)
    run("convert", input=tmp_path / "out", output=tmp_path / "converted", format="parquet")
    for output in (tmp_path / "out", tmp_path / "converted"):
        found = traced(output, source=f"{path}:2")
        assert found["rows"] and [one["kind"] for one in found["reasons"]] == ["flagged"]
        assert not traced(output, source=f"{path}:1")["reasons"]
