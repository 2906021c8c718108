"""`verify --for`: what it refuses, whether its advice works, and what its settings train on."""

import argparse
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import contents_of, ids_of, manifest_of, rows_of
from trainshards.catalog.outputs import Output
from trainshards.trainers import check_for_trainer

EOD = 99
DOCUMENTS = [[*row.tolist(), EOD] for row in token_rows(60, longest=6, vocabulary=EOD)]
TRAINERS = ["pangu", "mindformers", "mindformers_legacy", "megatron", "lora"]


def fit(trainer, folder):
    return check_for_trainer(trainer, Output(folder, manifest_of(folder)))


def config_of(folder, trainer="mindformers"):
    found = fit(trainer, folder)
    assert found.faults == []
    return yaml.safe_load("\n".join(found.settings))


def fitted(folder, masks=None, **flags):
    """The documents as rows of 8 ids. `masks` gives a document's loss mask."""
    if masks:
        write_lmdb(folder / "db", {n: (ids, masks(ids)) for n, ids in enumerate(DOCUMENTS)})
        flags["keep_loss_mask"] = True
    else:
        codegeex_lmdb(folder / "db", DOCUMENTS)
    output = folder / "o: ut"
    run("codegeex", input=folder / "db", output=output, seq_length=7, eod_id=EOD, **flags)
    return output


def converted(folder, rows, format):
    run(
        "convert",
        input=write_jsonl(folder / "in.jsonl", rows),
        output=folder / "out",
        format=format,
    )
    return folder / "out"


def only_the_last(ids):
    return [0] * (len(ids) - 1) + [1]


def followed(advice):
    """Runs the command in the advice, and gives its output."""
    _, job, *words = shlex.split(re.search(r"`(beam-jobs .*?)`", advice)[1])
    flags = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
    run(job, **flags)
    return Path(flags["output"])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_loss_mask_that_would_be_misread_is_a_fault(tmp_path, trainer):
    out = fitted(tmp_path, only_the_last, format="mindrecord,megatron")
    (fault,) = fit(trainer, out).faults
    assert "'loss_mask'" in fault
    assert "--with_labels" in fault


def test_a_mask_in_the_labels_reaches_a_legacy_model(tmp_path):
    out = fitted(tmp_path, only_the_last, with_labels=True, format="mindrecord,megatron")
    assert "--for mindformers_legacy" in fit("mindformers", out).faults[0]
    config = config_of(out, "mindformers_legacy")
    assert config["use_legacy"] is True
    assert config["train_dataset"]["input_columns"] == ["input_ids", "labels"]
    model = config["model"]["model_config"]
    assert model == {"seq_length": 7, "input_sliced_sig": False, "pad_token_id": EOD}
    for row, document in zip(rows_of(out), DOCUMENTS, strict=True):
        pairs = zip(row["input_ids"][:-1], row["labels"][1:], strict=True)
        trained = [[id, label] for id, label in pairs if id != EOD and label != -100]
        assert trained == [document[-2:]]
    assert "finetune_codegeex.py" in fit("megatron", out).edits[0]
    assert "'labels'" in fit("pangu", out).faults[0]


def test_a_mask_of_the_padding_alone_is_left_out(tmp_path):
    out = fitted(tmp_path, lambda ids: [1] * len(ids))
    assert config_of(out, "mindformers_legacy")["train_dataset"]["input_columns"] == ["input_ids"]
    assert ["are padding" in fault for fault in fit("pangu", out).faults] == [True]


@pytest.mark.parametrize("trainer", ["mindformers", "mindformers_glm"])
def test_models_that_do_not_shift_are_sent_to_megatron_files(tmp_path, trainer):
    (fault,) = fit(trainer, fitted(tmp_path, with_labels=True)).faults
    out = followed(fault)
    config = config_of(out, trainer)
    assert config["model"]["model_config"]["input_sliced_sig"] is True
    loader = config["train_dataset"]["data_loader"]
    assert loader["config"].items() >= {"split": "1, 0, 0", "eod": EOD, "pad": -1}.items()
    assert ids_of(out) == DOCUMENTS
    assert loader["sizes"] == [
        (sum(map(len, DOCUMENTS)) - 1) // loader["config"]["seq_length"],
        0,
        0,
    ]
    assert loader["config"]["data_path"] == ["1", f"{out}/train/part-00000-of-00001"]


def test_both_formats_give_settings_for_both_kinds_of_model(tmp_path):
    out = fitted(tmp_path, format="mindrecord,megatron")
    legacy = config_of(out, "mindformers_legacy")
    assert legacy["train_dataset"]["data_loader"]["type"] == "MindDataset"
    loader = config_of(out)["train_dataset"]["data_loader"]
    assert (loader["datasets_type"], loader["sizes"]) == ("GPTDataset", [(60 * 8 - 1) // 7, 0, 0])
    assert loader["config"].items() >= {"seq_length": 7, "pad": -1, "eod_mask_loss": True}.items()


def test_labels_that_are_shifted_already(tmp_path):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [-100, 3, 4]}
        | {"loss_mask": [0, 1, 1], "position_ids": [0, 1, 2]}
    ]
    config = config_of(converted(tmp_path / "a", rows, "mindrecord"))
    assert (config["use_legacy"], config["model"]["model_config"]["seq_length"]) == (False, 3)
    rows = [{"input_ids": [1, 2, 3], "labels": [2, 3, 4], "attention_mask": [1, 1, 1]}]
    out = converted(tmp_path / "b", rows, "mindrecord,megatron")
    assert "also needs: loss_mask, position_ids" in fit("mindformers", out).faults[0]
    assert "shift them again" in fit("megatron", out).faults[0]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2, 3], "start_positions": 1, "end_positions": 2},
        {"input_ids": [1, 2, 3], "labels": [4, 5]},
        {"input_ids": [1, 2, 3], "masked_lm_ids": [4]},
    ],
    ids=["spans", "a text of its own", "masked tokens"],
)
def test_rows_for_another_task_are_a_fault(tmp_path, row):
    out = converted(tmp_path, [row], "mindrecord")
    for trainer in TRAINERS:
        assert "is for another task" in fit(trainer, out).faults[0]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_advised_conversion_passes(tmp_path, trainer):
    out = converted(
        tmp_path, [{"input_ids": [1, 2, n], "source": "web"} for n in range(4)], "jsonl"
    )
    (fault,) = fit(trainer, out).faults
    assert fit(trainer, followed(fault)).faults == []


def test_lora_takes_one_shard_and_no_padding(tmp_path):
    shards, padding = fit("lora", fitted(tmp_path, format="bin", num_shards=2)).faults
    assert "are padding" in padding
    assert fit("lora", followed(shards)).faults == [padding]


def megatrons_samples(out, count, *more_flags):
    """What megatron-core trains on, given the flags that verify prints."""
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    parser = argparse.ArgumentParser()
    for name in ("data-path", "train-data-path", "valid-data-path"):
        parser.add_argument(f"--{name}", nargs="*")
    for name in ("split", "eval-iters", "data-cache-path", "seq-length"):
        parser.add_argument(f"--{name}")
    for name in ("eod-mask-loss", "reset-position-ids", "reset-attention-mask"):
        parser.add_argument(f"--{name}", action="store_true")
    flags = parser.parse_args([*shlex.split("\n".join(fit("megatron", out).settings)), *more_flags])
    by_split = flags.train_data_path, flags.valid_data_path, None
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=int(flags.seq_length),
        blend=get_blend_from_list(flags.data_path),
        blend_per_split=list(map(get_blend_from_list, by_split)),
        split=flags.split,
        path_to_cache=flags.data_cache_path,
        tokenizer=SimpleNamespace(eod=EOD, vocab_size=EOD + 1, unique_identifiers={}),
        reset_position_ids=flags.reset_position_ids,
        reset_attention_mask=flags.reset_attention_mask,
        eod_mask_loss=flags.eod_mask_loss,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [count, 0, 0], lambda: True, config)
    train, _, _ = builder.build()
    return [train[number] for number in range(count)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", [{}, {"num_shards": 3}, {"validation_fraction": 0.2}], ids=str)
def test_megatron_trains_on_every_document_and_no_padding(tmp_path, monkeypatch, flags):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # a blend asks, even alone
    out = fitted(tmp_path, format="megatron", **flags)
    before = contents_of(out)
    trained = {
        (id, label)
        for sample in megatrons_samples(out, 300)  # several epochs
        for id, label, counts in zip(
            *(sample[name].tolist() for name in ("tokens", "labels", "loss_mask")), strict=True
        )
        if counts
    }
    rows = ids_of(out)
    assert trained == {(row[n], row[n + 1]) for row in rows for n in range(7) if row[n] != EOD}
    assert contents_of(out) == before


@pytest.mark.parametrize("trainer", ["megatron", "mindformers", "nanogpt", "llmc", "lora"])
@pytest.mark.parametrize("eod", [{}, {"eod_id": EOD}], ids=str)
def test_documents_without_a_boundary_are_a_fault(tmp_path, trainer, eod):
    def faults(name, rows):
        source = write_jsonl(tmp_path / f"{name}.jsonl", [{"tokens": row} for row in rows])
        run("lm_corpus", input=source, output=tmp_path / name, trainer=trainer, **flags)
        return fit(trainer, tmp_path / name).faults

    flags = {"append_eod": "false", **eod}
    assert faults("ended", DOCUMENTS) == []
    assert faults("started", [[EOD, *row[:-1]] for row in DOCUMENTS]) == []
    assert faults("alone", [[1, 2]]) == []
    (fault,) = faults("one is open", [*DOCUMENTS, [100, 101], *DOCUMENTS])
    assert "1 of 121 do not end with an EOD" in fault


def test_rows_that_cut_documents_suit_only_a_trainer_that_keeps_their_order(tmp_path):
    out = fitted(tmp_path, fit="concat", format="megatron,llmc,mindrecord")
    assert "would run into unrelated text" in fit("megatron", out).faults[0]
    assert not [fault for fault in fit("llmc", out).faults if "unrelated" in fault]
    assert "would run into unrelated text" in fit("mindformers", out).faults[0]
    assert fit("mindformers_legacy", out).faults == []
    # An earlier release would shuffle such rows in a conversion, and recorded that like this.
    manifest = manifest_of(out)
    origin = {"job": manifest["job"], "settings": manifest["settings"]}
    manifest["settings"] = {"shuffle": True, "converted_from": origin}
    faults = check_for_trainer("llmc", Output(out, manifest)).faults
    assert "would run into unrelated text" in faults[-1]


def test_a_mask_that_was_not_shifted_with_its_labels_is_a_fault(tmp_path):
    row = {"input_ids": [1, 2, 3], "labels": [-100, 3, 4], "position_ids": [0, 1, 2]}
    out = converted(tmp_path, [row | {"loss_mask": [0, 0, 1]}], "mindrecord")
    assert "does not match the labels" in fit("mindformers", out).faults[0]


def test_padding_from_elsewhere_is_told_by_the_attention_mask(tmp_path):
    out = converted(tmp_path, [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}], "mindrecord")
    assert "padded with 0" in fit("pangu", out).faults[0]
    assert config_of(out, "mindformers_legacy")["model"]["model_config"]["pad_token_id"] == 0
