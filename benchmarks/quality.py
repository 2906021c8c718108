"""The rules of quality beside datatrove's: how fast they are, and whether they drop the same."""

import gzip
import itertools
import json
import random
import string
from collections import Counter
from pathlib import Path

from benchmarks.corpus import real_data, source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, ours, peer, run_once, scaled
from benchmarks.lm_corpus import WORD, write_even_files

SIZE = 1e9


def articles(name: str) -> list[list[str]]:
    found = json.loads(real_data(f"squad/{name}.json").read_bytes())["data"]
    return [[paragraph["context"] for paragraph in one["paragraphs"]] for one in found]


def english_documents() -> list[str]:
    """Web pages, Wikipedia's articles and their paragraphs, and passages of Shakespeare."""
    pages = real_data("text/c4_demo.jsonl").read_bytes().splitlines()
    texts = [json.loads(page)["text"] for page in pages]
    for paragraphs in articles("xquad.en") + articles("squad2-dev-half"):
        texts += ["\n\n".join(paragraphs), *paragraphs]
    speeches = real_data("text/tinyshakespeare.txt").read_text().split("\n\n")
    texts += ["\n\n".join(speeches[n : n + 12]) for n in range(0, len(speeches), 12)]
    random.Random(0).shuffle(texts)
    return texts


def as_lines(texts: list[str]) -> list[str]:
    return [json.dumps({"id": str(n), "text": text}) + "\n" for n, text in enumerate(texts)]


def make_parts(folder: Path, size: float) -> None:
    """The peer's part is the real documents. The whole is copies, whose rare words differ."""
    texts = english_documents()
    write_even_files(folder / "part", as_lines(texts))
    write_even_files(folder / "least", as_lines(["One.", "Two."]))
    uses = Counter(word for text in texts for word in WORD.findall(text))
    marked = [WORD.sub(lambda m: "{COPY}" * (uses[m[0]] == 1) + m[0], text) for text in texts]
    template = "".join(as_lines(marked))
    (folder / "all").mkdir()
    with (folder / "all/0.jsonl").open("w") as file:
        for letters in itertools.product(string.ascii_lowercase, repeat=2):
            file.write(template.replace("{COPY}", "".join(letters)))
            if file.tell() >= size:
                break


def job(path: Path, rules: str) -> list[object]:
    return ours("clean", "--input", path, "--quality", rules, "--max_drop_fraction", 1)


def ids_in(files: list[Path]) -> set[str]:
    return {json.loads(line)["id"] for file in files for line in file.read_bytes().splitlines()}


def against_datatrove(bench: Bench, data: Path, rules: str) -> None:
    def command(path: Path) -> list[object]:
        return peer("filter_quality", rules, path, OUT, python=bench.peers_python())

    part, whole = (
        sum(file.stat().st_size for file in (data / name).iterdir()) for name in ("part", "all")
    )
    datatrove = scaled("datatrove", command, part / whole, data / "part", data / "least")
    own = Contestant("beam-jobs", job(data / "all", rules))
    bench.race(f"{rules}, {whole / 1e6:,.0f} MB", own, datatrove)
    output = run_once(job(data / "part", rules), bench.folder / "part")
    everything = ids_in(list((data / "part").iterdir()))
    dropped = everything - ids_in(list(output.glob("train/*.jsonl")))
    expected = everything - ids_in(list(datatrove.output.glob("*.jsonl")))
    same, common = 1 - len(dropped ^ expected) / len(everything), len(dropped & expected)
    print(
        f"\ndatatrove drops {len(expected):,} of {len(everything):,} documents. Against that, "
        f"precision is {common / len(dropped):.2%} and recall {common / len(expected):.2%}."
    )
    agree(f"{same:.2%} of the verdicts are the same, which is at least 98%", same >= 0.98)


def show_what_is_spared(bench: Bench) -> None:
    """The records lie in JSON Lines, so that no file's name gives a language away."""
    problems = gzip.decompress(real_data("code/humaneval_python.jsonl.gz").read_bytes())
    samples = {
        "XQuAD, Chinese": list(itertools.chain(*articles("xquad.zh"))),
        "XQuAD, Arabic": list(itertools.chain(*articles("xquad.ar"))),
        "HumanEval's prompts": [json.loads(line)["prompt"] for line in problems.splitlines()],
        "Installed source files": list(source_files(2e7)),
    }
    print("\n| Not English prose | Records | Kept by gopher,fineweb |\n|---|---|---|")
    for name, texts in samples.items():
        write_even_files(bench.folder / "spared", as_lines(texts))
        output = run_once(job(bench.folder / "spared", "gopher,fineweb"), bench.folder / "part")
        kept = ids_in(list(output.glob("train/*.jsonl")))
        print(f"| {name} | {len(texts):,} | {len(kept) / len(texts):.1%} |")


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    data = bench.data(f"english-{size:.0f}", lambda path: make_parts(path, size))
    against_datatrove(bench, data, "gopher")
    against_datatrove(bench, data, "fineweb")
    show_what_is_spared(bench)
