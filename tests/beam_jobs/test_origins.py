"""Origins, judged by the tokens: each span must hold its record's ids, from its offset on."""

import json
import pickle
import random
import shutil
from collections import defaultdict
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_pipeline, written
from tests.support.outputs import manifest_of, rejects_of
from tests.support.tokenizers import BERT, reference, reference_ids
from trainshards import JobError, Origin
from trainshards.audit.verification import faults_of
from trainshards.catalog.holdings import rows_holding, source_files
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.inputs import plan
from trainshards.sink import origins as writing
from trainshards.sink import shuffle
from trainshards.sink.layout.merges import merge
from trainshards.trainers import CHAT_LAYOUTS
from transforms import (
    DictsToChunks,
    FilterRows,
    FitToSeqLen,
    MapRows,
    MapTables,
    ReadCorpus,
    ReadDocuments,
    Tokenize,
    WriteToParquet,
)

EOD = 0
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Cuts each file into portions, and each side file into row groups."""
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", 5000)
    monkeypatch.setattr(writing, "_GROUP_LINES", 37)


def corpus(path, seed, count=120, longest=40):
    """Writes documents of random ids among blank lines. Gives each one's id and ids, by place."""
    chance, lines, known = random.Random(seed), [], {}
    for number in range(count):
        lines += [""] * (chance.random() < 0.1)
        tokens = [chance.randrange(1, 60_000) for _ in range(chance.randint(1, longest))]
        id = chance.choice([None, number, f'é\n"{number}', 2**63 + number, str(number)])
        lines.append(json.dumps({"tokens": tokens} | ({} if id is None else {"id": id})))
        known[str(path), len(lines)] = id, [*tokens, EOD]
    path.write_text("\n".join(lines) + "\n")
    return known


def tokenized(source, output, **flags):
    flags = {"format": "megatron", "append_eod": True, "eod_id": EOD} | flags
    run("lm_corpus", input=source, output=output, **flags)
    return output


def checked(rows, known):
    """Compares every span with its record. Gives the rows and the tokens of each record."""
    holders, covered = defaultdict(set), defaultdict(set)
    for index, row in enumerate(rows):
        ids, unclaimed = row["input_ids"].tolist(), set(range(len(row["input_ids"])))
        for source, unit, position, id, span, offset in rows.origins(index):
            own_id, tokens = known[source, position]
            assert (unit, id) == ("line", own_id)
            assert span
            assert ids[span.start : span.stop] == tokens[offset : offset + len(span)]
            assert unclaimed.issuperset(span)
            unclaimed.difference_update(span)
            holders[source, position].add(index)
            covered[source, position].update(range(offset, offset + len(span)))
        assert {ids[place] for place in unclaimed} <= {EOD}
    return holders, covered


def check_output(folder, known, is_complete=True):
    manifest, covered = manifest_of(folder), defaultdict(set)
    for split in manifest["splits"]:
        for format in manifest["formats"]:
            rows = trainshards.open(folder, split, format=format)
            holders, own = checked(rows, known)
            assert set(source_files(rows)) == {source for source, _ in holders}
            for place in list(known)[::29]:
                assert rows_holding(rows, *place).tolist() == sorted(holders[place])
        for place, tokens in own.items():
            covered[place] |= tokens
    if is_complete:  # a trainer's layout leaves out a row that is only the EOD
        assert all(covered[place] >= set(range(len(ids) - 1)) for place, (_, ids) in known.items())
    faults = faults_of(Output(folder, read_manifest(folder)), None)
    assert all("empty loss mask" in fault for fault in faults)  # as a row of only an EOD has


FITTINGS = [
    {"seq_length": 24, "fit": "pack", "format": "parquet"},
    {"seq_length": 24, "fit": "concat", "format": "bin,mindrecord"},
    {"seq_length": 24, "fit": "pad", "format": "arrow"},
    {"seq_length": 24, "fit": "window", "sliding_stride": 7, "format": "tfrecord"},
    {"seq_length": 24, "for": "trl"},
    {"seq_length": 24, "for": "llamafactory"},
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(FITTINGS)))
def test_spans_hold_their_records_tokens_through_a_chain_of_jobs(tmp_path, seed):
    chance, fitting = random.Random(seed), FITTINGS[seed]
    files = [tmp_path / f"{name}.jsonl" for name in "abc"]
    a, b, c = (corpus(file, 3 * seed + number, 50) for number, file in enumerate(files))
    split = {"validation_fraction": 0.1} | [{}, {"split_by": "tail"}][seed == 1]
    for file in files[:2]:
        flags = {"format": "megatron,bin", "num_shards": 3, "shuffle": True, "append": True}
        first = tokenized(file, tmp_path / "first", **flags, **split)
    check_output(first, a | b)
    second, known = tokenized(files[2], tmp_path / "second", **split), a | b | c

    checked(trainshards.mix({first: 1, second: 2}, seed, rows=60, shares_of="rows"), known)
    mixed, fitted = tmp_path / "mixed", tmp_path / "fitted"
    run("mix", input=[first, second], weights=[2, 1], shares_of="rows", output=mixed, num_shards=2)
    shuffled = {"shuffle": True} if chance.random() < 0.5 else {}
    run("convert", input=mixed, output=fitted, **fitting, **shuffled)
    check_output(fitted, known, is_complete=fitting.get("fit") in ("pack", "concat", "window"))

    if fitting.get("fit") in ("pack", "concat"):
        again = tmp_path / "again"
        run("convert", input=fitted, output=again, seq_length=11, fit="concat", format="jsonl")
        check_output(again, known)
        run("convert", input=again, output=tmp_path / "apart", fit="none", format="megatron")
        check_output(tmp_path / "apart", known)


def test_a_later_split_of_packed_rows(tmp_path):
    known = corpus(tmp_path / "a.jsonl", 0, longest=10)
    packed = tokenized(tmp_path / "a.jsonl", tmp_path / "packed", seq_length=30, format="parquet")
    run("convert", input=packed, output=tmp_path / "out", format="arrow", validation_fraction=0.3)
    check_output(tmp_path / "out", known)


def test_a_shuffle_that_merges_gives_the_same_side_files(tmp_path, monkeypatch):
    known = corpus(tmp_path / "a.jsonl", 0, 200)
    direct = tokenized(tmp_path / "a.jsonl", tmp_path / "direct", shuffle=True)
    monkeypatch.setattr(shuffle, "WINDOW_BYTES", 2**13)
    monkeypatch.setattr(shuffle, "SECTION_BYTES", 2**9)
    merged, levels = tmp_path / "merged", set()
    monkeypatch.setattr(
        "transforms.two_pass.merge",
        lambda target, task: (levels.add(task.level), merge(target, task)),
    )
    check_output(tokenized(tmp_path / "a.jsonl", merged, shuffle=True), known)
    assert max(levels) > 0
    assert manifest_of(merged)["files"] == manifest_of(direct)["files"]


def test_a_resumed_run_has_the_origins_and_the_rejects_lines(tmp_path):
    source, output = tmp_path / "a.jsonl", tmp_path / "out"
    known = corpus(source, 0)
    source.write_text(source.read_text() + "{broken\n" * 30)
    with pytest.raises(JobError, match="rejected"):
        tokenized(source, output)
    assert list(output.glob(".beam-jobs/*/chunks/*/*"))
    check_output(tokenized(source, output, max_reject_fraction=0.5), known)
    assert rejects_of(output)[0]["position"] == max(known)[1] + 1


def documents(p, source):
    return p | ReadCorpus(str(source)) | Tokenize(None, eod_id=EOD)


def dropped_in(folder, name="dropped.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def test_every_filtered_record_is_listed_with_its_step(tmp_path):
    source = tmp_path / "a.jsonl"
    known = corpus(source, 0)

    def pipeline(p):
        rows = documents(p, source) | "Short" >> FilterRows(lambda row: len(row["input_ids"]) > 9)
        rows |= "Long" >> MapTables(
            lambda table: table.filter(pc.less(pc.list_value_length(table["input_ids"]), 30))
        )
        return rows | FitToSeqLen(16, eod_id=EOD, method="pack")

    output = written(pipeline, tmp_path / "out")
    kept = {place: one for place, one in known.items() if 9 < len(one[1]) < 30}
    check_output(output, kept)
    assert dropped_in(output) == [
        {"source": path, "unit": "line", "position": line, "reason": "the step filtered it out"}
        | ({} if id is None else {"id": id})
        | {"step": "Short" if len(tokens) <= 9 else "Long"}
        for (path, line), (id, tokens) in known.items()
        if (path, line) not in kept
    ]
    assert rejects_of(output) == []


def test_a_step_that_changes_tokens_makes_origins_say_less(tmp_path):
    records = [{"tokens": [1, 2, 3]}, {"tokens": [4, 5]}, {"tokens": [6, 7, 8, 9, 10, 11]}]
    source = str(write_jsonl(tmp_path / "a.jsonl", records))

    def change(row):  # cuts the end off the row that starts with 6, and the start off any other
        ids = row["input_ids"]
        return {"input_ids": ids[:4] if ids[0] == 6 else ids[1:]}

    def origins_after(name, steps):
        rows = trainshards.open(written(lambda p: steps(documents(p, source)), tmp_path / name))
        return [[one[2:] for one in rows.origins(index)] for index in range(len(rows))]

    pack = {"length": 7, "eod_id": EOD, "method": "concat"}
    assert origins_after("before", lambda rows: rows | MapRows(change) | FitToSeqLen(**pack)) == [
        [(1, None, range(3), None), (2, None, range(3, 5), None), (3, None, range(5, 7), 0)],
        [(3, None, range(2), 2)],
    ]
    assert origins_after("after", lambda rows: rows | FitToSeqLen(**pack) | MapRows(change)) == [
        [(1, None, None, None), (2, None, None, None)],
        [(3, None, range(4), 0)],
    ]


def test_rows_that_were_dicts_have_no_origins(tmp_path):
    rows = trainshards.open(
        written(lambda p: p | beam.Create([{"input_ids": [1]}]) | DictsToChunks(), tmp_path / "out")
    )
    assert not rows.has_origins
    with pytest.raises(JobError, match="has no origins"):
        rows.origins(0)


def test_rows_that_are_not_tokens_have_no_span(tmp_path):
    source = write_jsonl(tmp_path / "caf\udce9.jsonl", [{"id": "x", "score": 1.5}])
    run("convert", input=source, output=tmp_path / "out", format="parquet")
    run("mix", input=tmp_path / "out", weights=1, output=tmp_path / "mixed")
    assert trainshards.open(tmp_path / "mixed").origins(-1) == [
        Origin(str(source), "line", 1, "x", None, None)
    ]


def test_damaged_and_removed_side_files(tmp_path):
    corpus(tmp_path / "a.jsonl", 0, 10)
    output = tokenized(tmp_path / "a.jsonl", tmp_path / "out", format="parquet")
    rows, (file,) = trainshards.open(output), output.glob("origins/*")
    assert pq.read_table(file)["row"].to_pylist() == list(range(10))
    assert rows.origins(0)

    sound = manifest_of(output)
    for change, fault in [
        ({"origins": {"train": [sound["origins"]["train"][0] | {"rows": 9}]}}, "9 rows in order"),
        ({"origins": {"train": [{"path": "../x", "rows": 10}]}}, "wrong origins"),
        ({"lengths": {"input_ids": [1, 2]}}, "span that does not fit"),
    ]:
        assert fault in "\n".join(faults_of(Output(output, sound | change), None))

    file.write_bytes(file.read_bytes().replace(b"PAR1", b"PAR2", 1))
    for read in (
        lambda: rows.origins(0),
        lambda: run("convert", input=output, output=tmp_path / "copy", format="bin"),
    ):
        with pytest.raises(JobError, match="checksum"):
            read()
    assert faults_of(Output(output, sound), None) == [f"origins/{file.name} has a wrong checksum"]

    # Without its manifest, the side file is still not taken for rows.
    bare = shutil.copytree(output, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json*"))
    assert len(trainshards.open(bare)) == 10
    file.unlink()
    assert not trainshards.open(output).has_origins
    run("convert", input=output, output=tmp_path / "copy", format="bin")
    assert trainshards.open(tmp_path / "copy").origins(3)[0][:3] == (
        str(next(output.glob("train/*"))),
        "record",
        4,
    )


def test_origins_from_an_object_store(tmp_path, gcs):
    known = corpus(tmp_path / "a.jsonl", 0, 20)
    tokenized(tmp_path / "a.jsonl", f"{gcs}/out", seq_length=30, format="mindrecord")
    rows = trainshards.open(f"{gcs}/out", cache_dir=tmp_path / "cache")
    assert rows.has_origins
    assert checked(pickle.loads(pickle.dumps(rows)), known)[0].keys() == known.keys()


@pytest.mark.parametrize("trainer", [name for name in CHAT_LAYOUTS if name != "verl"])
def test_conversations_in_every_trainers_layout(tmp_path, trainer, conversations):
    plain, source = conversations
    layout = {"for": trainer, "fit": CHAT_LAYOUTS[trainer].fits[-1], "max_length": 128}
    layout |= {"pad_multiple": 8} if trainer == "trl" and layout["fit"] == "pack" else {}
    run("convert", input=plain, output=tmp_path, shuffle=True, **layout)
    texts, rows, found = (
        [json.loads(line) for line in source.open()],
        trainshards.open(tmp_path),
        [],
    )
    for index, row in enumerate(rows):
        for origin in rows.origins(index):
            messages = texts[origin.position - 1]["messages"]
            ids = reference(SMOL).apply_chat_template(messages, return_dict=False)
            assert row["input_ids"][origin.span].tolist() in (ids, ids[:-1])
            assert (origin.source, origin.offset) == (str(source), 0)
            found.append(origin.id)
    assert sorted(found) == [number for number in range(12) if number != 5]


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    records = [
        {
            "id": number,
            "label": number != 5,
            "messages": [
                {"role": "system", "content": "Count."},
                {"role": "user", "content": f"To {number}?"},
                {"role": "assistant", "content": " ".join(map(str, range(number + 1)))},
            ],
        }
        for number in range(12)
    ]
    source = write_jsonl(folder / "chats.jsonl", records)
    run("chat", input=source, output=folder / "out", tokenizer=SMOL)
    return folder / "out", source


def test_a_record_that_a_job_filters_as_it_reads(conversations):
    output, source = conversations
    place = {"source": str(source), "unit": "line", "position": 6, "id": 5}
    assert dropped_in(output) == [
        place | {"reason": "its answer is labelled as bad", "step": "read"}
    ]


def test_both_segments_of_berts_rows(tmp_path):
    chance, words = random.Random(0), ["red", "green", "blue", "cat", "dog", "one", "two", "sun"]
    texts = ["\n".join(" ".join(chance.choices(words, k=5)) for _ in range(6)) for _ in range(5)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    flags = {"tokenizer": BERT, "max_seq_length": 16, "dupe_factor": 1}
    run("bert", input=source, output=tmp_path / "out", **flags)
    rows, known = trainshards.open(tmp_path / "out"), reference_ids(BERT, texts)
    for index, row in enumerate(rows):
        ids, is_masked = row["input_ids"], row["masked_lm_weights"] > 0
        ids[row["masked_lm_positions"][is_masked]] = row["masked_lm_ids"][is_masked]
        a, b = rows.origins(index)
        assert len(a.span) + len(b.span) + 3 == row["input_mask"].sum()
        for one in (a, b):
            assert ids[one.span].tolist() == known[one.position - 1][one.offset :][: len(one.span)]

    # The spans say nothing of another column, even once that is taken for tokens.
    flags = {"input": tmp_path / "out", "columns": "masked_lm_positions", "format": "parquet"}
    for name, fitting in {"column": {}, "fitted": {"seq_length": 99, "eod_id": EOD}}.items():
        run("convert", output=tmp_path / name, **flags, **fitting)
        assert {one.span for one in trainshards.open(tmp_path / name).origins(0)} == {None}


@pytest.mark.parametrize("num_shards", [1, 7])
def test_shards_and_row_groups_that_begin_within_a_file(tmp_path, monkeypatch, num_shards):
    monkeypatch.setattr(writing, "_GROUP_LINES", 4)
    places = [(str(tmp_path / f"in/{n}.jsonl"), range(1, 2 + 9 * n)) for n in range(4)]
    for path, lines in places:
        write_jsonl(Path(path), [{"text": f"{path} {line}"} for line in lines])
    run_pipeline(
        lambda p: (
            p
            | ReadDocuments(tmp_path / "in")
            | WriteToParquet(tmp_path / "out", num_shards=num_shards)
        )
    )
    found = pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob("out/origins/*"))))
    pairs = zip(found["source"].to_pylist(), found["position"].to_pylist(), strict=True)
    assert list(pairs) == [(path.encode(), line) for path, lines in places for line in lines]


@pytest.mark.parametrize("seed", [None, 0])
def test_chunks_with_and_without_ids_share_a_side_file(tmp_path, seed):
    """Each is staged in its own form, as is one whose rows each hold a single sequence."""
    expected = set()
    for n, (words, has_ids) in enumerate([(31, False), (3, True), (31, True), (3, False)]):
        path, lines = tmp_path / f"in/{n}.jsonl", range(1, 101 if words == 31 else 301)
        records = [{"tokens": [line] * words} | ({"id": line} if has_ids else {}) for line in lines]
        write_jsonl(path, records)
        expected |= {(str(path).encode(), line, str(line) if has_ids else None) for line in lines}
    run_pipeline(
        lambda p: (
            p
            | ReadCorpus(tmp_path / "in")
            | Tokenize(None)
            | FitToSeqLen(32, method="pack", eod_id=EOD)
            | WriteToParquet(tmp_path / "out", shuffle_seed=seed, num_shards=2)
        )
    )
    found = pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob("out/origins/*"))))
    entries = list(zip(*(found[n].to_pylist() for n in ("source", "position", "id")), strict=True))
    assert (len(entries), set(entries)) == (len(expected), expected)
