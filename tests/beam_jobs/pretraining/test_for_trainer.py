"""The printed settings are run as they stand, where the trainer's reader can be had."""

import glob
import importlib
import json
import shlex

import numpy as np
import pytest

import trainshards
from beam_jobs.__main__ import JOBS
from beam_jobs.invocation import parser_for
from tests.support.corpora import EOD, corpus, documents, texts, write_ids, write_texts
from tests.support.every_job import flags_for
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of, rows_of, shard_paths
from tests.support.tokenizers import GPT2, reference_ids
from tests.trainshards.audit.test_trainers import megatrons_samples
from trainshards.catalog.outputs import Output
from trainshards.core.errors import DamagedFileError, JobError, UsageError
from trainshards.loaders.corpus import Corpus
from trainshards.trainers import advice_for, check_for_trainer, needs_for

DOCUMENTS = documents(120)
STREAM = [id for ids in DOCUMENTS for id in (*ids, EOD)]


def trainers_of(job):
    parser = parser_for(job, importlib.import_module(f"beam_jobs.{job}").Options)
    flag = parser._option_string_actions.get("--for")
    return flag.choices if flag else ()


def settings_for(trainer, out):
    found = advice_for(trainer, Output(out, manifest_of(out)))
    assert not found.faults
    return "\n".join(found.settings)


def made_for(trainer, tmp_path, rows=DOCUMENTS, **flags):
    source = write_ids(tmp_path / "in.jsonl", rows)
    run("lm_corpus", input=source, output=tmp_path / "out", trainer=trainer, eod_id=EOD, **flags)
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("job", "trainer"),
    [
        (job, one)
        for job in JOBS
        if job != "chat"
        for one in trainers_of(job)
        if one in needs_for("documents")
    ],
)
def test_each_job_writes_what_each_of_its_trainers_reads(tmp_path, job, trainer):
    if job in ("convert", "mix"):
        fitted = {"seq_length": 11} if job == "convert" else {"weights": 1}
        fitted |= {"seq_length": 11} if needs_for("documents")[trainer].trains_on_padding else {}
        flags = {"input": corpus(tmp_path / "in", DOCUMENTS, seq_length=15), **fitted}
    else:
        flags = flags_for(job, tmp_path / "in")
    run(job, **flags, trainer=trainer, output=tmp_path / "out")
    found = check_for_trainer(trainer, Output(tmp_path / "out", manifest_of(tmp_path / "out")))
    assert found.faults == []
    assert not [warning for warning in found.warnings if "padd" in warning]
    assert str(tmp_path / "out") in settings_for(trainer, tmp_path / "out")


def test_tiny_shakespeare_for_nanogpt(tmp_path, real_data):
    assert tokens_for_nanogpt(real_data / "text/tinyshakespeare.txt", tmp_path / "out") == 338_025


@pytest.mark.slow
def test_one_text_file_for_nanogpt(tmp_path):
    (tmp_path / "play.txt").write_text("Queen:\nThe tide is late.\n" * 25)
    # Queen, :, \n, The, tide, is, late, . and \n
    assert tokens_for_nanogpt(tmp_path / "play.txt", tmp_path / "out") == 9 * 25


def tokens_for_nanogpt(source, out):
    """Counts them, after checking that the last tenth is for validation."""
    flags = {"tokenizer": GPT2, "validation_fraction": 0.1, "split_by": "tail", "for": "nanogpt"}
    flags["append_eod"] = "false"
    printed = command("lm_corpus", input=source, output=out, **flags).stdout
    config = {}
    exec(printed.partition("Settings for nanogpt:")[2], config)
    train, val = (
        np.memmap(f"{config['dataset']}/{name}.bin", np.uint16, "r") for name in ("train", "val")
    )
    (expected,) = reference_ids(GPT2, [source.read_text()])
    assert len(train) == int(len(expected) * 0.9)
    assert [*train.tolist(), *val.tolist()] == expected
    return len(train) + len(val)


def test_nanogpt_gets_one_file_and_refuses_larger_ids(tmp_path):
    out = made_for("nanogpt", tmp_path, append_eod=True, num_shards=4, format="nanogpt,parquet")
    assert np.fromfile(out / "nanogpt/train.bin", np.uint16).tolist() == STREAM
    assert settings_for("nanogpt", out) == f"dataset = '{out}/nanogpt'"
    assert Corpus(out).tokens.tolist() == STREAM
    with pytest.raises(JobError, match=r"nanogpt holds uint16 here.* to 65,536"):
        made_for("nanogpt", tmp_path / "large", [[65_535], [65_536]])


def read_as_llmc_does(pattern):
    for path in sorted(glob.glob(pattern)):
        magic, version, count, *rest = np.fromfile(path, np.int32, 256).tolist()
        kind = {(20240520, 1): np.uint16, (20240801, 7): np.uint32}[magic, version]
        tokens = np.fromfile(path, kind, offset=1024)
        assert (len(tokens), set(rest)) == (count, {0})
        yield tokens


@pytest.mark.parametrize(("largest", "kind"), [(65_535, np.uint16), (65_536, np.uint32)])
def test_llmc(tmp_path, largest, kind):
    out = made_for("llmc", tmp_path, [*DOCUMENTS, [largest]], append_eod=True, num_shards=3)
    flag, pattern, *others = shlex.split(settings_for("llmc", out))
    assert others == ["--overfit_single_batch", "0"]
    shards = list(read_as_llmc_does(pattern))
    assert (flag, [shard.dtype for shard in shards]) == ("--input_bin", [kind] * 3)
    assert np.concatenate(shards).tolist() == [*STREAM, largest, EOD]


@pytest.mark.slow
def test_llmc_goes_by_the_vocabulary_and_by_earlier_parts(tmp_path):
    out = made_for("llmc", tmp_path, [[1]], tokenizer="FacebookAI/xlm-roberta-base")
    assert next(read_as_llmc_does(f"{out}/train/*.bin")).dtype == np.uint32
    flags = {
        "input": tmp_path / "in",
        "output": tmp_path / "parts",
        "format": "llmc",
        "append": True,
    }
    for name, id in (("a", 70_000), ("b", 1)):
        write_ids(tmp_path / f"in/{name}.jsonl", [[id]])
        run("lm_corpus", **flags)
    assert [s.dtype for s in read_as_llmc_does(f"{tmp_path}/parts/train/*.bin")] == [np.uint32] * 2


def test_their_own_files_are_read(tmp_path):
    tokens = np.arange(2**20 + 10) % 50_000
    (tmp_path / "nano").mkdir()
    (tmp_path / "nano/prepare.py").write_text("import os\n")
    tokens.astype(np.uint16).tofile(tmp_path / "nano/train.bin")
    tokens[:50].astype(np.uint16).tofile(tmp_path / "nano/val.bin")
    assert trainshards.open(tmp_path / "nano", "validation")[0]["input_ids"].tolist() == list(
        range(50)
    )
    run("convert", input=tmp_path / "nano", trainer="llmc", output=tmp_path / "out")
    assert np.array_equal(*read_as_llmc_does(f"{tmp_path}/out/train/*.bin"), tokens)
    assert ids_of(tmp_path / "out", split="validation") == [list(range(50))]

    content = shard_paths(tmp_path / "out")[0].read_bytes()
    (tmp_path / "fineweb_000001.bin").write_bytes(content)
    assert np.array_equal(Corpus(tmp_path / "fineweb_000001.bin").tokens, tokens)
    (tmp_path / "cut.bin").write_bytes(content[:-2])
    with pytest.raises(DamagedFileError, match="and its header describes"):
        trainshards.open(tmp_path / "cut.bin")
    tokens.astype(np.int64).tofile(tmp_path / "train.bin")  # LoRA's, without its .info
    with pytest.raises(JobError, match=r"neither Megatron's .idx nor LoRA's .info"):
        trainshards.open(tmp_path / "train.bin")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_megatron_trains_on_every_token_of_every_part(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)
    flags = {"trainer": "megatron", "eod_id": EOD, "seq_length": 16, "append": True}
    for name, rows in (("a", DOCUMENTS[:90]), ("b", DOCUMENTS[90:])):
        write_ids(tmp_path / f"in/{name}.jsonl", rows)
        run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out", **flags)
    _, first, _, second, _ = shlex.split(settings_for("megatron", tmp_path / "out"))[:5]
    share = sum(len(ids) + 1 for ids in DOCUMENTS[:90]) / len(STREAM)
    assert (float(first), float(second)) == pytest.approx((share, 1 - share), abs=1e-6)
    samples = megatrons_samples(tmp_path / "out", 3 * len(STREAM) // 16)
    assert {id for sample in samples for id in sample["tokens"].tolist()} == set(STREAM)


def test_codegeex_gives_megatron_documents_and_its_fork_rows(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", DOCUMENTS)
    flags = {"input": database, "trainer": "megatron", "seq_length": 7}
    run("codegeex", **flags, output=tmp_path / "a")
    assert ids_of(tmp_path / "a") == [[*ids, EOD] for ids in DOCUMENTS]
    run("codegeex", **flags, with_labels=True, output=tmp_path / "b")
    assert [len(cell) for cell in rows_of(tmp_path / "b")[0].values()] == [8, 8, 8]


@pytest.mark.slow
def test_datasets_opens_the_arrow_folder(tmp_path):
    import datasets

    records = [{"text": f"é{n}", "ids": [n, 2**40], "w": [0.5], "n": n} for n in range(50)]
    flags = {"input": write_jsonl(tmp_path / "a.jsonl", records), "output": tmp_path / "out"}
    run("convert", **flags, format="arrow", num_shards=3, validation_fraction=0.2)
    both = datasets.load_from_disk(tmp_path / "out")
    assert {name: rows.to_list() for name, rows in both.items()} == {
        split: rows_of(tmp_path / "out", split=split) for split in ("train", "validation")
    }
    assert sorted([*both["train"], *both["validation"]], key=lambda row: row["n"]) == records
    train = datasets.load_from_disk(tmp_path / "out/train")
    assert train.features["ids"].feature.dtype == "int64"
    assert train.map(lambda row: {"m": row["n"]})["m"] == train["n"]
    # `map` has left a cache in the folder.
    run("convert", input=tmp_path / "out", format="jsonl", output=tmp_path / "back")
    assert rows_of(tmp_path / "back") == train.to_list()
    run("lm_corpus", input=tmp_path / "out/train", tokenizer=GPT2, output=tmp_path / "ids")
    assert ids_of(tmp_path / "ids") == [[*ids, EOD] for ids in reference_ids(GPT2, train["text"])]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["transformers", "trl"])
def test_a_step_of_training_with_the_printed_lines(tmp_path, trainer):
    import datasets
    import transformers
    import trl

    source, out = write_texts(tmp_path / "web.jsonl", texts(20)), tmp_path / "out"
    run("lm_corpus", input=source, tokenizer=GPT2, seq_length=32, trainer=trainer, output=out)
    assert manifest_of(out)["lengths"]["input_ids"][1] == 32
    small = f"output_dir={str(tmp_path / 'model')!r}, use_cpu=True, max_steps=1, bf16=False, "
    lines = (
        settings_for(trainer, out)
        .replace("Arguments(", f"Arguments({small}")
        .replace("Config(", f"Config({small}")
    )
    names = {"datasets": datasets, "transformers": transformers, "trl": trl}
    model = names["model"] = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_positions=32, n_embd=8, n_layer=1, n_head=1)
    )
    exec(lines.replace('"parquet",', f'"parquet", cache_dir={str(tmp_path / "cache")!r},'), names)
    if trainer == "trl":
        tokenizer = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
        made = trl.SFTTrainer(
            model, names["args"], train_dataset=names["data"]["train"], processing_class=tokenizer
        )
    else:
        made = transformers.Trainer(
            model, names["args"], names["data_collator"], names["train_dataset"]
        )
    batch = next(iter(made.get_train_dataloader()))
    assert (batch["position_ids"] == 0).sum() > 8  # more sequences than rows
    assert made.train().training_loss == pytest.approx(np.log(50257), rel=0.02)


@pytest.mark.slow
def test_mindspores_lines(tmp_path, mindspore):
    out = made_for("mindspore", tmp_path, seq_length=15, validation_fraction=0.2, num_shards=2)
    ending = f"\nopen({str(tmp_path / 'n')!r}, 'w').write(str([*map(len, data.values())]))"
    mindspore.call(exec, settings_for("mindspore", out) + ending, {})
    assert json.loads((tmp_path / "n").read_text()) == [
        s["rows"] for s in manifest_of(out)["splits"].values()
    ]


def test_flags_that_contradict_the_trainer(tmp_path):
    for trainer, flags, message in (
        ("megatron", {"format": "bin"}, "megatron reads megatron, so --format must include it"),
        ("lora", {"num_shards": 2}, "reads only one shard"),
        ("pangu", {"fit": "none"}, "needs rows of one length"),
    ):
        with pytest.raises(UsageError, match=message):
            made_for(trainer, tmp_path, **flags)
    with pytest.raises(UsageError, match="give --format, or a trainer"):
        run("convert", input=tmp_path)


@pytest.mark.slow
def test_rows_that_the_trainer_cannot_read_fail_the_command(tmp_path):
    source = corpus(tmp_path / "in", DOCUMENTS)
    ended = command("convert", "--for", "pangu", input=source, output=tmp_path / "out", status=1)
    assert "is written, and pangu cannot read it" in ended.stderr
