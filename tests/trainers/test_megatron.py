"""Megatron-LM's own argument parser and data sets, on the saved settings."""

import re
import shutil
import subprocess

import pytest

from tests.support.inputs import codegeex_lmdb, token_rows
from tests.support.jobs import command, run
from tests.support.outputs import contents_of, ids_of
from tests.support.tracing import traced
from tests.trainers.running import run_script
from trainshards import JobError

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
    # A blend of the user's own over two outputs, which also holds rows back, with two seeds.
    prefixes = [str(next(folder.glob(f"{name}/train/*.bin")))[:-4] for name in ("blend", "split")]
    own = ["--data-path", "1", prefixes[0], "3", prefixes[1], "--split", "80,20,0"]
    for seed in ("1", "2"):
        cache = ["--data-cache-path", str(folder / "cache"), "--seed", seed]
        lines[f"seed {seed}"] = [*lines["documents"], *own, *cache]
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


def check_step(found, samples):
    """Each sample's text, and the records that it names, must give the tokens that Megatron got."""
    assert len(found["rows"]) == len(samples)
    for row, sample in zip(found["rows"], samples, strict=True):
        tokens, covered = [*sample["tokens"], sample["labels"][-1]], []
        for sequence in row["sequences"]:
            own = tokens[slice(*sequence["span"])]
            assert list(map(int, sequence["text"].split())) == own
            assert DOCUMENTS[sequence["position"]][sequence["offset"] :][: len(own)] == own
            covered += own
        assert covered == tokens


@pytest.mark.parametrize("name", ["documents", "blend", "split"])
def test_trace_finds_the_records_of_each_iteration_and_rank(seen, name):
    folder, result = seen
    for step in range(1, 9):
        found = traced(folder / name, step=step, global_batch_size=12, batch_size=2, world_size=3)
        check_step(found, result[name][0][12 * step - 12 : 12 * step])
        for rank, batches in enumerate(result["batches"]):
            own = [row["sample"] for row in found["rows"] if row["rank"] == rank]
            assert own == [*batches[2 * step - 2], *batches[2 * step - 1]]
    ramped = traced(folder / name, step=9, global_batch_size=8, consumed=44)
    check_step(ramped, result[name][0][36:44])
    with pytest.raises(JobError, match="has only"):
        traced(folder / name, step=900, global_batch_size=8)


def test_trace_follows_a_blend_of_outputs_and_asks_which_training_is_meant(seen):
    folder, result = seen
    step = {"step": 1, "global_batch_size": 100}
    with pytest.raises(JobError, match="2 trainings") as error:
        traced(folder / "blend", indexes=folder / "cache", **step)
    for file, seed in re.findall(r"  (.*): (seed \d)", str(error.value)):
        check_step(traced(folder / "blend", indexes=file, **step), result[seed][0])
    with pytest.raises(JobError, match="no shard of"):
        traced(folder / "documents", indexes=file, **step)


def test_trace_follows_a_moved_output_and_refuses_other_rows_in_its_place(seen, tmp_path):
    folder, result = seen
    indexes = next(folder.glob(".blend-indexes/*"))
    step = {"step": 1, "global_batch_size": 100, "indexes": indexes}
    moved = shutil.move(folder / "blend", tmp_path / "moved")
    try:
        check_step(traced(moved, **step), result["blend"][0])
        flags = {"trainer": "megatron", "num_shards": 3, "shuffle": True}
        run("convert", input=moved, output=folder / "blend", **flags)
        with pytest.raises(JobError, match="built for other rows"):
            traced(folder / "blend", **step)
    finally:
        shutil.rmtree(folder / "blend", ignore_errors=True)
        shutil.move(moved, folder / "blend")
