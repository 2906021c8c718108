"""Lines that are read many at a time give the chunks that they give one by one."""

import csv
import functools
import io
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.records import saved
from trainshards.core.errors import DamagedFileError
from trainshards.inputs import plan
from trainshards.inputs.records import RecordSource, columnar, lines, portion, ranges, text_lines
from trainshards.inputs.records.json_lines import json_runs
from trainshards.inputs.records.parser import SoleText, TextParser
from trainshards.inputs.records.runs import TextRun
from trainshards.storage.decoding import read_blocks
from trainshards.tasks.corpus import CorpusParser
from trainshards.tasks.records import WholeDocuments

ODD = [
    *(b"", b"  ", b"[1]", b'{"text": ""}', b'{"text": 5}', b'{"id": 7}', b'{"text": "\\ud800"}'),
    *(b'{"text": "a", "text": "b"}', b'{"text": "a", "x": NaN}', b'{"text": "a", "x": "\xff"}'),
    *(b'{"text": "a"}\r{"text": "b"}', b'{"text": "a", "book": "b"}', b'{"tokens": [1, 2]}'),
    *(b'{"text": "a", "BOOK": "b"}', b'{"Text": "a", "ID": 7}', b'{"text": "a"} {"text": "b"}'),
    *(b'{"text":\n"a"}', b'{"text": null}', b'{"text": "a", "id": null, "uid": 1}'),
    *(b'{"text": "%s"}' % (b"a" * 2000), b'{"text": "a"', b'\xef\xbb\xbf{"text": "a"}'),
]


def json_line(chance):
    """A sound record, spelled in one of the ways that JSON allows."""

    def text():
        letters = [
            "plain words ",
            *'a"\\/\n\t\0\x7f\x80é\u07ff\u0800中\ud7ff\ue000\uffff😀\U0010ffff',
        ]
        return "".join(chance.choices(letters, k=chance.randint(1, 8)))

    values = [text(), 0, -12, 2**70, 1.5e-9, True, False, None, [], {}, [1, {"text": [text()]}]]
    names = chance.sample(["id", "uid", "texts", "tex", "é", ""], chance.randrange(4))
    fields = [("text", text()), *((name, chance.choice(values)) for name in names)]
    chance.shuffle(fields)
    separators = chance.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
    line = json.dumps(dict(fields), ensure_ascii=chance.random() < 0.5, separators=separators)
    return (line + chance.choice(["", "", " ", "\r"])).encode()


def chunks_of(path, parser, records_per_chunk, **beside):
    source = RecordSource([str(path)], parser=parser, records_per_chunk=records_per_chunk, **beside)
    return [
        (
            chunk.table,
            chunk.places.positions.tolist(),
            None if (ids := chunk.places.record_ids) is None else ids.tolist(),
            (chunk.rejects, chunk.counts, chunk.notices, chunk.line_span),
            {name: repr(values.tolist()) for name, values in chunk.places.fields.items()},
            None if (hashes := chunk.places.split_hashes) is None else hashes.tolist(),
        )
        for part in source.plan().portions()
        for chunk in part.read()
    ]


@pytest.mark.parametrize("parser", [TextParser(), CorpusParser()], ids=["text", "corpus"])
@pytest.mark.parametrize("seed", range(12))
def test_runs_change_no_chunk(tmp_path, monkeypatch, parser, seed):
    chance = random.Random(seed)
    records = [json_line(chance) for _ in range(600)]
    for line in chance.sample(ODD, seed):
        records.insert(chance.randint(100, len(records)), line)
    path = saved(tmp_path / "a.jsonl", b"\n".join(records) + b"\n" * (seed % 2))
    monkeypatch.setattr(lines, "READ_BYTES", 700)
    monkeypatch.setattr(ranges, "read_blocks", functools.partial(read_blocks, size=700))
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 1500)
    monkeypatch.setattr(portion, "TARGET_BYTES", 2000)
    monkeypatch.setattr(plan, "TARGET_BYTES", chance.choice([9000, 2**20]))
    runs, add_run = [], portion.ChunkBuilder.add_run
    monkeypatch.setattr(portion.ChunkBuilder, "add_run", lambda *a: runs.append(1) or add_run(*a))
    records_per_chunk = chance.choice([7, 45, 1000])
    found = chunks_of(path, parser, records_per_chunk)
    assert len(runs) > 20
    monkeypatch.setattr(type(parser), "sole_text", None)
    assert found == chunks_of(path, parser, records_per_chunk)


@pytest.mark.parametrize("seed", range(4))
def test_runs_carry_the_fields_that_are_read_beside_the_text(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    odd = [
        {"n": None},
        {"n": 2**70 + 1},
        {"N": 5},
        {"meta": [3]},
        {"meta.x": 9},
        {"tag": [1, None]},
    ]
    odd += [{"meta": {"X": 4}}, {"meta": "x"}, {"tag": None}, {"tag": 7}, {"rare": {"x": 1}}]
    records = [
        {"text": "a", "n": chance.choice([n, n / 4]), "Tag": "t", "meta": {"x": n}}
        for n in range(900)
    ]
    for fields in odd:
        chance.choice(records).update({"Tag" if k == "tag" else k: v for k, v in fields.items()})
    path = saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    monkeypatch.setattr(ranges, "read_blocks", functools.partial(read_blocks, size=700))
    monkeypatch.setattr(lines, "READ_BYTES", 700)
    runs, add_run = [], portion.ChunkBuilder.add_run
    monkeypatch.setattr(portion.ChunkBuilder, "add_run", lambda *a: runs.append(1) or add_run(*a))
    beside = {"read_fields": ("n", "META.x", "meta.0", "rare.x"), "split_field": "meta.x"}
    beside |= {"keep": ["tag"], "requires_kept": seed % 2}
    found = chunks_of(path, TextParser(), 45, **beside)
    assert len(runs) > 20
    monkeypatch.setattr(TextParser, "sole_text", None)
    assert found == chunks_of(path, TextParser(), 45, **beside)


def as_csv(records):
    names, stream = list(dict.fromkeys(itertools.chain(*records))), io.StringIO()
    writer = csv.DictWriter(stream, names)
    writer.writeheader()
    writer.writerows(records)
    return stream.getvalue().encode(errors="surrogatepass")


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize("seed", range(8))
def test_runs_of_csv_and_of_arrays_change_no_chunk(tmp_path, monkeypatch, suffix, seed):
    chance = random.Random(seed)
    records = [
        {"ID": n, "text": json.loads(json_line(chance))["text"].replace("\0", ""), "n": n % 7}
        for n in range(400)
    ]
    odd = [{"text": ""}, {"text": "\ud800"}, {"text": None}, {"text": 5}, {"n": None}, {"n": [1]}]
    for fields in [*odd, {"ID": None}, {"ID": "x" * 300}, *[{"book": "b"}] * (suffix == "json")]:
        chance.choice(records).update(fields)
    content = as_csv(records) if suffix == "csv" else json.dumps(records, indent=seed % 2 or None)
    path = saved(tmp_path / f"a.{suffix}", content)
    monkeypatch.setattr(ranges, "read_blocks", functools.partial(read_blocks, size=700))
    monkeypatch.setattr("trainshards.inputs.records.runs._MOST_GATHERED", 10)
    monkeypatch.setattr(portion, "TARGET_BYTES", 2000)
    runs, add_run = [], portion.ChunkBuilder.add_run
    monkeypatch.setattr(portion.ChunkBuilder, "add_run", lambda *a: runs.append(1) or add_run(*a))
    beside = {"read_fields": ("n",), "split_field": "n", "keep": ["n"]} if seed % 4 > 1 else {}
    records_per_chunk = chance.choice([7, 45, 1000])
    found = chunks_of(path, CorpusParser(), records_per_chunk, **beside)
    assert len(runs) > 20
    assert sum(chunk[3][1]["records_read"] for chunk in found) == 400
    monkeypatch.setattr(CorpusParser, "sole_text", None)
    assert found == chunks_of(path, CorpusParser(), records_per_chunk, **beside)


WITHOUT_TEXT = [
    *(b"", b" \r", b"[1]", b'{"text": ""}', b'{"text": null}', b'{"id": 7}', b'{"tokens": [1, 2]}'),
    *(b'{"text": "cut', b'{"text": "\\ud800"}', b'{"text": "a"}\r{"text": "b"}'),
    b'{"text": "a", "text": "b"}',
]


@pytest.mark.parametrize(
    "suffix, parser",
    [
        *((one, CorpusParser()) for one in ("jsonl", "json", "csv", "parquet")),
        ("jsonl", WholeDocuments()),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_a_few_records_without_text_leave_the_rest_in_runs(
    tmp_path, monkeypatch, suffix, parser, seed
):
    chance, path = random.Random(seed), tmp_path / f"a.{suffix}"
    records = [{"id": n, "text": f"é {n}", "n": n % 5} for n in range(2000)]
    places = [*chance.sample(range(1, 1998), 20), *range(2000 - seed % 3, 2000)]
    texts = [json.dumps(record).encode() for record in records]
    for place in places:
        records[place]["text"], texts[place] = (
            chance.choice(["", None]),
            chance.choice(WITHOUT_TEXT),
        )
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        forms = {"jsonl": b"\n".join(texts), "json": json.dumps(records), "csv": as_csv(records)}
        saved(path, forms[suffix])
    alone, add = [], portion.ChunkBuilder.add
    monkeypatch.setattr(portion.ChunkBuilder, "add", lambda *a: alone.append(1) or add(*a))
    beside = {"read_fields": ("n",), "split_field": "n"} if seed % 2 else {}
    records_per_chunk = chance.choice([70, 5000])
    found = chunks_of(path, parser, records_per_chunk, **beside)
    assert 10 < len(alone) < 100
    monkeypatch.setattr(type(parser), "sole_text", None)
    assert found == chunks_of(path, parser, records_per_chunk, **beside)


@pytest.mark.parametrize(
    "name, content", [("a.csv", 'text\na\nb\nc\n"d'), ("a.json", "[" + '{"text": "a"},' * 3 + "{")]
)
def test_a_limit_ends_a_run_before_the_damage_behind_it(tmp_path, name, content):
    path = str(saved(tmp_path / name, content))
    (part,) = RecordSource([path], parser=TextParser(), limit=2).plan().portions()
    assert [chunk.table.num_rows for chunk in part.read()] == [2]
    with pytest.raises(DamagedFileError):
        chunks_of(path, TextParser(), 1000)


@pytest.mark.parametrize("line", ODD, ids=range(len(ODD)))
def test_an_odd_line_among_plain_ones_is_read_as_it_is_alone(tmp_path, monkeypatch, line):
    path = saved(tmp_path / "a.jsonl", b'{"text": "a"}\n' * 200 + line + b'\n{"text": "b"}')
    found = chunks_of(path, CorpusParser(), 1000)
    monkeypatch.setattr(CorpusParser, "sole_text", None)
    assert found == chunks_of(path, CorpusParser(), 1000)


@pytest.mark.parametrize("name", ["text", "id"])
@pytest.mark.parametrize("rest", ["", ', "uid": 4', ', "uid": 4e400', "}, {", ', "book": "b"'])
def test_lines_that_differ_only_in_their_texts(tmp_path, monkeypatch, name, rest):
    path = saved(tmp_path / "a.jsonl", "".join(f'{{"{name}": "t{n}"{rest}}}\n' for n in range(30)))
    found = chunks_of(path, CorpusParser(name), 7)
    monkeypatch.setattr(CorpusParser, "sole_text", None)
    assert found == chunks_of(path, CorpusParser(name), 7)


@pytest.mark.parametrize("parser", [TextParser(), CorpusParser()], ids=["text", "corpus"])
@pytest.mark.parametrize("seed", range(8))
def test_runs_of_parquet_change_no_chunk(tmp_path, monkeypatch, parser, seed):
    chance = random.Random(seed)

    def column(usual, *odd):
        values = list(map(usual, range(400)))
        for value in odd:
            values[chance.randrange(400)] = value
        return values

    texts = column(lambda n: "é".encode() * (1 + n % 50), None, b"", b"\xff")
    ids = column(lambda n: b"%d" % n, None, b"x" * 300, b"\xff")
    columns = {
        chance.choice(["text", "Text"]): pa.array(texts).view(pa.string()),
        chance.choice(["id", "UID", "other"]): pa.array(ids).view(pa.string()),
        "Tag": column(str, None),
        "n": column(float, None),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=20)
    monkeypatch.setattr(portion, "TARGET_BYTES", 2000)
    runs, add_run = [], portion.ChunkBuilder.add_run
    monkeypatch.setattr(portion.ChunkBuilder, "add_run", lambda *a: runs.append(1) or add_run(*a))
    beside = {"read_fields": ("n", "text"), "split_field": "n", "keep": ["tag"]} if seed % 2 else {}
    records_per_chunk = chance.choice([7, 1000])
    found = chunks_of(tmp_path / "a.parquet", parser, records_per_chunk, **beside)
    assert len(runs) > 10
    monkeypatch.setattr(type(parser), "sole_text", None)
    assert found == chunks_of(tmp_path / "a.parquet", parser, records_per_chunk, **beside)


@pytest.mark.parametrize("seed", range(12))
def test_lines_of_plain_text(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    usual = [
        b"word",
        b"two words ",
        " \u00a0".encode(),
        "\u2028中".encode(),
        b"",
        b" \t\x0b",
        b"\x1c",
    ]
    odd = [b"\xff", b"\xed\xa0\x80", b"a\rb", b"\r"][: seed % 5]
    texts = chance.choices(usual + odd, [50] * len(usual) + [1] * len(odd), k=400)
    end = chance.choice([b"\n", b"\r\n"])
    path = saved(tmp_path / "a.txt", b"word" + end + end.join(texts) + end * (seed % 3))
    monkeypatch.setattr(plan, "_SMALLEST_PORTION", chance.choice([300, 10**6]))
    read = functools.partial(chunks_of, path, CorpusParser("text"), 70, documents="lines")
    one_by_one, runs, real = read(), [], text_lines._as_run
    monkeypatch.setattr(text_lines, "_SMALLEST_RUN", 0)
    monkeypatch.setattr(text_lines, "_as_run", lambda block: runs.append(real(block)) or runs[-1])
    assert read() == one_by_one
    assert any(runs) or odd


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]
)
def test_one_large_batch_of_arrow_makes_full_chunks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 5000)
    monkeypatch.setattr(portion, "TARGET_BYTES", 50_000)
    texts = [f"{n:04} " * (1 + n // 50) for n in range(2000)]
    table = pa.table({"id": range(2000), "text": pa.array(texts).cast(kind)})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    chunks = chunks_of(tmp_path / "a.arrow", TextParser("text"), 10**6)
    assert 3 <= len(chunks) <= 4
    assert [text for chunk in chunks for text in chunk[0]["text"].to_pylist()] == texts
    assert [id for chunk in chunks for id in chunk[2]] == list(range(2000))
    monkeypatch.setattr(columnar, "_as_run", lambda *_: None)
    assert chunks_of(tmp_path / "a.arrow", TextParser("text"), 10**6) == chunks


def test_a_character_that_is_divided_between_two_texts_spoils_both(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'{"text": "a"}\n{"text": "b\xc3"}\n{"text": "\xa9c"}\n')
    ((table, _, _, (rejects, *_), *_),) = chunks_of(path, TextParser(), 100)
    assert table["text"].to_pylist() == ["a"]
    assert [reject.position for reject in rejects] == [2, 3]


def test_a_file_that_changes_the_spelling_of_its_field_goes_on_in_runs():
    blocks = [
        b'{"%s": "a"}\n' % name * 50 for name in (b"text", b"TEXT", b"TEXT", b"Text", b"Text")
    ]
    found = list(json_runs(blocks, SoleText("text")))
    assert [number for number, one, _ in found if isinstance(one, TextRun)] == [50, 150, 250]
    assert len(found) == 3 + 2 * 50


@pytest.mark.parametrize(
    ("input_bytes", "mebibytes"), [(1, 0.5), (96 * 2**20, 2), (2**36, 8), (2**37, 16), (2**44, 16)]
)
def test_only_a_huge_input_has_portions_of_the_full_size(input_bytes, mebibytes):
    assert plan.portion_size(input_bytes) == mebibytes * 2**20
