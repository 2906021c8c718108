"""Short documents, small files and Parquet, where the cost of each record or file decides."""

from pathlib import Path

import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.corpus import GPT2, source_files
from benchmarks.harness import Bench, Contestant, agree
from benchmarks.lm_corpus import (
    SPECIAL,
    against_gigatoken,
    as_lines,
    digest_of_ids,
    job_on,
    write_even_files,
)

SIZE, COPIES, FILE_CHARACTERS = 200e6, 3, 24_000


def make_short_documents(folder: Path, size: float, copies: int) -> None:
    """Each line of source code is a document. Each copy is rotated, or it would be skipped."""
    lines = as_lines(line for text in source_files(size) for line in text.split("\n") if line)
    for copy in range(copies):
        write_even_files(folder, lines[copy:] + lines[:copy], 3, prefix=f"{copy}-")


def make_small_files(folder: Path, size: float) -> None:
    """The same texts as a file each, as JSON Lines, and as Parquet."""
    texts = [
        SPECIAL.sub("special", text[start : start + FILE_CHARACTERS]).replace("\r", "")
        for text in source_files(size)
        for start in range(0, len(text), FILE_CHARACTERS)
    ]
    texts = [f"# Part {number}\n{text}" for number, text in enumerate(texts)]
    for number, text in enumerate(texts):
        path = folder / "files" / f"{number // 500:04}" / f"{number:06}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    write_even_files(folder / "lines", as_lines(texts))
    (folder / "parquet").mkdir()
    for path in (folder / "lines").iterdir():
        table = pyarrow.json.read_json(path)
        pq.write_table(table, folder / "parquet" / f"{path.stem}.parquet", row_group_size=1000)


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    short = bench.data(f"short-{size:.0f}", lambda path: make_short_documents(path, size, COPIES))
    against_gigatoken(bench, "Documents of one line, GPT-2", short)
    data = bench.data(f"small-files-{size:.0f}", lambda path: make_small_files(path, size))
    forms = {"JSON Lines": "lines", "small files": "files", "Parquet": "parquet"}
    first, *others = (Contestant(name, job_on(data / one, GPT2)) for name, one in forms.items())
    bench.race("The same texts in three forms, GPT-2", first, *others)
    for one in others:
        agree(f"{one.name}: the same ids", digest_of_ids(one.output) == digest_of_ids(first.output))
