"""Parquet from other writers: Arrow's spellings of a type, and files that decode to far more."""

import io
import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.jobs import run
from tests.support.memory import capped
from tests.support.outputs import manifest_of, reasons_by_position, rows_of
from tests.support.tokenizers import GPT2
from trainshards.core.arrow_types import plain_column
from trainshards.core.columns import Column
from trainshards.errors import JobError
from trainshards.formats.parquet import decoding
from trainshards.formats.parquet.decoding import pages_of

TEXTS, BYTES, NUMBERS = ["é" * 20, "b"], [b"0123456789abcdef", bytes(16)], [[1, 2], [3, 4]]
WORDS, GRIDS = [["a", "b"], ["c", "a"]], np.arange(12).reshape(2, 2, 3).tolist()
WORD = pa.dictionary(pa.int8(), pa.string())
TENSOR = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(GRIDS))
SPELLINGS = {
    "large_string": (pa.array(TEXTS, pa.large_string()), TEXTS),
    "string_view": (pa.array(TEXTS, pa.string_view()), TEXTS),
    "dictionary": (pa.array(TEXTS, WORD), TEXTS),
    "json": (pa.array(["{}", "[]"], pa.json_()), ["{}", "[]"]),
    "large_binary": (pa.array(BYTES, pa.large_binary()), BYTES),
    "binary_view": (pa.array(BYTES, pa.binary_view()), BYTES),
    "fixed_binary": (pa.array(BYTES, pa.binary(16)), BYTES),
    "uuid": (pa.array([uuid.UUID(bytes=one).bytes for one in BYTES], pa.uuid()), BYTES),
    "bool8": (pa.array([1, 0], pa.int8()).cast(pa.bool8()), [True, False]),
    "large_list": (pa.array(NUMBERS, pa.large_list(pa.int8())), NUMBERS),
    "fixed_list": (pa.array(NUMBERS, pa.list_(pa.int8(), 2)), NUMBERS),
    "list_view": (pa.array(NUMBERS, pa.list_view(pa.int8())), NUMBERS),
    "views": (pa.array(WORDS, pa.large_list_view(pa.string_view())), WORDS),
    "words": (pa.array(WORDS, pa.list_(WORD)), WORDS),
    "digests": (pa.array([BYTES, []], pa.list_(pa.binary(16))), [BYTES, []]),
    "fixed_lists": (pa.array(GRIDS, pa.list_(pa.list_(pa.int64(), 3))), GRIDS),
    "tensor": (TENSOR, GRIDS),
    "array_2d": (pa.array(GRIDS), GRIDS),
}
ARRAY_2D = {
    "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
    "ARROW:extension:metadata": json.dumps([[None, 3], "int64"]),
}


def write(path, columns, **options):
    metadata = {"array_2d": ARRAY_2D}
    fields = [pa.field(name, a.type, metadata=metadata.get(name)) for name, a in columns.items()]
    pq.write_table(pa.table(columns, pa.schema(fields)), path, **options)
    return path


def test_every_spelling_is_read(tmp_path):
    path = write(tmp_path / "in.parquet", {name: a for name, (a, _) in SPELLINGS.items()})
    run("convert", input=path, output=tmp_path / "out", format="parquet,tfrecord,lmdb")
    outputs = [
        trainshards.open(tmp_path / "out", format=f) for f in ("parquet", "tfrecord", "lmdb")
    ]
    for dataset in (trainshards.open(path), *outputs):
        for name, (_, expected) in SPELLINGS.items():
            cells = [row[name] for row in dataset]
            assert [c.tolist() if hasattr(c, "tolist") else c for c in cells] == expected, name


def test_a_list_view_out_of_order():
    view = pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())).take([2, 1, 0])
    assert plain_column(pa.field("x", view.type), view)[1].to_pylist() == [[2, 3], None, [1]]


def test_nulls_at_any_depth_are_rejected(tmp_path):
    grids = [[[1, 2, 3]], None, [None, [1, 2, 3]], [[1, None, 3]], []]
    path, out = write(tmp_path / "in.parquet", {"array_2d": pa.array(grids)}), tmp_path / "out"
    run("convert", input=path, output=out, format="parquet", max_reject_fraction=1)
    assert rows_of(out) == [{"array_2d": [1, 2, 3]}, {"array_2d": []}]
    assert list(reasons_by_position(out)) == [2, 3, 4]
    with pytest.raises(JobError, match="holds a null"):
        trainshards.open(path)[0]


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x", pa.array([Decimal("0.1")]), "has type decimal"),
        ("x", pa.array([[[1], [2, 3]]]), "has type list"),
        ("array_2d", pa.array([[[1, 2]]]), "does not have the shape"),
        ("x", pa.array([[1], None], pa.list_(pa.int8(), 1)), "a null among lists of a fixed size"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, name, array, message):
    path = write(tmp_path / "in.parquet", {name: array})
    with pytest.raises(JobError, match=message):
        run("convert", input=path, output=tmp_path / "out", format="parquet")


def test_an_outdated_declaration_rounds_nothing(tmp_path):
    schema = pa.schema([Column("x", "float32").field(pa.float64())])
    pq.write_table(pa.table({"x": [0.1]}, schema), path := tmp_path / "in.parquet")
    run("convert", input=path, output=tmp_path / "out", format="jsonl")
    assert rows_of(tmp_path / "out") == [{"x": 0.1}]
    assert trainshards.open(path)[0]["x"] == 0.1


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_page_headers_add_up_to_the_footers_counts(version):
    table, file = pa.table({"x": [f"{n % 3000}" for n in range(9000)]}), io.BytesIO()
    options = {"data_page_size": 999, "dictionary_pagesize_limit": 9999}
    pq.write_table(table, file, data_page_version=version, write_page_checksum=True, **options)
    chunk = pq.ParquetFile(file).metadata.row_group(0).column(0)
    dictionary, *pages = pages_of(file, chunk)
    assert (dictionary.is_dictionary, pages[0].holds_indices) == (True, True)
    assert (sum(page.values for page in pages), pages[-1].holds_indices) == (9000, False)
    assert 0.98 < sum(p.size for p in (dictionary, *pages)) / chunk.total_uncompressed_size < 1


def repeated(count, text, before=0):
    indices = pa.array([0] * before + [1] * count, pa.int32())
    return pa.DictionaryArray.from_arrays(indices, ["short", text])


@pytest.mark.parametrize("form", ["plain", "late", "typed", "delta", "nested"])
def test_a_repeated_text_is_decoded_a_little_at_a_time(tmp_path, monkeypatch, form):
    monkeypatch.setattr(decoding, "_MAX_BATCH_BYTES", 2**20)
    texts, options = repeated(1000, "ab " * 9999, 5000 * (form == "late")), {}
    if form == "delta":
        texts = texts.dictionary_decode()
        options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    cells = pa.ListArray.from_arrays(range(0, 1001, 10), texts) if form == "nested" else texts
    path = write(tmp_path / "in", {"text": cells}, store_schema=form == "typed", **options)
    with open(path, "rb") as file:
        batches = decoding.Decoder(str(path), file, file).batches(0, 2**40)
        parts = [batch["text"].to_pylist() for batch in batches]
    assert [cell for part in parts for cell in part] == cells.to_pylist()
    assert max(len(str(part)) for part in parts) < 2**20


def test_batches_that_fit_keep_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_BATCH_BYTES", 2**20)
    path = write(tmp_path / "in", {"text": repeated(1, "a" * 99999, 9000)}, store_schema=False)
    with open(path, "rb") as file:
        batches = decoding.Decoder(str(path), file, file).batches(0, 2**40)
        assert [len(batch) for batch in batches] == [4096, 4096, 809]


@pytest.mark.parametrize("job", ["convert", "lm_corpus"])
def test_a_page_above_the_limit_is_refused_with_advice_that_works(tmp_path, monkeypatch, job):
    monkeypatch.setattr(decoding, "MAX_PAGE_BYTES", 2**21)
    texts = pa.array([f"{n:30000}" for n in range(100)])
    old = write(tmp_path / "old.parquet", {"text": texts})
    flags = {"output": tmp_path / "out", "format": "parquet", "limit": 1}
    flags |= {"tokenizer": GPT2} if job == "lm_corpus" else {}
    with pytest.raises(
        JobError, match=r"a page of 2 MiB in column 'text'(.|\n)*write_batch_size=8"
    ):
        run(job, input=old, **flags)
    pq.write_table(pq.read_table(old), tmp_path / "new.parquet", write_batch_size=8)
    run(job, input=tmp_path / "new.parquet", **flags)
    assert len(rows_of(tmp_path / "out")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_tiny_file_of_600_mb_converts_under_a_cap(tmp_path, is_typed):
    path = write(tmp_path / "in", {"text": repeated(600, "a" * 10**6)}, store_schema=is_typed)
    status, said = capped("convert", 700, input=path, output=tmp_path / "out", format="parquet")
    assert status == 0, said
    assert manifest_of(tmp_path / "out")["counts"]["rows_written"] == 600
