"""GSM8K and HumanEval, planted in prose and source code, beside allenai/decon.

decon needs Python 3.12. Under an older one, DECON_PYTHON names a Python that has `decontaminate`.
"""

import gzip
import json
import os
import random
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bert import write_text
from benchmarks.corpus import real_data, source_files
from benchmarks.harness import OUT, Bench, Contestant, ours, peer, run_once, scaled
from benchmarks.lm_corpus import as_lines, write_even_files

SIZE = 1e9
FILES = {"chat/gsm8k_test.jsonl": ("question", "answer")}
FILES["code/humaneval_python.jsonl.gz"] = ("prompt", "canonical_solution")


def items() -> Iterator[tuple[str, str, str]]:
    for name, fields in FILES.items():
        with (gzip.open if name.endswith(".gz") else open)(real_data(name), "rb") as file:
            for record in map(json.loads, file):
                yield Path(name).name.partition("_")[0], *map(record.get, fields)


def plants(chance: random.Random) -> Iterator[tuple[str, str]]:
    for _, question, answer in items():
        yield "question", question
        yield "with its answer", f"{question}\n{answer}"
        yield "rewrapped, in capitals", textwrap.fill(question.upper(), 40, break_long_words=False)
        words = question.split()
        yield "a word in 20 changed", " ".join(w if chance.random() > 0.05 else "um" for w in words)


def make_input(folder: Path, size: float) -> None:
    """Each plant goes into the middle of a document. A record's id says which kind it has."""
    folder.mkdir()
    write_text(folder / "prose.txt", size / 2)
    texts = (folder / "prose.txt").read_bytes().decode().split("\n\n")[:-1]
    (folder / "prose.txt").unlink()
    texts += source_files(size / 2)
    chance = random.Random(0)
    chance.shuffle(texts)
    kinds, planted = ["clean"] * len(texts), list(plants(chance))
    places = chance.sample(range(len(texts)), len(planted))
    for at, (kind, plant) in zip(places, planted, strict=True):
        text, middle = texts[at], len(texts[at]) // 2
        kinds[at], texts[at] = kind, f"{text[:middle]}\n{plant}\n{text[middle:]}"
    records = ({"id": f"{kinds[at]}:{at}", "text": text} for at, text in enumerate(texts))
    write_even_files(folder / "training", [json.dumps(one) + "\n" for one in records], count=16)
    write_even_files(folder / "least", as_lines("ab"))
    (folder / "part").mkdir()
    for name in ("0.jsonl", "1.jsonl"):
        os.link(folder / "training" / name, folder / "part" / name)
    (folder / "evals").mkdir()
    # decon takes only a layout of its own. Given the answers too, it finds no question alone.
    with open(folder / "evals/evals.jsonl", "w") as file:
        for at, (name, question, _) in enumerate(items()):
            key = {"eval_key": name, "eval_instance_index": at, "split": "test", "doc_id": at + 1}
            print(json.dumps(key | {"question": question, "fingerprint": str(at)}), file=file)


def kinds_in(folder: Path) -> Counter[str]:
    kinds = Counter[str]()
    for path in folder.rglob("*.jsonl*"):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            kinds.update(json.loads(line)["id"].partition(":")[0] for line in file)
    return kinds


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    folder = bench.data(f"planted-{bench.scale}", lambda path: make_input(path, size))
    training, python = folder / "training", os.environ.get("DECON_PYTHON") or bench.peers_python()
    flags = ("--input", training, "--decontaminate", *map(real_data, FILES))
    we = Contestant("beam-jobs, writing what is kept", ours("clean", *flags))

    def decon(records: Path, *purify: str) -> list[object]:
        return peer("decon_script", records, folder / "evals", OUT, *purify, python=python)

    reporting = scaled("decon, only reporting", decon, 2 / 16, folder / "part", folder / "least")
    bench.race(f"Decontaminating {size / 1e6:,.0f} MB", we, reporting)
    purified = run_once(decon(training, "purify"), bench.output_of(3))

    given = kinds_in(training)
    planted = sorted(given.keys() - {"clean"})
    print(f"\n| | Precision | {' | '.join(f'Recall: {kind}' for kind in planted)} |")
    print("|---" * (len(planted) + 2) + "|")
    for name, kept in (("beam-jobs", we.output / "train"), ("decon", purified / "cleaned")):
        dropped = given - kinds_in(kept)
        shares = [1 - dropped["clean"] / dropped.total(), *(dropped[k] / given[k] for k in planted)]
        print(f"| {name} | {' | '.join(f'{share:.2%}' for share in shares)} |")
