"""Every feature, through each interface, on four inputs, as multiples of the plain job."""

import csv
import gzip
import io
import json
import sys
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import GPT2, real_data, source_files
from benchmarks.decontamination import FILES
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once
from benchmarks.languages import chinese, paragraphs
from benchmarks.lm_corpus import SPECIAL
from trainshards.formats import FORMATS

SIZE, SMALL_SIZE = 100e6, 1e6
FORMS = ("jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow", "tar", "txt")
DIRTY = "dirty.jsonl"
READ_BACK = ("mindrecord", "parquet", "arrow", "tfrecord")
Works = dict[str, list[object]]


def cuts_of(texts: list[str], length: int, pieces: int) -> Iterator[str]:
    """Texts that join random cuts of real ones, so that none repeats."""
    whole, chance = "\n".join(texts), np.random.default_rng(0)
    while True:
        starts = chance.integers(len(whole) - length, size=pieces).tolist()
        yield "".join([whole[start : start + length] for start in starts])


def texts_of(kind: str, size: float) -> Iterable[str]:
    if kind == "Chinese":
        return cuts_of(chinese(), 25, 50)
    if kind == "Short":
        return cuts_of(paragraphs("xquad.en.json", "squad2-dev-half.json"), 60, 2)
    return source_files(size)


def make_input(folder: Path, kind: str, size: float) -> None:
    """The same records in each form, in two files each, since one worker reads a compressed one."""
    records, total = list[dict[str, Any]](), 0
    for text in filter(str.strip, texts_of(kind, size)):
        text = SPECIAL.sub("special", text).replace("\r", "").replace("\0", "")
        records.append({"id": len(records), "score": len(records) % 10, "text": text})
        if (total := total + len(text.encode())) >= size:
            break
    for half, own in enumerate((records[: len(records) // 2], records[len(records) // 2 :])):
        for form in ("jsonl", DIRTY, *FORMS):
            (folder / form).mkdir(parents=True, exist_ok=True)
            write_as(form, own, folder / form / f"{half}.{form}")


def write_as(form: str, records: list[dict[str, Any]], path: Path) -> None:
    if form == DIRTY:
        records = [one | {"text": None} if one["id"] % 1000 == 999 else one for one in records]
    lines = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records).encode()
    table = pa.Table.from_pylist(records)
    match form:
        case "jsonl" | "dirty.jsonl":
            path.write_bytes(lines)
        case "jsonl.gz":
            path.write_bytes(gzip.compress(lines, 6))
        case "jsonl.zst":
            path.write_bytes(pa.compress(lines, "zstd"))
        case "json":
            path.write_text(json.dumps(records, ensure_ascii=False, indent=1))
        case "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([table.column_names, *map(dict.values, records)])
        case "parquet":
            pq.write_table(table, path, row_group_size=max(1, len(records) // 16))
        case "arrow":
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, 1000)
        case "tar":
            with tarfile.open(path, "w") as archive:
                member = tarfile.TarInfo("records.jsonl")
                member.size = len(lines)
                archive.addfile(member, io.BytesIO(lines))
        case "txt":
            path.write_text("".join(one["text"].replace("\n", " ") + "\n" for one in records))


def lm_corpus(source: Path, *flags: object, format: str = "megatron") -> list[object]:
    return ours("lm_corpus", "--input", source, "--tokenizer", GPT2, "--format", format, *flags)


def text_works(data: Path) -> Works:
    """Each reads all the records once."""
    lines, rows = data / "jsonl", ("--seq_length", 2048)
    options = {
        "`--fit pack`": (*rows, "--fit", "pack"),
        "`--fit concat`": (*rows, "--fit", "concat"),
        "`--fim_rate 0.5`": ("--fim_rate", 0.5, "--add_tokens"),
        "`--shuffle`": ("--shuffle",),
        "`--validation_fraction`": ("--validation_fraction", 0.05),
        "`--where`": ("--where", "score > 0"),
        "`--quality gopher`": ("--quality", "gopher", "--max_drop_fraction", 1),
        "`--decontaminate`": ("--decontaminate", *map(real_data, FILES)),
        "`--dedup exact`": ("--dedup", "exact"),
        "`--dedup near`": ("--dedup", "near"),
    }
    works = {"The plain job": lm_corpus(lines)}
    works |= {name: lm_corpus(lines, *flags) for name, flags in options.items()}
    works["`--keep`, to Parquet"] = lm_corpus(lines, "--keep", "id", "score", format="parquet")
    works["One text in 1,000 is null"] = lm_corpus(data / DIRTY)
    for form in FORMS:
        flags = ("--documents", "lines") if form == "txt" else ()
        works[f"From `.{form}`"] = lm_corpus(data / form, *flags)
    for format in (name for name in FORMATS if name != "megatron"):
        works[f"To `{format}`"] = lm_corpus(lines, format=format)
    works["`clean`"] = ours("clean", "--input", lines)
    works["`clean --where`"] = ours("clean", "--input", lines, "--where", "score > 0")
    for step in (
        "none",
        "MapRows",
        "FilterRows",
        "MapTables",
        "MapRows on ids",
        "MapTables on ids",
    ):
        name = "An own pipeline" + ("" if step == "none" else f" with {step}")
        works[name] = peer("own_pipeline", step, lines, GPT2, OUT)
    return works


def stored(bench: Bench, data: Path, format: str, *flags: object) -> Path:
    name = "-".join(map(str, [data.name, format, *flags]))
    command = lm_corpus(data / "jsonl", *flags, format=format)
    return bench.data(name, lambda path: run_once(command, path))


def packed(bench: Bench, data: Path, format: str) -> Path:
    return stored(bench, data, format, "--seq_length", 2048, "--fit", "pack")


def output_works(bench: Bench, data: Path) -> Works:
    """Each reads an output, or makes one and then reads it."""
    documents, command = stored(bench, data, "megatron"), [sys.executable, "-m", "beam_jobs"]
    recipe = bench.folder / f"{data.name}.yaml"
    sources = {f"s{n}": {"input": str(data / f"jsonl/{n}.jsonl"), "weight": 1} for n in range(2)}
    outputs = {"rows": {"for": "megatron"}}
    keys = {"job": "lm_corpus", "tokenizer": GPT2, "sources": sources, "outputs": outputs}
    recipe.write_text(json.dumps(keys))
    pack = ("--format", "megatron", "--seq_length", 2048, "--fit", "pack")
    works: Works = {
        "A recipe of two sources": [*command, "run", recipe, "--output", OUT],
        "`convert --fit pack`": ours("convert", "--input", documents, *pack),
    }
    for format in READ_BACK:
        source = stored(bench, data, format)
        works[f"`convert` from `{format}`"] = ours("convert", "--input", source, *pack[:2])
    other = stored(bench, data, "mindrecord")
    works["`mix`"] = ours("mix", "--input", documents, other, "--weights", 1, 1, *pack[:2])
    for tool, flags in {"describe": (), "verify": (), "trace": ("--row", 1)}.items():
        works[f"`{tool}`"] = [*command, tool, documents, *flags]
    return works


def loader_works(bench: Bench, data: Path) -> Works:
    """Each reads 200 batches of packed rows."""
    loaders = {
        "NumPy batches": ("numpy", "mindrecord"),
        "PyTorch, with square masks": ("pytorch", "mindrecord"),
        "MindSpore, with square masks": ("mindspore", "mindrecord"),
        "TensorFlow": ("tensorflow", "mindrecord"),
        **{f"`PackedCollator`, from `{format}`": ("packed", format) for format in READ_BACK},
    }
    return {
        name: peer("load_batches", loader, packed(bench, data, format), OUT)
        for name, (loader, format) in loaders.items()
    }


def inputs(bench: Bench) -> Iterator[tuple[str, Path]]:
    for title, kind, size in [
        ("1 MB of code", "Code", SMALL_SIZE),
        *((kind, kind, SIZE * bench.scale) for kind in ("Code", "Chinese", "Short")),
    ]:
        name = f"wide-{kind.lower()}-{size:.0f}"
        yield title, bench.data(name, lambda path, k=kind, s=size: make_input(path, k, s))


def records_read(output: Path) -> int:
    return int(json.loads((output / "manifest.json").read_bytes())["counts"]["records_read"])


def run(bench: Bench) -> None:
    columns: dict[str, dict[str, float]] = {}
    for title, data in inputs(bench):
        texts, loaders = text_works(data), loader_works(bench, data)
        contestants = {
            name: Contestant(name, command, times_itself=name in loaders)
            for name, command in (texts | output_works(bench, data) | loaders).items()
        }
        bench.time_in_turn(*contestants.values())
        counts = {records_read(contestants[name].output) for name in texts}
        agree(f"{title}: each job on text read the same number of records", len(counts) == 1)
        batches = {(contestants[name].output / "batches").read_text() for name in loaders}
        agree(f"{title}: each loader gave the same number of batches", len(batches) == 1)
        columns[title] = {name: one.median for name, one in contestants.items()}

    plain, *others = next(iter(columns.values()))
    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    print(f"| {plain} | {' | '.join(f'{times[plain]:.2f} s' for times in columns.values())} |")
    for name in others:
        ratios = (f"{times[name] / times[plain]:.2f}" for times in columns.values())
        print(f"| {name} | {' | '.join(ratios)} |")
