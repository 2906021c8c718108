"""axolotl trains on the printed settings."""

import pytest

from tests.support.jobs import command
from tests.trainers import fine_tuning
from tests.trainers.fine_tuning import LENGTH, assert_taught, chats, conversations_in, mean_loss

SPLIT = {"validation_fraction": 0.3, "max_length": LENGTH}
# The entries about data are those of its example for Llama 3 with LoRA.
EXAMPLE = {
    "datasets": [{"path": "teknium/GPT4-LLM-Cleaned", "type": "alpaca"}],
    "dataset_prepared_path": "last_run_prepared",
    "val_set_size": 0.1,
    "sequence_len": 2048,
    "sample_packing": True,
    "eval_sample_packing": True,
    "pad_to_sequence_len": True,
    "evals_per_epoch": 4,
    "base_model": "model",
    "attn_implementation": "eager",
    "micro_batch_size": 1,  # it drops a last batch that is not full
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "optimizer": "adamw_torch",
    "learning_rate": 1e-30,  # it takes 0 for none
    "logging_steps": 1,
    "bf16": False,
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("axolotl")


@pytest.fixture(scope="module")
def seen(folder):
    outputs = {
        "chats": chats(folder, "chats", trainer="axolotl", **SPLIT),
        "text": fine_tuning.text(folder, "text", trainer="axolotl", seq_length=LENGTH),
    }
    return fine_tuning.trained(
        "axolotl", outputs, lambda name: EXAMPLE | {"output_dir": f"saved-{name}"}, folder
    )


def assert_most_taught(batches, expected):
    """It packs in a random order, and drops the packs beyond the number that it estimated."""
    found = fine_tuning.sequences_in(batches, expected)
    assert len(found) >= len(expected) / 2
    assert_taught(batches, [one for one in expected if one in found])


def test_its_packs_have_the_loss_of_each_conversation_alone(seen, folder):
    plain = chats(folder, "plain", **SPLIT)
    batches, expected = seen["chats"]["train"], conversations_in(plain)
    assert sum(len(batch["input_ids"]) for batch in batches) < len(expected)
    assert_most_taught(batches, expected)
    first = fine_tuning.sequences_in(batches[:1], expected)
    logged = next(entry["loss"] for entry in seen["chats"]["log"] if "loss" in entry)
    assert logged == pytest.approx(mean_loss(first), rel=1e-4)
    held_out = conversations_in(plain, "validation")
    scored = fine_tuning.sequences_in(seen["chats"]["validation"], held_out)
    assert set(map(str, scored)) == set(map(str, held_out))


def test_text_trains_every_token_and_keeps_documents_apart(seen):
    assert_most_taught(seen["text"]["train"], fine_tuning.pieces_of_text())


def test_it_leaves_the_output_as_it_was(seen, folder):
    command("verify", folder / "chats")  # which fails on a stray file
