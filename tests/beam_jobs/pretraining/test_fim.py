import json
from collections import Counter

import pytest
from tokenizers import Tokenizer, decoders

from tests.support import small_tokenizers
from tests.support.corpora import EOD, corpus, documents, sequences_in, texts, write_texts
from tests.support.jobs import run, written
from tests.support.outputs import ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2, reference, reference_ids
from trainshards import mix
from trainshards.errors import JobError, UsageError
from transforms import ReadDocuments, Tokenize, load_tokenizer

PRE, SUF, MID = 50257, 50258, 50259
PAGES = texts(1000)


def rearranged(tmp_path, pages=PAGES, job="lm_corpus", name="out", **flags):
    source = write_texts(tmp_path / f"{name}.jsonl", pages)
    usual = {"tokenizer": GPT2, "fim_rate": 0.5, "format": "parquet"}
    run(job, input=source, output=tmp_path / name, **usual | flags)
    return ids_of(tmp_path / name)


def parts_of(ids, decode, marks=(PRE, SUF, MID)):
    """The prefix, the middle and the suffix. In the order SPM, the prefix is in the middle."""
    pre, suf, mid = map(ids.index, marks)
    assert pre < suf < mid
    return decode(ids[pre + 1 : suf]), decode(ids[mid + 1 : -1]), decode(ids[suf + 1 : mid])


@pytest.mark.parametrize(("rate", "spm"), [(0.5, 0.5), (1, 0), (0.3, 1)])
def test_the_parts_make_the_document_in_the_shares_asked_for(tmp_path, rate, spm):
    rows = rearranged(tmp_path, fim_rate=rate, fim_spm_rate=spm)
    kinds, middles = Counter(), []
    for page, plain, ids in zip(PAGES, reference_ids(GPT2, PAGES), rows, strict=True):
        assert ids[-1] == EOD
        if ids[0] != PRE:
            assert ids[:-1] == plain
            continue
        prefix, middle, suffix = parts_of(ids, reference(GPT2).decode)
        assert prefix + middle + suffix == page  # so no character was cut in two
        kinds["psm" if prefix else "spm"] += 1
        if prefix:
            middles.append(len(middle) / len(page))
            encoded = reference_ids(GPT2, [prefix, suffix, middle])
            assert ids == [PRE, *encoded[0], SUF, *encoded[1], MID, *encoded[2], EOD]
    assert manifest_of(tmp_path / "out")["counts"]["documents_with_fim"] == kinds.total()
    assert kinds.total() / 1000 == pytest.approx(rate, abs=0.05)
    assert kinds["spm"] / kinds.total() == pytest.approx(spm, abs=0.08)
    assert spm == 1 or sum(middles) / len(middles) == pytest.approx(1 / 3, abs=0.05)


def test_a_document_is_cut_by_its_text_and_the_seed(tmp_path, many_portions):
    rows = rearranged(tmp_path, PAGES[:100])
    assert rearranged(tmp_path, PAGES[50::-1], name="reversed") == rows[50::-1]
    assert rearranged(tmp_path, PAGES[:100], name="seed", seed=1) != rows


def test_the_choice_is_not_that_of_a_split(tmp_path):
    rearranged(tmp_path, validation_fraction=0.5, split_by="content")
    for split in ("train", "validation"):
        rows = ids_of(tmp_path / "out", split=split)
        assert 0.4 < sum(ids[0] == PRE for ids in rows) / len(rows) < 0.6


def test_added_tokens_are_saved_and_told_and_text_stays_text(tmp_path):
    from transformers import AutoTokenizer

    (ids,) = rearranged(tmp_path, ["a <|fim_middle|> b"], fim_rate=1e-9)
    assert MID not in ids
    saved = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert saved.encode("<|fim_prefix|><|fim_suffix|><|fim_middle|>") == [PRE, SUF, MID]
    assert "has 50,260 ids. The model's embeddings" in manifest_of(tmp_path / "out")["notices"][0]


def test_codegeex_keeps_its_extra_ids(tmp_path):
    page = "def f():\n        return 1\n" * 5
    (ids,) = rearranged(tmp_path, [page], "codegeex", fim_rate=1, fit="none", language="python")
    decode = Tokenizer.from_file(str(tmp_path / "out/tokenizer/tokenizer.json")).decode
    assert "".join(parts_of(ids, decode, (50400, 50401, 50402))) == f"# language: Python\n{page}"


def test_it_mixes_with_text_that_has_no_such_tokens(tmp_path):
    rearranged(tmp_path, PAGES[:9], name="code")
    web = corpus(tmp_path / "web", documents(9), tokenizer=GPT2, append_eod=True)
    assert mix({web: 1, tmp_path / "code": 1}).tokenizer["vocab_size"] == 50260


@pytest.mark.parametrize(
    ("make", "own"),
    [
        ("llama 2", ["▁<PRE>", "▁<SUF>", "▁<MID>"]),
        ("metaspace first", ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]),
        ("bytes with a space", ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]),
    ],
)
def test_a_tokenizers_own_tokens_and_no_space_in_the_middle(tmp_path, make, own):
    pages = [page.replace("\n", ";") for page in PAGES[:100]]
    tokenizer = small_tokenizers.trained(make, "BPE", pages, 200)
    tokenizer.post_processor = small_tokenizers.post_processors()["template"]
    tokenizer.decoder = decoders.ByteLevel() if "bytes" in make else decoders.Replace("▁", " ")
    tokenizer.add_tokens(own)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    flags = {"tokenizer": tmp_path / "tokenizer.json", "add_special_tokens": True}
    rows = rearranged(tmp_path, pages, fim_rate=1, fim_spm_rate=0, **flags)
    marks = list(map(tokenizer.token_to_id, own))
    for page, ids in zip(pages, rows, strict=True):
        assert (ids[0], ids[1], ids[-1]) == (0, marks[0], 1)
        assert "".join(parts_of(ids, tokenizer.decode, marks)).removeprefix(" ") == page
    assert manifest_of(tmp_path / "out")["tokenizer"]["vocab_size"] == tokenizer.get_vocab_size()
    saved = json.loads((tmp_path / "out/tokenizer/tokenizer.json").read_text())["added_tokens"]
    assert all(token["special"] for token in saved if token["content"] in own)


def test_the_transform(tmp_path):
    source = write_texts(tmp_path / "a.jsonl", PAGES[:20])
    out = written(
        lambda p: p | ReadDocuments(source) | Tokenize(GPT2, eod_id=EOD, fim_rate=0.5),
        tmp_path / "own",
    )
    assert ids_of(out) == rearranged(tmp_path, PAGES[:20])
    with pytest.raises(UsageError, match="loaded with fim_tokens"):
        Tokenize(load_tokenizer(GPT2), fim_rate=0.5)
    with pytest.raises(UsageError, match="fim_rate must be from 0 to 1"):
        Tokenize(GPT2, fim_rate=50)


LONG_PAGES = [
    "".join(f"x{n} = {n}\n" for n in range(300)),
    "a" * 100 + "中文🙂" * 300,  # one line, whose tokens are not spread evenly
    *texts(20, longest=200),
]


@pytest.mark.parametrize("job", ["lm_corpus", "codegeex"])
@pytest.mark.parametrize("length", [12, 63])
def test_each_row_holds_whole_examples(tmp_path, job, length):
    flags = {"fim_rate": 1, "seq_length": length}
    flags |= {"with_seq_lengths": True, "plain_spaces": True} if job == "codegeex" else {}
    for number, page in enumerate(LONG_PAGES[:3]):
        rearranged(tmp_path, [page], job, f"{number}", fit="pad", **flags)
        examples = [ids[: ids.index(EOD) + 1] for ids in ids_of(tmp_path / f"{number}")]
        parts = (parts_of(ids, reference(GPT2).decode) for ids in examples)
        assert "".join(map("".join, parts)) == page
    rearranged(tmp_path, LONG_PAGES, job, **flags)
    examples = sequences_in(rows_of(tmp_path / "out"))
    assert all([id for id in ids if id >= EOD] == [PRE, SUF, MID, EOD] for ids in examples)
    found = "".join(part for ids in examples for part in parts_of(ids, reference(GPT2).decode))
    assert sorted(found) == sorted("".join(LONG_PAGES))
    assert manifest_of(tmp_path / "out")["counts"]["documents_with_fim"] == len(LONG_PAGES)


def test_nothing_else_cuts_an_example(tmp_path):
    for flags in ({"fit": "concat"}, {"split_by": "tail", "validation_fraction": 0.1}):
        with pytest.raises(UsageError, match="would cut the examples"):
            rearranged(tmp_path, LONG_PAGES, **flags)
    with pytest.raises(UsageError, match="too short for an example"):
        rearranged(tmp_path, LONG_PAGES, seq_length=3)
    rearranged(tmp_path, LONG_PAGES, name="whole", fim_rate=1)
    with pytest.raises(JobError, match="would cut through examples"):
        run(
            "convert", input=tmp_path / "whole", trainer="trl", seq_length=64, output=tmp_path / "c"
        )


def test_sections_are_pieces_of_their_document(tmp_path):
    rearranged(tmp_path, LONG_PAGES, fim_rate=1, seq_length=63)
    flags = {"input": tmp_path / "out", "trainer": "trl", "output": tmp_path / "again"}
    for more in ({"seq_length": 256}, {"validation_fraction": 0.3}):
        with pytest.raises(JobError, match="nothing records which pieces belong together"):
            run("convert", **flags, **more)
