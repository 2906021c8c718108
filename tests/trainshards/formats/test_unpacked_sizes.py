"""A small file that would unpack to a great deal is refused before it is unpacked."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.support.records import texts
from trainshards.errors import JobError
from trainshards.formats import arrow
from trainshards.formats.parquet import decoding

TEXTS = [f"{n:04}" * 2**10 for n in range(512)]  # 2 MiB


def written(path, writer, column, rows, codec="zstd"):
    table = pa.table({"text": column})
    with writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as file:
        file.write_table(table.slice(0, 1))
        file.write_table(table.slice(1), rows)
    return path


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_a_compressed_arrow_batch_has_a_limit(tmp_path, monkeypatch, writer, codec):
    monkeypatch.setattr(arrow, "MAX_UNPACKED_BYTES", 2**20)
    path = tmp_path / "a.arrow"

    def converted(path):
        flags = {"format": "jsonl", "output": tmp_path / "out", "overwrite": True}
        return [row["text"] for row in rows_of(run("convert", input=path, **flags).output)]

    for column, rows in ((pa.array(TEXTS), 512), (pa.array(TEXTS).dictionary_encode(), 8)):
        written(path, writer, column, rows, codec)
        for read in (texts, converted, trainshards.open):
            with pytest.raises(JobError, match=r"unpacks to 2\.0 MiB, and the limit is 1\.0 MiB"):
                read(path)
    assert texts(written(path, writer, TEXTS, 64, codec)) == converted(path) == TEXTS
    assert texts(written(tmp_path / "plain.arrow", writer, TEXTS, 512, None)) == TEXTS


@pytest.mark.parametrize(
    ("limit", "said"), [("MAX_ROW_VALUES", "rows of 1,048,576 values"), ("MAX_PAGE_BYTES", "page")]
)
def test_numbers_in_parquet_have_limits_too(tmp_path, monkeypatch, limit, said):
    monkeypatch.setattr(decoding, limit, 2**19)
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"input_ids": [[0] * 2**20]}), path, use_dictionary=False)
    with pytest.raises(JobError, match=said):
        run("convert", input=path, format="jsonl", output=tmp_path / "out")
