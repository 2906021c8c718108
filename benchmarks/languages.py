"""WordPiece and Unigram on Chinese, and every fast backend on five kinds of text."""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken, Tokenizer

from benchmarks.corpus import BERT, GPT2, T5, real_data, source_files
from benchmarks.harness import OUT, Bench, Contestant, agree, peer, run_once, scaled
from benchmarks.lm_corpus import digest_of_ids, job_on
from trainshards.core.notices import backends_in
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.saved import resolve_tokenizer

CHINESE_BERT = "google-bert/bert-base-chinese"
XLM_R = "FacebookAI/xlm-roberta-base"
SIZE, PEER_SHARE = 500e6, 0.02


def paragraphs(*names: str) -> list[str]:
    return [
        paragraph["context"]
        for name in names
        for article in json.loads(real_data(f"squad/{name}").read_bytes())["data"]
        for paragraph in article["paragraphs"]
    ]


def chinese() -> list[str]:
    return paragraphs("xquad.zh.json", "cmrc2018_trial.json")


def japanese() -> list[str]:
    """Made up of XLM-R's pieces with kana, each as often as its score says."""
    vocabulary = json.loads(resolve_tokenizer(XLM_R).definition())["model"]["vocab"]
    pieces, scores = zip(
        *(one for one in vocabulary if re.search("[ぁ-ヿ、。]", one[0])), strict=True
    )
    weights = np.exp(scores)
    drawn = np.random.default_rng(0).choice(pieces, (300, 200), p=weights / weights.sum())
    return ["".join(row).replace("▁", "") for row in drawn]


def make_chinese(folder: Path, size: float) -> None:
    """Each document joins random cuts of real text, so that no cache can know a long stretch."""
    text, chance = "\n".join(chinese()), np.random.default_rng(0)
    for name, own_size in {"all": size, "part": size * PEER_SHARE, "least": 1}.items():
        (folder / name).mkdir(parents=True)
        for half in range(2):
            with (folder / name / f"{half}.jsonl").open("wb") as file:
                while file.tell() < own_size / 2:
                    starts = chance.integers(len(text), size=50).tolist()
                    record = {"text": "".join([text[start : start + 25] for start in starts])}
                    file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")


def whole_processes(bench: Bench, data: Path, name: str, end: str) -> None:
    definition = bench.folder / "tokenizer.json"
    definition.write_text(resolve_tokenizer(name).definition())

    def command(path: Path) -> list[object]:
        return peer("tokenize_corpus", "tokenizers", path, definition, end, OUT)

    flags = "--max_unknown_fraction", 0.2  # the Chinese BERT knows no capital letters
    part = run_once(job_on(data / "part", name, *flags), bench.folder / "part")
    job = Contestant("beam-jobs", job_on(data / "all", name, *flags))
    library = scaled("tokenizers", command, PEER_SHARE, data / "part", data / "least")
    bench.race(f"{data.name}, {name}", job, library)
    agree("it gives the same ids", digest_of_ids(library.output) == digest_of_ids(part))


def each_kind_of_text() -> None:
    """Each text is encoded once, so that a backend pays for all that it has to learn."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    kinds = {
        "English": paragraphs("xquad.en.json", "squad2-dev-half.json")[:500],
        "Code": list(source_files(3e6)),
        "Chinese": chinese(),
        "Japanese": japanese(),
        "Arabic": paragraphs("xquad.ar.json"),
    }
    names = (CHINESE_BERT, BERT, T5, XLM_R, GPT2)
    definitions = {name: resolve_tokenizer(name).definition() for name in names}
    with_word = Tokenizer.from_str(definitions[BERT])
    with_word.add_tokens(["covid", "function", "中国", AddedToken("<think>", normalized=False)])
    definitions["BERT with added words"] = with_word.to_str()
    print("\n### Speed in one process, as a multiple of that of tokenizers\n")
    print(f"| | Backend | {' | '.join(kinds)} |\n{'|---' * (2 + len(kinds))}|")
    are_same, slower = [], []
    for name, definition in definitions.items():
        encoder, ratios, used = Encoder(definition), [], set()
        encoder.encode(["a"])  # which loads the backend
        for texts in map(pa.array, kinds.values()):
            started = time.process_time()
            fast, notices = encoder.encode(texts)
            between = time.process_time()
            exact = encoder.encode(texts, backend="tokenizers")[0]
            ratios.append((time.process_time() - between) / (between - started))
            are_same.append(all(map(np.array_equal, fast, exact)))
            used.update(backends_in(notices))
        slower += [f"{name} on {kind}" for kind, r in zip(kinds, ratios, strict=True) if r < 1]
        print(f"| {name} | {', '.join(sorted(used))} | {' | '.join(f'{r:.2f}' for r in ratios)} |")
    agree("each backend gives the ids of tokenizers", all(are_same))
    agree(f"none is slower than tokenizers (slower: {', '.join(slower) or 'none'})", not slower)


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    data = bench.data(f"chinese-{size:.0f}", lambda path: make_chinese(path, size))
    whole_processes(bench, data, CHINESE_BERT, "[SEP]")
    whole_processes(bench, data, XLM_R, "</s>")
    each_kind_of_text()
