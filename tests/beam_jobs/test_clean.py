"""The job `clean` writes records as they came, and its output is input like any other."""

import codecs
import datetime
import gzip
import json
import math
import random
import tarfile
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.chats import chat_tokenizer, said, template_file
from tests.support.inputs import write_jsonl
from tests.support.jobs import run, run_recipe, written
from tests.support.outputs import manifest_of, rejects_of, rows_of, shard_paths
from tests.support.records import saved
from tests.trainshards.inputs.test_json_lines import json_line
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output
from trainshards.cleaning.filter import Case, Filter, Verdict
from trainshards.cleaning.texts import record_texts
from trainshards.core.findings import Finding
from trainshards.errors import JobError, UsageError
from trainshards.inputs.records import lines
from transforms import ReadRecords, SelectColumns
from transforms.base import StepTransform


def clean(source, **flags):
    output = flags.pop("output", source.with_name("out"))
    run("clean", input=source, output=output, **flags)
    assert faults_of(Output(output, manifest_of(output)), None) == []
    return output


def content_of(output, split="train"):
    return b"".join(path.read_bytes() for path in files_of(output, split))


def files_of(output, split="train"):
    return [output / path for path in shard_paths(output, split=split)]


def records_of(output, split="train"):
    return [json.loads(line) for line in content_of(output, split).split(b"\n")[:-1]]


def parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


UNUSUAL = [
    b'{"text": "a", "x": NaN, "y": -Infinity, "z": 1e999}',
    b'{"text": "a", "text": "b", "n": 1.10, "n": 123456789012345678901234567890}',
    b' {"Text" : "\\u0041\\/", "half": "\\ud800", "id": 1.0}\t',
    b'{"text": "a",\r"record": {"text": 1}}',
]


@pytest.mark.parametrize("seed", range(3))
def test_lines_come_out_byte_for_byte(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(lines, "READ_BYTES", 700)
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 9000)
    chance = random.Random(seed)
    sound = [json_line(chance).rstrip(b"\r") for _ in range(400)] + UNUSUAL
    chance.shuffle(sound)
    mixed = [codecs.BOM_UTF8 + line if n % 150 == 0 else line for n, line in enumerate(sound)]
    for other in (b"", b'{"text": "cut', b'{"text": "a", "x": "\xff"}', b'{"text": ""}'):
        mixed.insert(chance.randint(1, 400), other)
    end = [b"\n", b"\r\n", b"\r\n"][seed]
    content = end.join(mixed) + end * (seed % 2)
    name, content = ("a.jsonl.gz", gzip.compress(content)) if seed == 2 else ("a.jsonl", content)
    output = clean(saved(tmp_path / name, content), num_shards=2)
    assert content_of(output) == b"".join(line + b"\n" for line in sound)
    assert len(rejects_of(output)) == 3
    rows = trainshards.open(output)
    assert [row["record"].encode() for row in rows] == [line + b"\n" for line in sound]
    assert mixed[rows.origins(399)[0].position - 1] == sound[399]


def test_json_keeps_its_numbers_and_the_spaces_in_its_strings(tmp_path):
    content = b'[\r\n {\r\n  "text": "a  b\\n ",\r\n  "n": [0.10,\n 1e999]\r\n },{"text": "c"}]'
    expected = b'{"text": "a  b\\n ","n": [0.10,1e999]}\n{"text": "c"}\n'
    assert content_of(clean(saved(tmp_path / "a.json", content))) == expected


def test_a_table_keeps_its_names_and_gets_the_types_that_lose_nothing(tmp_path):
    content = b'\xef\xbb\xbfText,zip,score,ok,note\r\n12,007,3.5,true,\r\n"b,\r\nc",8,,FALSE,x\r\n'
    assert records_of(clean(saved(tmp_path / "a.csv", content))) == [
        {"Text": "12", "zip": "007", "score": 3.5, "ok": True, "note": ""},
        {"Text": "b,\nc", "zip": "8", "score": None, "ok": False, "note": "x"},
    ]


def test_plain_text_and_archives(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(saved(tmp_path / "a.txt", 'null "é"\r\ntwo\r\n'.encode()), "a.txt")
    output = clean(tmp_path / "a.tar.gz", documents="lines", text_field="body")
    assert records_of(output) == [{"body": 'null "é"'}, {"body": "two"}]


NOON = datetime.datetime(2020, 1, 2, 12, 0, 0, 5)
TYPED = {
    "text": ["a", "b"],
    "big": pa.array([2**64 - 1, None], pa.uint64()),
    "score": pa.array([math.inf, 0.5], pa.float32()),
    "price": [Decimal("12345678901234567890.10"), None],
    "when": pa.array([[NOON], None], pa.list_(pa.timestamp("ns"))),
    "meta": [{"tags": ["x", None], "n": None}, None],
    "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    "kind": pa.array(["u", "v"]).dictionary_encode(),
    "raw": ["é".encode(), b""],
}
AS_JSON = (
    '{"text":"a","big":18446744073709551615,"score":Infinity,"price":12345678901234567890.10,'
    '"when":["2020-01-02T12:00:00.000005"],"meta":{"tags":["x",null],"n":null},"map":{"k":1},'
    '"kind":"u","raw":"é"}\n'
    '{"text":"b","big":null,"score":0.5,"price":null,"when":null,"meta":null,"map":{},'
    '"kind":"v","raw":""}\n'
)
BEYOND_JSON = {
    "image": [b"\x89PNG", b"\xff"],
    "exact": pa.array([1, 2], pa.timestamp("ns", "UTC")),
    "span": [datetime.timedelta(1), None],
}


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_typed_columns_become_json_without_loss(tmp_path, kind):
    table, path = pa.table(TYPED), tmp_path / f"a.{kind}"
    with (pq.ParquetWriter if kind == "parquet" else pa.ipc.new_file)(path, table.schema) as file:
        file.write_table(table)
    assert content_of(clean(path)).decode() == AS_JSON


@pytest.mark.parametrize("name", BEYOND_JSON)
def test_what_json_would_lose_stops_the_job(tmp_path, name):
    source = parquet(tmp_path / "a.parquet", {"text": ["a", "b"], name: BEYOND_JSON[name]})
    with pytest.raises(JobError, match=rf"(?s)'{name}' of .*a\.parquet.*format.parquet"):
        clean(source)


def test_parquet_keeps_every_type_through_a_filter_a_shuffle_and_an_append(tmp_path):
    (source := tmp_path / "in").mkdir()
    table = pa.concat_tables([pa.table(TYPED | BEYOND_JSON)] * 20)
    features = {"huggingface": '{"info": {}}'}
    for number in range(3):
        numbered = table.append_column("n", pa.array(range(40 * number, 40 * number + 40)))
        own = numbered.replace_schema_metadata(features | {"pandas": f'{{"rows": {number}}}'})
        pq.write_table(own, source / f"{number}.parquet", row_group_size=7)
        if number:
            flags = {"where": "n != 41", "shuffle": True, "num_shards": 2, "append": True}
            output = clean(source, format="parquet", **flags)
    shards = [pq.read_table(path) for path in files_of(output)]
    assert all(shard.schema.metadata == {b"huggingface": b'{"info": {}}'} for shard in shards)
    found, original = pa.concat_tables(shards), pq.read_table(source)
    assert found.schema == original.schema
    order = found["n"].to_pylist()
    assert order != sorted(order) == [*range(41), *range(42, 120)]
    assert found.to_pylist() == original.take(order).to_pylist()
    assert trainshards.open(output)[50] == {"record": found[50:51].to_pylist()[0]}


def test_parquet_needs_input_of_one_schema(tmp_path):
    with pytest.raises(JobError, match=r"(?s)a\.jsonl is neither Parquet nor Arrow.*format.jsonl"):
        clean(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), format="parquet")
    (source := tmp_path / "in").mkdir()
    parquet(source / "a.parquet", {"text": ["a"], "n": [1]})
    parquet(source / "b.parquet", {"text": ["b"], "n": ["1"]})
    with pytest.raises(JobError, match=r"n: int64> in some rows and .*n: string> in others"):
        clean(source, format="parquet", output=tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_other_readers_and_jobs_take_the_output(tmp_path, format):
    import datasets
    import pandas

    records = [{"id": n, "text": f"页 {n}\u2028.", "meta": {"tags": ["a"] * n}} for n in range(9)]
    source = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(records))
    output = clean(source, format=format, num_shards=2)
    files = list(map(str, files_of(output)))
    kind = format.removesuffix("l")
    loaded = datasets.load_dataset(kind, data_files=files, cache_dir=tmp_path / "cache")
    assert loaded["train"].to_list() == records
    frames = (
        pandas.read_json(file, lines=True) if kind == "json" else pandas.read_parquet(file)
        for file in files
    )
    assert list(pandas.concat(frames)["text"]) == [record["text"] for record in records]
    flags = {"tokenizer": chat_tokenizer(), "format": "parquet", "keep": "id"}
    run("lm_corpus", input=source, output=tmp_path / "direct", **flags)
    run("lm_corpus", input=output, output=tmp_path / "cleaned", **flags)
    assert rows_of(tmp_path / "cleaned") == rows_of(tmp_path / "direct")
    with pytest.raises(JobError, match=f"whole records, which only the format {format} holds"):
        run("convert", input=output, output=tmp_path / "rows", format="arrow")


CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHATS = [
    {"messages": [*said("Add."), {"role": "assistant", "content": "", "tool_calls": [CALL]}]},
    {"messages": said("Hello.", "Hi.", system="Be brief.")},
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "csv", "lists"])
def test_chat_gives_the_same_rows_on_cleaned_conversations(tmp_path, kind):
    if kind == "parquet":  # whose structs give each message the fields of all others
        source = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(CHATS))
    elif kind == "csv":
        cells = (json.dumps(chat["messages"]).replace('"', '""') for chat in CHATS)
        rows = "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells))
        source = saved(tmp_path / "a.csv", f"id,messages\n{rows}".encode())
    else:
        source = write_jsonl(tmp_path / "a.jsonl", [chat["messages"] for chat in CHATS])
    output = clean(source, conversations=True)
    assert [record["messages"] for record in records_of(output)] == [c["messages"] for c in CHATS]
    flags = {"tokenizer": chat_tokenizer(), "chat_template": template_file("full")}
    run("chat", input=source, output=tmp_path / "direct", **flags)
    run("chat", input=output, output=tmp_path / "cleaned", **flags)
    assert rows_of(tmp_path / "cleaned") == rows_of(tmp_path / "direct") != []


@dataclass(frozen=True)
class Marker(Filter):
    """Drops the records that say "drop", and gives each record its text as a field."""

    name = "marker"
    field: str = "seen"

    def judge(self, chunk):
        texts = record_texts(chunk).to_pylist()
        dropped = [Case(n, "it says so", Finding("x")) for n, t in enumerate(texts) if "drop" in t]
        return Verdict(dropped, fields={self.field: texts, "size": list(map(len, texts))})


def marked(source, format="jsonl", field="seen", **reading):
    def chunks(p):
        records = p | ReadRecords(source, keep_types=format == "parquet", **reading)
        return records | StepTransform(Marker(field)) | SelectColumns("record")

    return written(chunks, source.with_name(field), format)


def test_the_steps_see_conversations_of_every_shape_and_none_is_lost(tmp_path):
    shapes = [
        {"instruction": "Q", "input": "", "output": "A", "passage": "which chat would refuse"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"messages": said("Q", "A"), "label": False},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": said("Q"), "reward_model": {"ground_truth": "A"}},
    ]
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "drop"}, *shapes])
    seen = ["Q\n\nA"] * 3 + ["Q\n\nA\n\nB", "Q\n\nA"]
    assert records_of(marked(source, conversations=True)) == [
        shape | {"seen": text, "size": len(text)} for shape, text in zip(shapes, seen, strict=True)
    ]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_added_fields_are_written_and_replace_none(tmp_path, format):
    records = [{"text": text, "meta": {"seen": "}"}} for text in ('é"\n', "drop", "b")]
    if format == "jsonl":
        content = "".join(f"{json.dumps(one, ensure_ascii=False)} \r\n" for one in records)
        source = saved(tmp_path / "a.jsonl", content.encode())
    else:
        source = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(records))
    output = marked(source, format)
    found = records_of(output) if format == "jsonl" else pq.read_table(output / "train").to_pylist()
    assert found == [one | {"seen": one["text"], "size": len(one["text"])} for one in records[::2]]
    with pytest.raises(JobError, match="adds the field 'meta', which some records have"):
        marked(source, format, "meta")


def test_a_changed_text_is_never_passed_over_in_silence(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    with pytest.raises(JobError, match=r"Put SelectColumns\('record'\) before the sink"):
        written(lambda p: p | ReadRecords(source), tmp_path / "out", "jsonl")


@pytest.mark.parametrize("record", [CHATS[1], CHATS[1]["messages"], {"instruction": "Q"}])
def test_conversations_are_asked_for_by_name(tmp_path, record):
    with pytest.raises(JobError, match=r"if the records are conversations, set .*conversations"):
        clean(write_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize("flags", [{"prompt_field": "q"}, {"format": "megatron"}])
def test_flags_that_cannot_apply_are_refused(tmp_path, flags):
    with pytest.raises((UsageError, SystemExit)):
        clean(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), **flags)
    assert not (tmp_path / "out").exists()


def test_equal_texts_share_a_split_and_a_large_split_has_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("trainshards.core.stretches._SHARD_BYTES", 2000)
    records = [{"id": n, "text": f"Page {n % 50}"} for n in range(300)]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    output = clean(source, validation_fraction=0.2, shuffle=True, limit=250)
    train, validation = records_of(output), records_of(output, "validation")
    assert sorted(train + validation, key=lambda record: record["id"]) == records[:250]
    assert {one["text"] for one in train}.isdisjoint(one["text"] for one in validation)
    assert len(files_of(output)) > 1


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_filter_and_deduplication_keep_the_first_whole_record(tmp_path, format):
    records = [{"text": f"Page {n % 6}", "meta": {"score": n or None}} for n in range(8)]
    source = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(records))
    flags = {"where": "meta.score > 0", "dedup": "near", "max_reject_fraction": 0.2}
    output = clean(source, format=format, **flags)
    found = records_of(output) if format == "jsonl" else pq.read_table(output / "train").to_pylist()
    assert found == records[1:7]


def test_its_recipe_makes_it_again(tmp_path):
    output = clean(write_jsonl(tmp_path / "a.jsonl", CHATS), conversations=True)
    run_recipe(output / "recipe.yaml", output=tmp_path / "again")
    assert records_of(tmp_path / "again") == CHATS
