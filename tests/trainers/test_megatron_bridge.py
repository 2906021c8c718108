"""Megatron-Bridge's own builder and collator, on a recipe's data set with the printed settings."""

import itertools

import pytest

from tests.support.chats import chat_tokenizer, said
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import contents_of, manifest_of, rows_of
from tests.trainers.running import printed_settings, run_script

CHATS = [
    {"messages": said(f"Why {n}?", "Because" + " so" * (n % 7), *["More?", "No."] * (n % 2))}
    for n in range(40)
]
LAYOUTS = {"packed": {}, "unpacked": {"fit": "none"}, "in multiples": {"pad_multiple": 8}}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    usual = {"input": write_jsonl(folder / "in.jsonl", CHATS), "tokenizer": chat_tokenizer()}
    usual |= {"max_length": 256, "validation_fraction": 0.3}
    run("chat", output=folder / "plain", **usual)
    for name, flags in LAYOUTS.items():
        run("chat", output=folder / name, trainer="megatron_bridge", **usual, **flags)
    request = {
        "settings": {name: printed_settings("megatron_bridge", folder / name) for name in LAYOUTS},
        "eos_id": manifest_of(folder / "plain")["tokenizer"]["ids"]["eos"],
    }
    before = contents_of(folder / "packed")
    result = run_script("megatron", "megatron_bridge.py", request, folder)
    assert contents_of(folder / "packed") == before
    return folder / "plain", result


def sequences_in(batch):
    """The tokens and the targets between the boundaries that the attention gets."""
    bounds = batch.get("cu_seqlens_q_padded", batch["cu_seqlens_q"])
    lengths = [stop - start for start, stop in itertools.pairwise(batch["cu_seqlens_q"])]
    for start, length in zip(bounds, lengths, strict=False):
        span = slice(start, start + length)
        if any(mask := batch["loss_mask"][span]):
            assert batch["position_ids"][span] == list(range(length))
            targets = [id if m else -100 for id, m in zip(batch["labels"][span], mask, strict=True)]
            yield trimmed(batch["tokens"][span], targets)


def trimmed(tokens, targets):
    """What follows the last target cannot change the loss."""
    stop = 1 + max(place for place, id in enumerate(targets) if id != -100)
    return tokens[:stop], targets[:stop]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_conversation_reaches_the_model_alone_with_its_answers_as_targets(seen, layout):
    plain, result = seen
    for split, batches in zip(("train", "validation"), result[layout], strict=True):
        rows = rows_of(plain, split=split)
        expected = [trimmed(row["input_ids"], row["labels"][1:]) for row in rows]
        assert sorted(one for batch in batches for one in sequences_in(batch)) == sorted(expected)
        assert (len(batches) < len(rows)) == (layout != "unpacked")
        trained = sum(id != -100 for _, targets in expected for id in targets)
        assert sum(sum(batch["loss_mask"]) for batch in batches) == trained


def test_context_parallelism_can_divide_each_sequence(seen):
    bounds = [batch["cu_seqlens_q_padded"] for batch in seen[1]["in multiples"][0]]
    assert {bound % 8 for row in bounds for bound in row} == {0}
