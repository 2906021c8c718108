"""codegeex on raw code, and the ways of fitting documents to rows."""

import gzip
import re
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.inputs import codegeex_lmdb, json_lines, padded, token_rows, write_lmdb
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2, reference_ids
from trainshards.errors import UsageError
from trainshards.ops import fit

EOD = 50256


def fitted(tmp_path, documents, width, **flags):
    path = codegeex_lmdb(tmp_path / "db", [np.array(ids) for ids in documents])
    return run(
        "codegeex", input=path, output=tmp_path / "out", seq_length=width - 1, **flags
    ).output


@pytest.mark.parametrize(
    ("method", "rows"),
    [
        ("pad", [[1, 2, 3, 4], [8, 0, 0, 0], [9, 0, 0, 0]]),
        ("window", [[1, 2, 3, 4], [3, 4, 5, 6], [4, 5, 6, 7], [8, 0, 0, 0], [9, 0, 0, 0]]),
        ("concat", [[1, 2, 3, 4], [5, 6, 7, 0], [8, 0, 9, 0]]),
        ("pack", [[1, 2, 3, 4], [5, 6, 7, 0], [8, 0, 9, 0]]),
    ],
)
@pytest.mark.parametrize("piece", [4, 2**20])
def test_each_method(tmp_path, monkeypatch, method, rows, piece):
    monkeypatch.setattr(fit, "_TOKENS_PER_PIECE", piece)
    documents = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 0]]
    out = fitted(tmp_path, documents, 4, fit=method, eod_id=0, sliding_stride=2)
    assert ids_of(out) == rows
    assert manifest_of(out)["counts"]["records_read"] == 3


@pytest.mark.parametrize("seed", range(5))
def test_pack_loses_nothing_and_splits_only_what_cannot_fit(tmp_path, seed):
    documents = [row.tolist() for row in token_rows(300, seed, longest=50, vocabulary=EOD)]
    rows = ids_of(fitted(tmp_path, documents, 32, fit="pack"))
    found = [tuple(run.split()) for row in rows for run in " ".join(map(str, row)).split(str(EOD))]
    pieces = [tuple(map(str, d[i : i + 32])) for d in documents for i in range(0, len(d), 32)]
    assert Counter(filter(None, found)) == Counter(pieces)


def test_the_gpu_trainers_columns(tmp_path):
    path = write_lmdb(tmp_path / "db", {0: ([5, 6, EOD], [0, 1, 1])})
    flags = {"seq_length": 4, "with_labels": True, "keep_loss_mask": True, "format": "megatron"}
    out = run("codegeex", input=path, output=tmp_path / "out", **flags).output
    assert rows_of(out) == [
        {
            "input_ids": [5, 6, EOD, EOD, EOD],
            "attention_mask": [1, 1, 1, 0, 0],
            "labels": [-100, 6, EOD, -100, -100],
        }
    ]
    labels = np.fromfile(out / "train/part-00000-of-00001_labels.bin", np.int32)
    assert labels.tolist() == [-100, 6, EOD, -100, -100]


@pytest.mark.slow
def test_the_summary_names_the_better_choice(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", [[1] * 30, [2]])
    summary = command("codegeex", input=database, output=tmp_path / "out", seq_length=9).stdout
    assert summary.splitlines()[-2:] == [
        "Note: --fit pad cut off 65% of the tokens. --fit pack loses none.",
        "Note: 45% of the output is padding. --fit pack fills the rows.",
    ]


def codegeex_ids(text):
    """Runs of spaces go ten at a time, and one left over stays a space."""
    parts = re.split("( {2,10})", text)
    encoded = reference_ids(GPT2, parts)
    return [i for n, p in enumerate(parts) for i in ([50264 + len(p)] if n % 2 else encoded[n])]


@pytest.mark.slow
def test_source_files_get_a_tag_and_whitespace_tokens(tmp_path):
    code = "".join(f"{' ' * n}x{n}\n" for n in range(24)) + "<|extratoken_12|> <|endoftext|>"
    (tmp_path / "in").mkdir()
    for name in ("a.cpp", "b.py", "c.unknown"):
        (tmp_path / "in" / name).write_text(code)
    out = run("codegeex", input=tmp_path / "in", output=tmp_path / "out", seq_length=199).output
    tags = ["// language: C++\n", "# language: Python\n", ""]
    assert ids_of(out) == [(codegeex_ids(tag + code) + [EOD] * 200)[:200] for tag in tags]
    assert manifest_of(out)["counts"]["untagged"] == 1
    assert manifest_of(out)["tokenizer"]["vocab_size"] == 50400
    with pytest.raises(UsageError, match="no language 'pyton'"):
        run("codegeex", input=tmp_path / "in", output=tmp_path / "o", language="pyton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "tag"), [("python", "# language: Python\n"), ("cpp", "// language: C++\n")]
)
def test_records_get_the_tag_of_the_named_language(tmp_path, language, tag):
    prompts = ["def f(x):\n    return x\n", "int f() {\n\treturn  1;\n}"]
    path = tmp_path / "prompts.jsonl.gz"
    path.write_bytes(gzip.compress(json_lines({"prompt": text} for text in prompts).encode()))
    flags = {"text_field": "prompt", "language": language, "fit": "pad"}
    out = run("codegeex", input=path, output=tmp_path / "out", **flags).output
    assert ids_of(out) == padded([codegeex_ids(tag + text) for text in prompts], 2049)


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_humaneval_gives_codegeex_own_ids(tmp_path, real_data, language):
    path = real_data / f"code/humaneval_{language}.jsonl.gz"
    out = run(
        "codegeex", input=path, output=tmp_path, text_field="prompt", language=language, fit="pad"
    )
    expected = np.load(real_data / f"expected/code.humaneval_{language}.npz")["input_ids"]
    assert ids_of(out.output) == expected.tolist()


@pytest.mark.slow
def test_pack_wastes_under_a_percent_on_real_code(tmp_path):
    pattern = Path(sysconfig.get_path("purelib"), "apache_beam/**/*.py")
    counts = run("codegeex", input=pattern, output=tmp_path, fit="pack").manifest["counts"]
    assert counts["tokens_kept"] == counts["tokens_read"] > 10**6
    assert counts["tokens_padded"] < 0.01 * counts["tokens_kept"]
