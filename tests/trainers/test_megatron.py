"""Megatron-LM's own argument parser and data sets, on the saved settings."""

import re
import subprocess

import pytest

from tests.support.inputs import codegeex_lmdb, token_rows
from tests.support.jobs import command
from tests.support.outputs import contents_of, ids_of
from tests.trainers.running import run_script

EOD, LENGTH = 99, 16
DOCUMENTS = [[*row.tolist(), EOD] for row in token_rows(60, longest=9, vocabulary=EOD)]
# A model, and the flags for data that Megatron-LM's and MindSpeed-LLM's examples come with.
EXAMPLE = {
    "--num-layers": "1",
    "--hidden-size": "16",
    "--num-attention-heads": "1",
    "--micro-batch-size": "1",
    "--max-position-embeddings": "1024",
    "--seq-length": "1024",
    "--tokenizer-type": "NullTokenizer",
    "--vocab-size": str(EOD + 1),
    "--data-path": "/data/my-gpt2_text_document",
    "--split": "949,50,1",
    "--eval-iters": "10",
}


def pasted(settings, follows_edits=True):
    """The example without what the settings say to remove, and then the settings, through bash."""
    told = re.search(r"# Remove (.*)", settings.read_text())[1] if follows_edits else ""
    removed = re.findall(r"--[\w-]+", told)
    script = 'source "$0"; printf "%s\\0" "${DATA_ARGS[@]}"'
    words = subprocess.check_output(["bash", "-c", script, settings], text=True).split("\0")[:-1]
    return [word for pair in EXAMPLE.items() if pair[0] not in removed for word in pair] + words


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    source, lines = codegeex_lmdb(folder / "db", DOCUMENTS), {}
    usual = {"input": source, "eod_id": EOD, "seq_length": LENGTH}
    for name, flags in {
        "documents": {},
        "blend": {"num_shards": 3},
        "split": {"validation_fraction": 0.3},
    }.items():
        command("codegeex", output=folder / name, trainer="megatron", **usual, **flags)
        lines[name] = pasted(folder / name / "settings-for-megatron.sh")
    lines["unedited"] = pasted(folder / "split/settings-for-megatron.sh", follows_edits=False)
    before = contents_of(folder / "split")
    result = run_script("megatron", "megatron_lm.py", {"lines": lines, "samples": 100}, folder)
    assert contents_of(folder / "split") == before
    return folder, result


def steps_in(samples):
    """Each trained token with its target and its position, within documents that a sample opens."""
    for sample in samples:
        start = sample["tokens"].index(EOD) + 1
        columns = (
            sample[name][start:] for name in ("tokens", "labels", "position_ids", "loss_mask")
        )
        for token, label, position, is_trained in zip(*columns, strict=True):
            if is_trained and token != EOD:
                yield token, label, position


def steps_of(documents):
    return {(ids[n], ids[n + 1], n) for ids in documents for n in range(len(ids) - 1)}


@pytest.mark.parametrize("name", ["documents", "blend", "split"])
def test_every_document_reaches_the_model_with_its_own_positions(seen, name):
    folder, result = seen
    train, validation = result[name]
    assert {len(sample["tokens"]) for sample in train} == {LENGTH}
    assert set(steps_in(train)) == steps_of(ids_of(folder / name))
    held_out = ids_of(folder / name, split="validation") if name == "split" else []
    assert set(steps_in(validation)) == steps_of(held_out)


def test_the_flags_to_remove_would_stop_the_trainer(seen):
    assert isinstance(seen[1]["unedited"], str)
