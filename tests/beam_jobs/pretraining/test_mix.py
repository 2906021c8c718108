import json
import random
import tempfile

import numpy as np
import pyarrow.parquet as pq
import pytest

import trainshards
from tests.beam_jobs.test_combinations import run_with_kills
from tests.support.corpora import corpus, documents, sequences_in
from tests.support.jobs import command, run
from tests.support.outputs import contents_of, ids_of, manifest_of, rows_of
from tests.support.tokenizers import GPT2
from trainshards.errors import JobError, UsageError
from trainshards.formats import parquet


@pytest.fixture
def flags(tmp_path):
    fitted = {"seq_length": 63, "tokenizer": GPT2}
    code = corpus(tmp_path / "code", documents(40), format="mindrecord", **fitted)
    web = corpus(tmp_path / "web", documents(400, 1000), num_shards=3, **fitted)
    return {"input": [code, web], "weights": [0.3, 0.7], "output": tmp_path / "out"}


def mixture_for(flags, **options):
    return trainshards.mix(dict(zip(flags["input"], flags["weights"], strict=True)), **options)


@pytest.mark.parametrize("length", [{}, {"rows": 333}])
def test_it_writes_the_rows_of_the_mixture(flags, many_portions, length):
    manifest = run("mix", **flags, **length, seed=3, format="mindrecord,arrow").manifest
    mixture = mixture_for(flags, seed=3, **length)
    expected = [{name: cell.tolist() for name, cell in row.items()} for row in mixture]
    assert rows_of(flags["output"]) == rows_of(flags["output"], "arrow") == expected
    told = [
        (path, own["rows"], own["tokens"], own["rows"] / own["rows_in_source"])
        for path, own in manifest["counts_by_source"].items()
    ]
    assert told == mixture.sources
    assert manifest["tokenizer"] == mixture.tokenizer
    assert trainshards.open(flags["output"]).settings["seq_length"] == 63
    assert not run("mix", **flags, **length, seed=3, format="mindrecord,arrow").is_new
    with pytest.raises(JobError, match=r"--weights was 0.3,0.7, and is now 0.5,0.5"):
        run("mix", **flags | {"weights": "0.5,0.5"}, **length, seed=3, format="mindrecord,arrow")


@pytest.mark.parametrize(("tokens", "error"), [(1, 0), (5000, 0), (2_000_000, 0.002)])
def test_as_many_rows_as_hold_the_tokens(flags, tokens, error):
    run("mix", **flags, tokens=tokens)
    sizes = [sum(row["seq_lengths"]) for row in rows_of(flags["output"])]
    assert sum(sizes[:-1]) < tokens * (1 + error)
    assert sum(sizes) >= tokens * (1 - error)


def test_validation_rows_stay_out_of_train(tmp_path, flags):
    run("mix", **flags, rows=1000, validation_fraction=0.3)
    train, validation = (
        {*map(tuple, ids_of(flags["output"], split=s))} for s in ("train", "validation")
    )
    assert not train & validation

    sources = [
        corpus(tmp_path / f"s{n}", documents(50, n), validation_fraction=0.2) for n in (0, 50)
    ]
    run("mix", input=sources, weights=[1, 9], rows=10, output=tmp_path / "kept")
    assert len(ids_of(tmp_path / "kept")) == 10
    expected = [ids for source in sources for ids in ids_of(source, split="validation")]
    assert ids_of(tmp_path / "kept", split="validation") == expected


def test_a_trainer_of_documents_gets_them_unpacked(flags):
    run("mix", **flags, rows=50, trainer="megatron")
    assert ids_of(flags["output"]) == sequences_in(mixture_for(flags, rows=50))


def test_the_folders_of_splits_as_sources(flags):
    flags["input"] = [folder / "train" for folder in flags["input"]]
    assert run("mix", **flags, rows=9).manifest["tokenizer"]["vocab_size"] == 50257


@pytest.mark.parametrize("length", [{"tokens": 30_000}, {"rows": 500}, {}])
def test_the_weights_are_shares_of_the_tokens(tmp_path, length):
    sources = [
        corpus(tmp_path / f"{n}", [[n] * len(ids) for ids in documents(200, n, longest)])
        for n, longest in enumerate((10, 200, 30))
    ]
    flags = {"input": sources, "weights": [0.5, 0.3, 0.2]}
    run("mix", **flags, **length, output=tmp_path / "out")
    tokens = np.bincount(np.concatenate(ids_of(tmp_path / "out")))
    assert tokens / tokens.sum() == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    run("mix", **flags, rows=100, shares_of="rows", output=tmp_path / "rows")
    assert np.bincount([ids[0] for ids in ids_of(tmp_path / "rows")]).tolist() == [50, 30, 20]


def test_a_book_that_would_upset_the_shares(tmp_path):
    book, web = corpus(tmp_path / "book", [[1] * 9000]), corpus(tmp_path / "web", documents(300))
    flags = {"input": [book, web], "weights": [0.3, 0.7], "output": tmp_path / "out"}
    with pytest.raises(JobError, match=r"would give \S+ of the tokens, and not"):
        run("mix", **flags, tokens=5000)
    with pytest.raises(JobError, match="would give"):
        mixture_for(flags, rows=300)
    book_tokens = run("mix", **flags, tokens=900_000).manifest["counts_by_source"][str(book)]
    assert book_tokens["tokens"] == pytest.approx(270_000, abs=9000)


def test_documents_are_packed_for_a_trainer_that_needs_a_length(tmp_path):
    rows = documents(200), documents(200, 1000)
    sources = [corpus(tmp_path / f"{n}", own, append_eod=True) for n, own in enumerate(rows)]
    flags = {"input": sources, "weights": [1, 1], "rows": 300, "trainer": "trl"}
    with pytest.raises(UsageError, match="so set --seq_length"):
        run("mix", **flags, output=tmp_path / "out")
    run("mix", **flags, seq_length=64, output=tmp_path / "out")
    assert max(map(len, ids_of(tmp_path / "out"))) == 64
    expected = [row["input_ids"].tolist() for row in mixture_for(flags, rows=300)]
    assert sorted(sequences_in(rows_of(tmp_path / "out"))) == sorted(expected)


def test_a_stop_changes_no_byte(flags, many_portions):
    output, more = flags.pop("output"), flags | {"rows": 100, "shuffle": True}
    for stopped in run_with_kills("mix", more, output, random.Random(0)).values():
        run("mix", **more, output=stopped)
        assert contents_of(stopped) == contents_of(output)


def test_wrong_flags(flags):
    for other, message in (
        ({"weights": [1]}, "2 different inputs, and 1 weights"),
        ({"weights": [1, -1]}, "a number from 0 up"),
        ({"rows": 1, "tokens": 1}, "either --rows or --tokens"),
        ({"append": True}, "excludes --append"),
    ):
        with pytest.raises(UsageError, match=message):
            run("mix", **flags | other)
    with pytest.raises(JobError, match="both an input and the output"):
        run("mix", **flags | {"output": flags["input"][0]}, overwrite=True)


@pytest.mark.slow
def test_the_summary_and_describe_tell_tokens_and_repeats(flags):
    summary = command("mix", **flags, rows=200, direct_num_workers=2).stdout
    code, _ = mixture_for(flags, rows=200).sources
    line = f"{code.rows} rows ({code.rows / 200:.1%}), {code.tokens:,} tokens"
    for text in (summary, command("describe", flags["output"]).stdout):
        assert line in text
        assert f"read {code.epochs:.2f} times" in text
    described = json.loads(command("describe", flags["output"], "--json").stdout)
    assert described["counts_by_source"] == manifest_of(flags["output"])["counts_by_source"]


def test_each_row_group_of_parquet_is_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1000)
    monkeypatch.setattr(parquet.reader, "MOST_BYTES", 0)
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 10_000)
    rows = [[n, n + 70_000 * (n % 97 == 0), *[7] * (n % 9)] for n in range(1, 1200)]
    decoded, real = [], parquet.ParquetReader._decoded
    monkeypatch.setattr(
        parquet.ParquetReader, "_decoded", lambda one, n: decoded.append(n) or real(one, n)
    )
    mixed = {}
    for format in ("parquet", "mindrecord"):
        sources = [corpus(tmp_path / f"{format}{n}", rows[n::2], format=format) for n in range(2)]
        flags = {"input": sources, "weights": [1, 2], "format": "megatron"}
        mixed[format] = ids_of(run("mix", **flags, output=tmp_path / format).output)
    assert mixed["parquet"] == mixed["mindrecord"]
    groups = (pq.ParquetFile(path).num_row_groups for path in tmp_path.glob("*/train/*.parquet"))
    assert 20 < len(decoded) == sum(groups)
