"""LLaMA-Factory trains on the printed settings."""

import pytest

from tests.support.chats import said
from tests.support.outputs import rows_of
from tests.trainers import fine_tuning
from tests.trainers.fine_tuning import LENGTH, assert_taught, chats, conversations_in, mean_loss

SPLIT = {"validation_fraction": 0.3}
PAIRS = [
    {"prompt": said(f"red {n}"), "chosen": "the sea is " + "wide " * n, "rejected": f"blue {n}"}
    for n in range(1, 5)
]
# The entries about data are those of its examples for LoRA, with their evaluation turned on.
EXAMPLE = {
    "stage": "sft",
    "dataset": "identity,alpaca_en_demo",
    "template": "qwen3_nothink",
    "cutoff_len": 2048,
    "max_samples": 1000,
    "val_size": 0.1,
    "eval_strategy": "epoch",
    "model_name_or_path": "model",
    "do_train": True,
    "finetuning_type": "full",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 64,  # one step, whose logged loss is the mean of all targets
    "num_train_epochs": 1,
    "learning_rate": 0.0,
    "logging_steps": 1,
    "report_to": "none",
    "use_cpu": True,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llamafactory")


@pytest.fixture(scope="module")
def seen(folder):
    own = {"trainer": "llamafactory"}
    outputs = {
        "none": chats(folder, "none", **own, **SPLIT),
        "pack": chats(folder, "pack", **own, **SPLIT, fit="pack", max_length=LENGTH),
        "padded": chats(folder, "padded", **SPLIT, fit="pad", max_length=LENGTH, format="arrow"),
        "text": fine_tuning.text(folder, "text", **own, seq_length=LENGTH),
        "pairs": chats(folder, "pairs", PAIRS, **own),
    }
    return fine_tuning.trained(
        "llamafactory", outputs, lambda name: EXAMPLE | {"output_dir": f"saved-{name}"}, folder
    )


@pytest.fixture(scope="module")
def plain(folder):
    return chats(folder, "plain", **SPLIT, max_length=LENGTH)


@pytest.mark.parametrize("name", ["none", "pack", "padded"])
def test_chats_have_the_loss_of_each_conversation_alone(seen, plain, name):
    expected = conversations_in(plain)
    assert_taught(seen[name]["train"], expected)
    assert seen[name]["log"][0]["loss"] == pytest.approx(mean_loss(expected), rel=1e-4)
    held_out, batches = conversations_in(plain, "validation"), seen[name]["validation"]
    assert_taught(batches[: len(batches) // 2], held_out)  # after the epoch, and at the end


def test_text_trains_every_token_and_keeps_documents_apart(seen):
    expected = fine_tuning.pieces_of_text()
    assert_taught(seen["text"]["train"], expected)
    assert seen["text"]["log"][0]["loss"] == pytest.approx(mean_loss(expected), rel=1e-4)


@pytest.mark.parametrize("name", ["pack", "text"])
def test_the_mask_and_the_positions_have_the_same_boundaries(seen, name):
    """FlashAttention, which needs a GPU, gets only the positions."""
    starts = set()
    for batch in seen[name]["train"]:
        for row in zip(batch["first_seen"], batch["position_ids"], strict=True):
            for place, (first, position) in enumerate(zip(*row, strict=True)):
                assert position == 0 or first == place - position
                starts.add(first)
    assert len(starts) > 1


def test_pairs_score_their_answers(seen, folder):
    rows = rows_of(chats(folder, "plain-pairs", PAIRS))
    for side in ("chosen", "rejected"):
        expected = [(row[f"{side}_input_ids"], row[f"{side}_labels"][1:]) for row in rows]
        score = -fine_tuning.total_loss(expected) / len(rows)
        assert seen["pairs"]["log"][0][f"logps/{side}"] == pytest.approx(score, rel=1e-4)


def test_the_saved_tokenizer_keeps_its_template(seen, folder):
    templates = [
        (folder / one / "chat_template.jinja").read_text() for one in ("saved-pack", "model")
    ]
    assert templates[0] == templates[1]
