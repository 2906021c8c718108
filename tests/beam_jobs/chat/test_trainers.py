"""Each trainer's files, read as its source reads them, give the same tokens to learn from."""

import glob
import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.beam_jobs.chat.test_input import PAIRS
from tests.beam_jobs.chat.test_masks import TWO
from tests.support.chats import chat, chat_tokenizer, random_chat, said, template_ids
from tests.support.jobs import command, run, written
from tests.support.outputs import manifest_of, reasons_by_position, rows_of, shard_paths
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output
from trainshards.errors import JobError
from trainshards.trainers import CHAT_LAYOUTS, check_for_trainer
from transforms import MapRows, ReadShards

LENGTH = 256
CHATS = [random_chat(random.Random(seed)) for seed in range(60)]


def lesson(inputs, targets):
    """What a sequence teaches: the tokens that it sees, up to its last target, and the targets."""
    end = max(place for place, target in enumerate(targets) if target != -100) + 1
    return [int(id) for id in inputs[:end]], [int(id) for id in targets[:end]]


def unshifted(ids, labels):
    return lesson(ids[:-1], labels[1:])


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    rows = rows_of(chat(tmp_path_factory.mktemp("plain"), CHATS))
    return sorted(unshifted(row["input_ids"], row["labels"]) for row in rows)


def checked(output, trainer):
    opened = Output(output, manifest_of(output))
    found = check_for_trainer(trainer, opened)
    assert not [*found.faults, *faults_of(opened, opened.manifest["tokenizer"]["vocab_size"])]
    return found


def faults(output, trainer):
    return " ".join(check_for_trainer(trainer, Output(output, manifest_of(output))).faults)


@pytest.mark.parametrize("fit", ["pack", "none"])
def test_megatron_bridge(tmp_path, lessons, fit):
    output = chat(tmp_path, CHATS, trainer="megatron_bridge", fit=fit, max_length=LENGTH)
    assert f"packed_train_data_path='{output}/train'" in "".join(
        checked(output, "megatron_bridge").settings
    )
    table, found = pq.read_table(output / "train"), []
    assert [str(kind.value_type) for kind in table.schema.types] == ["int64", "int8", "int32"]
    for row in table.to_pylist():
        ids, mask, starts = row["input_ids"], row["loss_mask"], row["seq_start_id"]
        assert len(ids) - len(starts) <= LENGTH
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
            targets = np.where(mask[start : stop - 1], ids[start + 1 : stop], -100)
            found.append(lesson(ids[start : stop - 1], targets))
    assert sorted(found) == lessons


def test_megatron_bridge_gets_small_row_groups(tmp_path):
    output = chat(tmp_path, [TWO] * 1200, trainer="megatron_bridge", fit="none")
    metadata = pq.read_metadata(shard_paths(output)[0])
    assert [metadata.row_group(n).num_rows for n in range(3)] == [500, 500, 200]


def mindspeed_columns(output):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    words = shlex.split(" ".join(checked(output, "mindspeed").settings))
    prefix = words[words.index("--data-path") + 1]
    names = glob.glob(f"{prefix}_packed_*_document*")
    fields = {re.match(f"{prefix}_packed_(.*)_document", name)[1] for name in names}
    columns = {name: IndexedDataset(f"{prefix}_packed_{name}_document") for name in fields}
    assert {column.index.dtype for column in columns.values()} == {np.int32}
    return columns, words


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["pack", "none"])
def test_mindspeed(tmp_path, lessons, fit):
    output = chat(tmp_path, CHATS, trainer="mindspeed", fit=fit, max_length=LENGTH)
    (columns, words), found = mindspeed_columns(output), []
    assert ("--neat-pack" in words) == (fit == "pack") and str(LENGTH) in words
    for row in range(len(columns["input_ids"])):
        ids, mask, labels = (columns[n][row] for n in ("input_ids", "attention_mask", "labels"))
        assert np.count_nonzero(mask) < LENGTH and (fit == "none" or len(ids) == LENGTH)
        targets = np.append(labels[1:], -100)  # the model shifts the whole row
        assert (targets[mask == 0] == -100).all()
        found += [lesson(ids[mask == n], targets[mask == n]) for n in range(1, mask.max() + 1)]
    assert sorted(found) == lessons


@pytest.mark.slow
def test_mindspeed_pairs(tmp_path):
    (expected,) = rows_of(chat(tmp_path, PAIRS[:1]))
    columns, words = mindspeed_columns(chat(tmp_path, PAIRS[:1], trainer="mindspeed"))
    assert {name: column[0].tolist() for name, column in columns.items()} == expected
    assert "--is-pairwise-dataset" in words


def test_mindspeed_keeps_a_place_free(tmp_path):
    length = len(template_ids(TWO))
    output = chat(tmp_path, [TWO, TWO[:2]], trainer="mindspeed", fit="pack", max_length=length)
    assert list(reasons_by_position(output)) == [1]


@pytest.mark.parametrize("fit", ["pack", "pad"])
def test_mindformers(tmp_path, mindspore, lessons, fit):
    output = chat(tmp_path, CHATS, trainer="mindformers", fit=fit, max_length=LENGTH)
    settings, found = "\n".join(checked(output, "mindformers").settings), []
    names = json.loads(re.search("input_columns: (.*)", settings)[1])
    assert names[:4] == ["input_ids", "labels", "loss_mask", "position_ids"]
    assert f"seq_length: {LENGTH}" in settings and "use_legacy: False" in settings
    for row in mindspore.read(shard_paths(output)):
        ids, labels, mask, positions, *ends = (np.array(row[name]) for name in names)
        assert len(ids) == LENGTH and (mask == (labels != -100)).all()
        starts = np.flatnonzero(positions == 0)
        if fit == "pack":
            assert len(ends[0]) == 128 and sorted({0, *ends[0]}) == [*starts, LENGTH]
        for start, stop in zip(starts, [*starts[1:], LENGTH], strict=True):
            assert positions[start:stop].tolist() == list(range(stop - start))
            found += [lesson(ids[start:stop], labels[start:stop])] if mask[start:stop].any() else []
    assert sorted(found) == lessons


def test_mindformers_has_room_for_the_end_of_each_sequence(tmp_path):
    output = chat(
        tmp_path, [said("a", "b")] * 300, trainer="mindformers", fit="pack", max_length=8192
    )
    checked(output, "mindformers")
    assert [len(set(row["actual_seq_len"])) for row in rows_of(output)] == [128, 128, 47]


def test_mindformers_legacy(tmp_path, mindspore, lessons):
    output = chat(tmp_path, CHATS, trainer="mindformers_legacy", max_length=LENGTH)
    settings, found = "\n".join(checked(output, "mindformers_legacy").settings), []
    pad = int(re.search(r"pad_token_id: (\d+)", settings)[1])
    assert f"seq_length: {LENGTH}" in settings
    for row in mindspore.read(shard_paths(output)):
        ids, labels = np.array(row["input_ids"]), np.array(row["labels"])
        assert len(ids) == LENGTH + 1
        found.append(lesson(ids[:-1], np.where(ids[:-1] == pad, -100, labels[1:])))
    assert sorted(found) == lessons
    assert "convert --for mindformers_glm" in faults(output, "mindformers_glm")
    run(
        "convert",
        input=output,
        trainer="mindformers_glm",
        seq_length=LENGTH,
        output=tmp_path / "glm",
    )
    rows = rows_of(tmp_path / "glm")
    assert sorted(lesson(row["input_ids"], row["labels"]) for row in rows) == lessons
    with pytest.raises(JobError, match="the template writes --pad_id"):
        chat(
            tmp_path,
            CHATS,
            trainer="mindformers_legacy",
            max_length=LENGTH,
            pad_id=template_ids(TWO)[-2],
        )


# transformers and MindSpore read through our own loaders, which know the others' rows too.
WITH_OWN_LOADERS = [n for n in CHAT_LAYOUTS if n not in ("verl", "transformers", "mindspore")]


@pytest.mark.parametrize("written_for", WITH_OWN_LOADERS)
def test_no_trainer_accepts_what_it_would_misread(tmp_path, written_for):
    fits = CHAT_LAYOUTS[written_for].fits
    fit = "pack" if "pack" in fits else fits[0]
    output = chat(tmp_path, CHATS, trainer=written_for, fit=fit, max_length=LENGTH)
    trainers = [*WITH_OWN_LOADERS, "verl", "megatron", "pangu", "codegeex", "lora"]
    accepting = {trainer for trainer in trainers if not faults(output, trainer)}
    current = {"mindformers", "mindformers_pynative"}  # they also read GLM's padded rows
    also = dict.fromkeys([*current, "mindformers_glm"], current)
    also["axolotl"] = {"trl"}  # which ignores a mask of ones
    assert accepting == {written_for, *also.get(written_for, ())}


def test_padded_rows_for_no_trainer(tmp_path):
    output = chat(tmp_path, CHATS, fit="pad", max_length=LENGTH, format="parquet,mindrecord")
    assert "The rows are padded" in faults(output, "trl")
    assert "also inside conversations" in faults(output, "mindformers_legacy")


def _rolled(name, by):
    return lambda row: {name: np.roll(row[name], by)}


@pytest.mark.parametrize(
    ("trainer", "records", "change", "words"),
    [
        ("trl", CHATS, _rolled("labels", -1), "as if shifted"),
        ("trl", CHATS, lambda row: {"seq_lengths": [3]}, "does not add up"),
        ("trl", PAIRS, lambda row: {"chosen_labels": row["chosen_input_ids"]}, "another length"),
        ("megatron_bridge", CHATS, _rolled("loss_mask", 1), "it is not shifted"),
        ("megatron_bridge", CHATS, lambda row: {"seq_start_id": [1]}, "does not start with 0"),
        ("megatron_bridge", CHATS, lambda row: {"seq_start_id": [0, 999]}, "does not rise"),
        ("mindspeed", CHATS, _rolled("attention_mask", 1), "does not run 1, 2"),
        ("mindspeed", CHATS, lambda row: {"labels": row["input_ids"]}, "is trained"),
        ("mindformers", CHATS, _rolled("loss_mask", 1), "does not match"),
        ("mindformers", CHATS, _rolled("actual_seq_len", 1), "does not rise"),
    ],
)
def test_verify_finds_a_spoiled_row(tmp_path, trainer, records, change, words):
    fit = "none" if records is PAIRS else "pack"
    source = chat(tmp_path, records, trainer=trainer, fit=fit, max_length=LENGTH)
    spoil = MapRows(lambda row: row | change(row), version=1)
    spoil.needs_format = CHAT_LAYOUTS[trainer].format
    output = written(
        lambda p: p | ReadShards(source) | spoil, tmp_path / "bad", spoil.needs_format.name
    )
    assert words in faults(output, trainer)


def test_a_conversion_has_the_rows_but_not_mindspeeds_names(tmp_path):
    source = chat(tmp_path, CHATS, trainer="mindspeed")
    run("convert", input=source, format="megatron", output=tmp_path / "copy")
    assert rows_of(tmp_path / "copy") == rows_of(source)
    assert "PREFIX_packed_COLUMN_document.bin" in faults(tmp_path / "copy", "mindspeed")


@pytest.mark.parametrize("trainer", ["megatron_bridge", "mindformers", "mindformers_legacy"])
def test_pairs_are_refused_for_a_trainer_without_dpo(tmp_path, trainer):
    with pytest.raises(JobError, match="preference pairs"):
        chat(tmp_path, PAIRS, trainer=trainer, max_length=LENGTH)


@pytest.mark.slow
def test_the_job_and_verify_print_the_same_settings(tmp_path):
    chat(tmp_path, CHATS)
    flags = {"input": tmp_path / "chats.jsonl", "tokenizer": chat_tokenizer(), "for": "mindspeed"}
    made = command("chat", output=tmp_path / "sft", fit="pack", max_length=LENGTH, **flags)
    verified = command("verify", tmp_path / "sft", "--for", "mindspeed")
    one, other = (
        ended.stdout.partition("\nSettings for mindspeed:\n")[2] for ended in (made, verified)
    )
    assert one == other and "--neat-pack" in one
    assert "The chat template:" in made.stderr and " trained (" in made.stdout


@pytest.mark.parametrize("task", [{}, {"task": "kto"}], ids=["dpo", "kto"])
def test_the_manual_has_the_printed_trainer(tmp_path, task):
    printed = "\n".join(checked(chat(tmp_path, PAIRS, trainer="trl", **task), "trl").settings)
    manual = (Path(__file__).parents[3] / "docs/trainers.md").read_text()
    code = printed.partition("\n\n")[2]
    assert re.sub("\n+", "\n", code) in re.sub("\n+", "\n", manual)
