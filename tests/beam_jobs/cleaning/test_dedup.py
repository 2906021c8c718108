"""What `--dedup` drops, judged by exact Jaccard, and that it is the same however it runs."""

import json
import random
import shutil
import unicodedata
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pytest
import yaml

import trainshards
from tests.support.chats import chat, said
from tests.support.duplicates import (
    as_text,
    compare_in_many_tasks,
    dropped_in,
    edited,
    families,
    jaccard,
    judge,
    shingles,
    twins_in,
    words,
)
from tests.support.file_operations import before_each_operation
from tests.support.inputs import write_jsonl
from tests.support.jobs import new_pipeline, run, run_pipeline, run_recipe
from tests.support.large_jobs import WAYS, treat_as_large
from tests.support.outputs import assert_manifest_describes, contents_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2
from trainshards.errors import JobError, UsageError
from transforms import Deduplicate, FilterRows, MapRows, ReadChats, ReadDocuments, WriteToParquet


def saved(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def clean(input, output, **flags):
    run(
        "clean",
        **{"input": input, "output": output, "dedup": "near", "max_drop_fraction": 1} | flags,
    )
    return output


def twins_of(folder, texts, **flags):
    path = saved(folder / "in.jsonl", texts)
    return twins_in(clean(path, folder / "out", **flags), [path])


def assert_is_right(texts, twins, threshold=0.8):
    of_dropped, of_kept = judge(texts, twins)
    assert min(of_dropped) >= threshold - 0.06
    assert max(of_kept) < threshold + 0.08


@pytest.mark.parametrize(("seed", "threshold"), [(0, 0.8), (1, 0.6), (2, 0.9)])
def test_near_duplicates_go_for_a_kept_twin(tmp_path, seed, threshold):
    texts = families(random.Random(seed), 700)
    twins = twins_of(tmp_path, texts, dedup_threshold=threshold)
    assert_is_right(texts, twins, threshold)
    assert 150 < len(twins) < 450
    for entry in dropped_in(tmp_path / "out"):
        own, twin = (shingles(texts[one["position"] - 1]) for one in (entry, entry["match"]))
        # The sketch of a short text is all of it.
        error = 1e-4 if max(len(own), len(twin)) < 512 else 0.06
        assert entry["value"] == pytest.approx(jaccard(own, twin), abs=error)
        assert entry["value"] >= entry.get("threshold", 1)


def test_exact_keeps_the_first_of_equal_texts_and_all_others(tmp_path, many_portions):
    texts = [*families(random.Random(3), 300, lengths=(3, 20)), "A b", "a b", "a  b", "A b"]
    expected = {n: texts.index(text) for n, text in enumerate(texts) if texts.index(text) < n}
    assert twins_of(tmp_path, texts, dedup="exact") == expected
    assert {entry["rule"] for entry in dropped_in(tmp_path / "out")} == {"exact_duplicate"}


def test_case_spaces_accents_and_punctuation_make_no_difference(tmp_path):
    texts = [
        "Le café est très bon, n'est-ce pas ?",
        "LE CAFE\r\nest  très bon; n’est ce pas",
        "Ｌe café",
    ]
    texts += ["le cafe", "!!!", "???", "!!!", "ภาษาไทยไม่มีช่องว่าง", "ภาษาไทย ไม่มี ช่องว่าง"]
    texts += ["한국어 Straße ﬁn", unicodedata.normalize("NFD", "한국어 STRASSE fin")]
    assert twins_of(tmp_path, texts) == {1: 0, 3: 2, 6: 4, 8: 7, 10: 9}


def test_nothing_goes_through_a_chain(tmp_path):
    stream = words(random.Random(0), 1000)
    texts = [as_text(stream[at : at + 204]) for at in range(0, 750, 15)]
    # Each is 0.86 like the one before, and 0.74 like the one before that.
    assert twins_of(tmp_path, texts) == {n: n - 1 for n in range(1, 50, 2)}


def test_a_cluster_around_the_threshold_keeps_one_more(tmp_path):
    """Most of the cluster goes for an earlier text, and those that are left are still alike."""
    chance = random.Random(0)
    first = words(chance, 300)
    center = edited(chance, first, 0.82)
    texts = [first, *(edited(chance, center, chance.uniform(0.93, 0.99)) for _ in range(200))]
    twins = twins_of(tmp_path, texts := list(map(as_text, texts)))
    assert_is_right(texts, twins)
    assert len(texts) - len(twins) == 2


def test_a_template_makes_no_duplicates_and_hides_none(tmp_path, monkeypatch):
    chance, compared = random.Random(0), []
    real = trainshards.kernels.sketches.similarities
    counting = lambda *given: (compared.append(len(given[1])), real(*given))[1]  # noqa: E731
    monkeypatch.setattr("trainshards.kernels.sketches.similarities", counting)
    template = words(chance, 84)
    records = [template + words(chance, 20) for _ in range(3000)]
    copies = [record[:-4] + words(chance, 4) for record in records[-100:]]
    twins = twins_of(tmp_path, map(as_text, records + copies))
    assert twins == {3000 + n: 2900 + n for n in range(100)}
    assert sum(compared) < 60 * 3100  # and not each with each


def test_many_copies_of_one_page(tmp_path, many_portions):
    page = words(random.Random(0), 40)
    texts = [as_text(page), *[as_text([*page, "again"])] * 2000, *["other"] * 3]
    assert twins_of(tmp_path, texts) == dict.fromkeys(range(1, 2001), 0) | {2002: 2001, 2003: 2001}


@pytest.mark.parametrize("way", WAYS)
def test_the_way_of_a_large_job_gives_the_same_drops(tmp_path, monkeypatch, many_portions, way):
    texts = families(random.Random(4), 300)
    paths = [saved(tmp_path / f"{n}.jsonl", texts[n : n + 150]) for n in (0, 150)]
    small = clean(paths, tmp_path / "small")
    treat_as_large(monkeypatch, way)
    compare_in_many_tasks(monkeypatch)
    large = clean(paths, tmp_path / "large")
    assert len(manifest_of(large)["dedup_keys"]) > 3
    assert dropped_in(large) == dropped_in(small) and rows_of(large) == rows_of(small)
    assert_is_right(texts, twins_in(large, paths))
    assert_manifest_describes(large)
    assert not (large / ".beam-jobs").exists()


def test_a_stop_in_any_stage_changes_no_byte(tmp_path, monkeypatch):
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 8000)
    compare_in_many_tasks(monkeypatch, in_stages=False)
    chance, out, stops = random.Random(5), tmp_path / "out", {}
    path = saved(tmp_path / "in.jsonl", families(chance, 150, lengths=(12, 60)))

    def copy(_):
        folders = {one.name for one in out.glob(".beam-jobs/*/*")}
        folders |= {one.name for one in out.glob(".beam-jobs/*/exchanges/*")}
        stages = ("keys", "bands", "heads0", "checked1", "dropped2", "key-entries", "chunks")
        for stage in folders.intersection(stages).difference(stops):
            stops[stage] = shutil.copytree(out, tmp_path / stage)

    with before_each_operation(out, copy):
        whole = contents_of(clean(path, out))
    assert len(stops) == 7
    for stop in stops.values():
        staged = [one for one in stop.glob(".beam-jobs/*/[ek]*/*/*") if one.stat().st_size]
        for file in chance.sample(staged, len(staged) // 4):  # as a power cut may leave them
            file.write_bytes(bytes(file.stat().st_size))
        assert contents_of(clean(path, stop)) == whole


def test_a_resumed_run_reads_no_text_for_keys_that_it_has(tmp_path, monkeypatch):
    path = saved(tmp_path / "in.jsonl", ["same"] * 9)
    with pytest.raises(JobError, match="max_drop_fraction"):
        clean(path, tmp_path / "out", max_drop_fraction=0.5)
    monkeypatch.setattr("trainshards.cleaning.dedup.step.key_chunk", None)
    assert len(rows_of(clean(path, tmp_path / "out"))) == 1


@pytest.mark.parametrize("method", ["exact", "near"])
def test_appending_and_other_outputs_drop_what_one_run_would(tmp_path, method):
    texts = families(random.Random(6), 300, lengths=(12, 60))
    paths = [saved(tmp_path / f"{n}.jsonl", texts[n : n + 100]) for n in (0, 100, 200)]
    expected = twins_in(clean(paths, tmp_path / "whole", dedup=method), paths)

    grown, found = tmp_path / "grown", {}
    for part, name in enumerate(["dropped", "dropped-added-0001", "dropped-added-0002"]):
        clean(paths[: part + 1], grown, dedup=method, append=True)
        found |= twins_in(grown, paths, f"{name}.jsonl")
    assert found == expected and rows_of(grown) == rows_of(tmp_path / "whole")
    assert_manifest_describes(grown)

    first = clean(paths[:2], tmp_path / "first", dedup=method)
    for path in paths[:2]:
        path.write_text("\n" * 100)  # their text is not needed
    last = clean(paths[2], tmp_path / "last", dedup=method, dedup_against=first)
    assert twins_in(first, paths) | twins_in(last, paths) == expected
    outputs = {(one["match"]["source"], one["match"].get("output")) for one in dropped_in(last)}
    assert outputs == {(str(path), None if path == paths[2] else str(first)) for path in paths}


def test_other_outputs_count_by_their_keys(tmp_path):
    a, b = saved(tmp_path / "a.jsonl", ["one"]), saved(tmp_path / "b.jsonl", ["one", "two", "3"])
    out = clean(b, tmp_path / "out", dedup_against=clean(a, tmp_path / "a"))
    moved, before = (tmp_path / "a").rename(tmp_path / "moved"), contents_of(out)
    assert (
        contents_of(clean(b, out, dedup_against=moved))["dropped.jsonl"] == before["dropped.jsonl"]
    )
    clean(saved(a, ["two"]), moved, overwrite=True)
    with pytest.raises(JobError, match="holds another output"):
        clean(b, out, dedup_against=moved)


def test_outputs_that_cannot_be_compared_with_are_refused(tmp_path):
    path, out = saved(tmp_path / "in.jsonl", ["one", "two"]), tmp_path / "out"
    newer, damaged = (clean(path, tmp_path / name) for name in ("newer", "damaged"))
    manifest = manifest_of(newer)
    manifest["dedup_keys"][0]["method"] += 1
    (newer / "manifest.json").write_text(json.dumps(manifest))
    (keys,) = (damaged / "dedup").iterdir()
    keys.write_bytes(keys.read_bytes()[::-1])
    for other, problem in (
        (tmp_path / "nothing", "no finished output"),
        (clean(path, tmp_path / "plain", dedup="none"), "not made with --dedup"),
        (clean(path, tmp_path / "exact", dedup="exact"), "made with --dedup exact"),
        (newer, "A later release"),
        (damaged, "wrong checksum"),
    ):
        with pytest.raises(Exception, match=problem):
            clean(path, out, dedup_against=other)
    with pytest.raises(UsageError, match="own output"):
        clean(path, tmp_path / "exact", dedup="exact", dedup_against=tmp_path / "exact")
    assert not (out / "manifest.json").exists()


def test_an_output_stores_the_keys_of_just_its_records(tmp_path):
    records = [{"id": id, "text": text} for id, text in ((7, "a b"), ("x", "A b"), (None, "c"))]
    out = clean(write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out")
    keys = pa.ipc.open_stream((out / "dedup/keys-00000.keys").read_bytes()).read_all().to_pylist()
    assert [(key["position"], key["id"], len(key["sketch"])) for key in keys] == [
        (1, "7", 4),
        (3, None, 4),
    ]
    (entry,) = dropped_in(out)
    assert (entry["id"], entry["match"]["id"]) == ("x", 7)


def test_near_copies_never_straddle_the_splits(tmp_path):
    texts, out = families(random.Random(7), 300, lengths=(60,)), tmp_path / "out"
    flags = {"tokenizer": GPT2, "validation_fraction": 0.5, "dedup": "near", "append": True}
    paths = [saved(tmp_path / f"{n}.jsonl", texts[n : n + 150]) for n in (0, 150)]
    for count in (1, 2):
        run("lm_corpus", input=paths[:count], output=out, max_drop_fraction=1, **flags)
    train, validation = (
        [
            shingles(texts[int(Path(origin.source).stem) + origin.position - 1])
            for row in range(len(dataset))
            for origin in dataset.origins(row)
        ]
        for dataset in (trainshards.open(out, split=split) for split in ("train", "validation"))
    )
    assert 0.6 < max(jaccard(one, other) for one in train for other in validation) < 0.85


def twins_of_chats(folder, records, **flags):
    flags = {"dedup": "near", "max_drop_fraction": 1} | flags
    return twins_in(chat(folder, records, "full", **flags), [folder / "chats.jsonl"])


def passages(count, length=300):
    chance = random.Random(length)
    return [as_text(words(chance, length)) for _ in range(count)]


@pytest.mark.parametrize("method", ["exact", "near"])
def test_a_system_message_counts_only_where_it_may_be_what_is_answered(tmp_path, method):
    (system, other), (answer,) = passages(2), passages(1, 30)
    tool = {"name": "add", "description": system, "parameters": {"type": "object"}}

    def calling(number):
        call = {"function": {"name": "add", "arguments": {"a": number}}}
        turns = [*said("Add it."), {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"type": "function", "function": tool}]}

    records = [said(f"What is {n} + 1?", f"{n + 1}", system=system) for n in range(2)]
    records += [said("Is it true?", "Yes.", system=page) for page in (system, other, system)]
    records += [said("Why?", answer, system=page) for page in (system, other, None)]
    records += [said("Hi", "Hello", system=one) for one in ("Be kind.", None)]
    records += [calling(1), calling(2), calling(1)]
    assert twins_of_chats(tmp_path, records, dedup=method) == {4: 2, 6: 5, 7: 5, 9: 8, 12: 10}


def test_conversations_must_end_alike(tmp_path):
    (passage,), (one, other) = passages(1), passages(2, 20)
    records = [said(f"{passage} Is {n} odd?", "Yes.") for n in (1, 3)]
    records += [said(passage, one), said(passage, other), said(passage, one, "And?", "No more.")]
    records += [said("What is 2 + 2?", "4"), said("What is 2 * 2?", "4"), said("What is 22?", "4")]
    records += [said(f"{passage.upper()}\nIs 1 odd", "yes"), said(f"Well, {passage}", f"{one} too")]
    records += [said(f"Hi {passage}", one, "And?", "No more.")]
    assert twins_of_chats(tmp_path, records) == {8: 0, 9: 2, 10: 4}


def test_a_copy_is_found_among_many_on_one_instruction(tmp_path):
    (instruction,) = passages(1, 400)
    records = [{"messages": said(f"{instruction} Case {n}", "Spam")} for n in range(300)]
    records.append({"messages": said(f"{instruction} CASE 299", "spam.")})
    path = write_jsonl(tmp_path / "in.jsonl", records)
    assert twins_in(clean(path, tmp_path / "out", conversations=True), [path]) == {300: 299}


def test_which_turns_are_trained_tells_exact_copies_apart(tmp_path):
    turns = said("a", "b", "c", "d")
    untrained = [turns[0], turns[1] | {"weight": 0}, *turns[2:]]
    assert twins_of_chats(tmp_path, [turns, untrained, turns], dedup="exact") == {2: 0}


def test_each_side_of_a_pair_must_be_like_its_own_and_labels_count(tmp_path):
    (question,), (good, bad, worse) = passages(1), passages(3, 20)
    sides = [(good, bad), (good, worse), (bad, good), (good, f"{bad} indeed")]
    pairs = [{"prompt": question, "chosen": one, "rejected": other} for one, other in sides]
    assert twins_of_chats(tmp_path, pairs) == {3: 0}
    answers = [("Yes.", True), ("No.", False), ("Yes.", False), ("yes", True)]
    records = [{"prompt": question, "completion": text, "label": it} for text, it in answers]
    assert twins_of_chats(tmp_path, [*records, *pairs], task="kto") == {3: 0, 7: 4}
    assert manifest_of(tmp_path / "out")["counts"]["rows_written"] == 3 + 2 * 3
    path = tmp_path / "chats.jsonl"
    assert twins_in(clean(path, tmp_path / "whole", conversations=True), [path]) == {3: 0, 7: 4}


def test_conversations_that_a_step_has_changed_or_by_another_column(tmp_path):
    records = [{"messages": said(text, "b"), "topic": n // 3} for n, text in enumerate("abacd")]
    path = write_jsonl(tmp_path / "in.jsonl", records)

    def in_parts(row):
        turns = json.loads(row["messages"])
        turns = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in turns]
        return row | {"messages": json.dumps(turns), "topic": str(row["topic"])}

    def twins_by(column):
        step, sink = (
            Deduplicate(column=column),
            WriteToParquet(tmp_path / column, max_drop_fraction=1),
        )
        run_pipeline(
            lambda p: p | ReadChats(path, keep=["topic"]) | MapRows(in_parts) | step | sink
        )
        return twins_in(tmp_path / column, [path])

    assert (twins_by("text"), twins_by("topic")) == ({2: 0}, {1: 0, 2: 0, 4: 3})


def test_source_code_with_another_comment(tmp_path):
    code = "".join(f"def f{n}(x):\n    return x * {n} + len(name_{n})\n" for n in range(30))
    (tmp_path / "src").mkdir()
    for name, text in {
        "a": code,
        "b": f"# A fork\n{code.replace('    ', '  ')}",
        "c": "x = 1",
    }.items():
        (tmp_path / f"src/{name}.py").write_text(text)
    run("codegeex", input=tmp_path / "src", output=tmp_path / "out", dedup="near")
    (entry,) = dropped_in(tmp_path / "out")
    assert [Path(one["source"]).name for one in (entry, entry["match"])] == ["b.py", "a.py"]


def test_token_ids_are_refused(tmp_path):
    path = write_jsonl(tmp_path / "ids.jsonl", [{"tokens": [1, 2]}])
    with pytest.raises(Exception, match="needs text"):
        run("lm_corpus", input=path, output=tmp_path / "out", dedup="exact")
    with pytest.raises(UsageError, match="needs text"):
        run("codegeex", output=tmp_path / "out", dedup="exact")


def test_an_own_pipeline_ranks_its_sources_and_drops_only_for_what_it_keeps(tmp_path):
    low = saved(tmp_path / "a.jsonl", ["shared", "spam", "low"])
    high = saved(tmp_path / "b.jsonl", ["spam", "high", "shared"])

    def pipeline(p):
        worse = p | ReadDocuments(low)
        better = p | ReadDocuments(high) | FilterRows(lambda row: row["text"] != "spam")
        (better, worse) | beam.Flatten() | Deduplicate() | WriteToParquet(tmp_path / "out")

    run_pipeline(pipeline)
    assert [row["text"] for row in rows_of(tmp_path / "out")] == ["high", "shared", "spam", "low"]


def test_a_step_that_gives_other_rows_the_second_time_stops_the_job(tmp_path):
    path = saved(tmp_path / "in.jsonl", ["a", "b"])
    fickle = MapRows(lambda row: {"text": str(random.SystemRandom().random())})
    with pytest.raises(Exception, match="must give the same rows every time"):
        run_pipeline(
            lambda p: (
                p | ReadDocuments(path) | fickle | Deduplicate() | WriteToParquet(tmp_path / "o")
            )
        )


def test_pipelines_that_it_cannot_serve_are_refused(tmp_path):
    path = saved(tmp_path / "in.jsonl", ["a"])
    a, b = (WriteToParquet(tmp_path / name) for name in "ab")
    for rest, problem in (
        (lambda rows: [(once := rows | Deduplicate()) | a, once | b], "exactly one sink"),
        (lambda rows: rows | Deduplicate("exact") | Deduplicate() | a, "only one Deduplicate"),
        (lambda rows: rows | beam.Map(lambda c: c) | Deduplicate() | a, "Beam's own"),
    ):
        with pytest.raises(UsageError, match=problem):
            run_pipeline(lambda p, rest=rest: rest(p | ReadDocuments(path)))
    with pytest.raises(UsageError, match=r"under beam_jobs\.run"):
        new_pipeline() | ReadDocuments(path) | Deduplicate()


def recipe(folder, **keys):
    keys = {"job": "lm_corpus", "tokenizer": GPT2, "output": "out", **keys}
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def test_a_recipe_deduplicates_across_its_sources_in_their_order(tmp_path, capsys):
    sources = {name: {"input": f"{name}.jsonl"} for name in "abcd"}
    for name in sources:
        saved(tmp_path / f"{name}.jsonl", ["in all", name, name.upper(), name * 2, name * 3])
    sources["c"]["dedup"] = "exact"  # and so within itself only
    sources["d"]["dedup"] = "near"

    def matches(out):
        entries = {name: dropped_in(out / "sources" / name) for name in "abcd"}
        return {n: [Path(e["match"]["source"]).stem for e in own] for n, own in entries.items()}

    run_recipe(recipe(tmp_path, dedup="near", sources=sources), dry_run=True)
    assert "Duplicates will go too" in capsys.readouterr().out
    run_recipe(tmp_path / "recipe.yaml")
    expected = {"a": ["a"], "b": ["a", "b"], "c": [], "d": ["a", "d"]}
    assert matches(tmp_path / "out") == expected
    capsys.readouterr()
    run_recipe(tmp_path / "recipe.yaml")
    assert capsys.readouterr().out.count("is up to date") == 5

    # The recipe in the output needs nothing of that output.
    kept, rows = (
        shutil.copy(tmp_path / "out/mix/recipe.yaml", tmp_path / "kept.yaml"),
        rows_of(tmp_path / "out/mix"),
    )
    run_recipe(recipe(tmp_path, dedup="near", sources=dict(reversed(sources.items()))))
    assert matches(tmp_path / "out") == {"d": ["d"], "c": [], "b": ["d", "b"], "a": ["d", "a"]}
    run_recipe(kept, output=tmp_path / "again")
    assert matches(tmp_path / "again") == expected and rows_of(tmp_path / "again/mix") == rows


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ({"dedup": "near", "dedup_against_sources": "b"}, {}, "no earlier source"),
        ({"dedup": "near"}, {"dedup_against_sources": "a"}, "needs `dedup`"),
        ({"weight": 0}, {"dedup": "near", "dedup_against_sources": "a"}, "`weight` is 0"),
        (
            {"dedup": "exact"},
            {"dedup": "near", "dedup_against_sources": ["a"]},
            "`dedup: near` too",
        ),
    ],
)
def test_a_recipe_that_names_a_source_without_keys(tmp_path, first, second, problem):
    sources = {"a": {"input": "a.jsonl", **first}, "b": {"input": "b.jsonl", **second}}
    with pytest.raises(UsageError, match=rf"line \d+: .*{problem}"):
        run_recipe(recipe(tmp_path, sources=sources))


def test_a_sources_conditions_and_benchmarks_add_to_those_at_the_top(tmp_path):
    items = dict(zip(("top", "own"), passages(2, 20), strict=True))
    for name, item in items.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": item}])
    texts = [*items.values(), "x", "y", *"abcdefgh"]
    saved(tmp_path / "in.jsonl", texts)
    top = {"where": "text != 'x' or text == 'z'", "decontaminate": "top.jsonl"}
    sources = {
        "more": {"input": "in.jsonl", "where": "text != 'y'", "decontaminate": "own.jsonl"},
        "none": {"input": "in.jsonl", "where": None, "decontaminate": None},
    }
    run_recipe(recipe(tmp_path, **top, sources=sources))
    assert [one["position"] for one in dropped_in(tmp_path / "out/sources/more")] == [1, 2, 3, 4]
    assert not dropped_in(tmp_path / "out/sources/none")
