"""describe and verify."""

import html.parser
import json
import shutil

import pytest

from beam_jobs.cli.reports.html_page import as_html
from beam_jobs.cli.reports.terminal import as_text
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl, write_lmdb
from tests.support.jobs import command, run
from tests.support.outputs import SHARDED, manifest_of, shard_files
from tests.support.questions import write_squad
from tests.support.tokenizers import BERT, GPT2
from trainshards.audit.description import describe
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output
from trainshards.trainers import check_for_trainer


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    flags = {"seq_length": 7, "format": ",".join(SHARDED), "num_shards": 2}
    run(
        "codegeex",
        input=codegeex_lmdb(folder / "db", token_rows(30, longest=7)),
        output=folder / "out",
        **flags,
    )
    return folder / "out"


@pytest.fixture
def out(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "out")


def faults(folder, vocab_size=None):
    return faults_of(Output(folder, manifest_of(folder)), vocab_size)


def fit(trainer, folder):
    return check_for_trainer(trainer, Output(folder, manifest_of(folder)))


@pytest.mark.parametrize("damage", ["flipped", "cut", "no index", "stray"])
@pytest.mark.parametrize("format", SHARDED)
def test_verify_names_the_damaged_file(out, format, damage):
    assert faults(out) == []
    files = shard_files(out, format)[1]
    path = {"no index": files[-1], "stray": files[0].with_name("stray")}.get(damage, files[0])
    content = files[0].read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) * (damage == "flipped"))
    if damage == "no index":
        path.unlink()
    (fault,) = faults(out)
    assert fault.startswith(str(path.relative_to(out)))


def test_verify_checks_counts_and_widths(out):
    manifest = manifest_of(out)
    manifest["shards"][0]["rows"] += 1
    manifest["counts"]["records_rejected"] = 1
    manifest["lengths"]["input_ids"] = [9, 9]
    found = "\n".join(faults_of(Output(out, manifest), None))
    for part in (
        "31 bin rows",
        "rejects.jsonl has 0 lines",
        "it has 15 rows",
        "wrong width",
    ):
        assert part in found


def test_verify_checks_ids_and_loss_masks(tmp_path):
    database = write_lmdb(tmp_path / "db", {0: ([1, 2], [0, 1]), 1: ([3, 50], [0, 0])})
    run(
        "codegeex",
        input=database,
        output=tmp_path / "out",
        seq_length=2,
        eod_id=0,
        keep_loss_mask=True,
    )
    assert [fault.partition(" has ")[2] for fault in faults(tmp_path / "out", 50)] == [
        "an id of 'input_ids' outside the vocabulary of 50 in 1 rows (first: row 1)",
        "an empty loss mask in 1 rows (first: row 1)",
    ]


def test_virtual_ids_are_no_fault(tmp_path):
    pairs = write_jsonl(tmp_path / "in", [{"context": [1], "completion": [2]}])
    run("finetune", input=pairs, output=tmp_path / "out", max_seq_length=8, prefix_len=2)
    assert faults(tmp_path / "out", 3) == []


def test_each_trainers_rule(out):
    assert f"--data_url {out}/mindrecord/train" in fit("pangu", out).settings
    assert "--seq_length 7" in fit("pangu", out).settings
    assert fit("megatron", out).settings[0].endswith("megatron/train/part-00001-of-00002")
    assert "LoRA reads one" in fit("lora", out).faults[0]
    (out / "mindrecord/train/notes.txt").touch()
    assert "notes.txt is no shard" in fit("pangu", out).faults[0]
    assert fit("mindformers_legacy", out).faults == []


@pytest.mark.slow
def test_the_commands(out, tmp_path):
    assert "--eod-mask-loss" in command("verify", out, "--for", "megatron").stdout
    database, cut = codegeex_lmdb(tmp_path / "db", token_rows(30)), tmp_path / "cut"
    run("codegeex", input=database, output=cut, seq_length=7, format="megatron")
    assert "do not end with an EOD" in command("verify", cut, "--for", "megatron", status=1).stdout
    lengths = json.loads(command("describe", out, json=True).stdout)["splits"]["train"]["lengths"]
    assert sum(entry["rows"] for entry in lengths["input_ids"]["histogram"]) == 30
    shard_files(out, "mindrecord")[0][1].unlink()
    assert "mindrecord.db is missing" in command("verify", out, status=1).stdout
    assert "no finished output" in command("verify", out.parent, status=1).stderr


def described(folder):
    return describe(str(folder), samples=1, rows=100, tokenizer=None)


@pytest.mark.slow
def test_describe_marks_answers_masks_and_padding(tmp_path):
    run(
        "squad",
        input=write_squad(tmp_path / "in.json"),
        output=tmp_path / "a",
        tokenizer=BERT,
        max_unknown_fraction=1,
    )
    text = as_text(described(tmp_path / "a")).plain
    assert "[CLS]‹ what is the ferry called? [SEP]› the ferry⟦ halcyon⟧ left" in text
    pairs = write_jsonl(tmp_path / "pairs", [{"context": "Say hi", "completion": "hi there"}])
    run("finetune", input=pairs, output=tmp_path / "b", tokenizer=GPT2, max_seq_length=9)
    assert "‹Say hi› hi there[padding x 5]" in as_text(described(tmp_path / "b")).plain


@pytest.mark.slow
def test_users_text_stays_text_in_the_report(tmp_path):
    markup = "<script>alert(1)</script><img src=x>&amp;"
    source = write_jsonl(tmp_path / "<i>.jsonl", [{"text": markup}, {"<b>": 1}])
    run("lm_corpus", input=source, output=tmp_path / "<u>", tokenizer=GPT2, max_reject_fraction=0.5)
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(as_html(described(tmp_path / "<u>")))
    assert tags.isdisjoint({"script", "img", "i", "b", "u", "link"})
    assert any(markup in text for text in texts)
