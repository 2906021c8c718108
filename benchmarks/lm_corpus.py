"""JSON Lines to Megatron files, with each kind of tokenizer."""

import hashlib
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from benchmarks.bert import write_text
from benchmarks.corpus import BERT, GPT2, T5, source_files
from benchmarks.harness import (
    OUT,
    Bench,
    Contestant,
    agree,
    ours,
    peer,
    plain_copy,
    run_once,
    scaled,
)

SIZE, PEER_SHARE, GPT2_END_ID = 200e6, 0.1, 50256
# The peers take these for special tokens, and we keep them as text.
SPECIAL = re.compile(r"<\|endoftext\|>|\[(CLS|SEP|PAD|UNK|MASK)\]|</?s>|<(unk|pad|extra_id_\d+)>")
WORD = re.compile("[A-Za-z]+")


def as_lines(texts: Iterable[str]) -> list[str]:
    return [json.dumps({"text": SPECIAL.sub("special", text)}) + "\n" for text in texts]


def write_even_files(folder: Path, lines: list[str], count: int = 2, prefix: str = "") -> None:
    """datatrove cannot split a file, so each of its processes needs one."""
    ends = np.cumsum(list(map(len, lines)))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) // count, side="right").tolist()
    folder.mkdir(parents=True, exist_ok=True)
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(lines)])):
        (folder / f"{prefix}{number}.jsonl").write_text("".join(lines[start:stop]))


def make_corpus(folder: Path, size: float) -> None:
    write_even_files(folder, as_lines(source_files(size)))


def make_parts(folder: Path, size: float, with_prose: bool) -> None:
    """The whole, a slow peer's part of it, and the least that shows that peer's start-up."""
    folder.mkdir()
    texts = list(source_files(size / 2 if with_prose else size))
    if with_prose:
        write_text(folder / "prose.txt", size / 2)
        texts += (folder / "prose.txt").read_bytes().decode().split("\n\n")[:-1]
    lines = as_lines(texts[n] for n in np.random.default_rng(0).permutation(len(texts)))
    ends = np.cumsum(list(map(len, lines)))
    write_even_files(folder / "all", lines)
    write_even_files(folder / "part", lines[: np.searchsorted(ends, PEER_SHARE * ends[-1])])
    write_even_files(folder / "least", as_lines("ab"))


def make_copies(folder: Path, size: float, copies: int) -> None:
    """In each copy, the words that occur in only one file end with the copy's letter."""
    texts = list(source_files(size))
    uses = Counter(word for text in texts for word in set(WORD.findall(text)))
    mark = "{COPY}"
    lines = as_lines(WORD.sub(lambda m: m[0] + mark * (uses[m[0]] == 1), text) for text in texts)
    for letter in string.ascii_lowercase[:copies]:
        write_even_files(folder, [line.replace(mark, letter) for line in lines], prefix=letter)


def train_like_llama(folder: Path, size: float) -> None:
    """Llama 2's steps and size. Its own vocabulary cannot be had without an account."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    # SentencePiece trains on words, and then encodes a text as a whole.
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁?[^▁\n\d]+|▁+|\d|\n"), "isolated")
    special, fallback = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=special + fallback,
        limit_alphabet=300,
        max_token_length=16,
        show_progress=False,
    )
    tokenizer.train_from_iterator((text[:20_000] for text in source_files(size)), trainer)
    content = json.loads(tokenizer.to_str())
    content |= {"pre_tokenizer": None, "added_tokens": content["added_tokens"][: len(special)]}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(content))


def digest_of_ids(folder: Path) -> str:
    digest = hashlib.sha256()
    for piece in _ids_in(folder):
        digest.update(piece)
    return digest.hexdigest()


def _ids_in(folder: Path) -> Iterator[bytes]:
    for path in sorted(folder.rglob("*.bin")):
        yield path.read_bytes()
    for path in sorted(folder.glob("ids*.arrow")):
        ids = pa.ipc.open_stream(path).read_all()["input_ids"]
        yield ids.combine_chunks().flatten().to_numpy().tobytes()


def job_on(corpus: Path, tokenizer: object, *flags: object) -> list[object]:
    # The peers add no BOS.
    more = ("--tokenizer", tokenizer, "--format", "megatron", "--add_special_tokens=false", *flags)
    return ours("lm_corpus", "--input", corpus, *more)


def against_slow_peers(
    bench: Bench, data: Path, tokenizer: object, end: str, tools: list[str], *flags: object
) -> None:
    def contestant(tool: str) -> Contestant:
        def command(path: Path) -> list[object]:
            python = bench.peers_python()
            return peer("tokenize_corpus", tool, path, tokenizer, end, OUT, python=python)

        return scaled(tool, command, PEER_SHARE, data / "part", data / "least")

    # This also puts the tokenizer into our cache, as any earlier run would have.
    part = run_once(job_on(data / "part", tokenizer, *flags), bench.folder / "part")
    peers = list(map(contestant, tools))
    job = Contestant("beam-jobs", job_on(data / "all", tokenizer, *flags))
    least = Contestant("our start-up", job_on(data / "least", tokenizer, *flags))
    bench.race(f"{data.name}, {tokenizer}", job, *peers, least, plain_copy(data / "all", bench))
    for one in peers:
        agree(f"{one.name} gives the same ids", digest_of_ids(one.output) == digest_of_ids(part))


def against_gigatoken(bench: Bench, title: str, corpus: Path) -> None:
    job = Contestant("beam-jobs", job_on(corpus, GPT2))
    script = Contestant("gigatoken", peer("gigatoken_script", corpus, GPT2, GPT2_END_ID, OUT))
    equal = Contestant("beam-jobs, equal shards", job_on(corpus, GPT2, "--num_shards", 8))
    bench.race(title, job, script, equal, plain_copy(corpus, bench))
    agree("it gives the same ids", digest_of_ids(script.output) == digest_of_ids(job.output))


def large_corpus(bench: Bench) -> Path:
    size = SIZE * bench.scale
    return bench.data(f"code-copies-{size:.0f}", lambda path: make_copies(path, size, 10))


def run(bench: Bench) -> None:
    size = SIZE * bench.scale
    code = bench.data(f"code-parts-{size:.0f}", lambda path: make_parts(path, size, False))
    both = bench.data(f"prose-and-code-{size:.0f}", lambda path: make_parts(path, size, True))
    llama = bench.data("like-llama", lambda path: train_like_llama(path, SIZE / 10))
    against_slow_peers(bench, code, GPT2, "<|endoftext|>", ["datatrove", "datasets"])
    against_slow_peers(bench, both, BERT, "[SEP]", ["datatrove"])
    against_slow_peers(bench, both, T5, "</s>", ["datatrove"])
    against_slow_peers(bench, both, llama / "tokenizer.json", "</s>", ["tokenizers"], "--eod_id", 2)
    against_gigatoken(bench, "Ten differing copies of the code, GPT-2", large_corpus(bench))
