"""TRL's own trainers, with the settings that we print."""

import math
import random

import pytest

from tests.beam_jobs.chat.test_masks import END
from tests.beam_jobs.chat.test_tasks import STEPS
from tests.beam_jobs.chat.test_trainers import checked
from tests.support.chats import chat, chat_tokenizer, random_chat, said
from tests.support.outputs import manifest_of, rows_of
from tests.support.tokenizers import reference

pytestmark = pytest.mark.slow
CHATS = [random_chat(random.Random(seed), 3) for seed in range(12)]


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Runs the printed lines, and gives the names that they define."""
    import datasets
    import transformers
    import trl

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def configure(output):
        own = (
            "use_cpu=True, bf16=False, report_to=[], save_strategy='no', logging_steps=1, "
            "max_steps=4, learning_rate=3e-3, per_device_train_batch_size=16, "
        )
        names = {"datasets": datasets, "transformers": transformers, "trl": trl}
        printed = "\n".join(checked(output, "trl").settings).replace("Config(", f"Config({own}")
        exec(printed.replace("GRPOConfig(", "GRPOConfig(max_completion_length=4, "), names)
        return names

    return configure


def tiny_model(output):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    vocab_size = manifest_of(output)["tokenizer"]["vocab_size"]
    # Large weights, so that attending to a neighbour would show in the loss.
    config = LlamaConfig(
        vocab_size=vocab_size, **sizes, num_attention_heads=2, initializer_range=0.5
    )
    return LlamaForCausalLM(config)


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_packed_loss_is_the_unpacked_at_every_step(tmp_path, configured):
    import trl

    tokenizer = chat_tokenizer("pieces")

    def trained(fit, keeps_boundaries=True):
        flags = {"trainer": "trl", "fit": fit, "max_length": 2048, "tokenizer": tokenizer}
        output = chat(tmp_path, CHATS, output=tmp_path / fit, **flags)
        assert (len(rows_of(output)) < len(CHATS)) == (fit == "pack")
        names = configured(output)
        data = names["data"]["train"]
        data = data if keeps_boundaries else data.remove_columns("seq_lengths")
        model, judge = tiny_model(output), reference(tokenizer)
        return losses_of(
            trl.SFTTrainer(model, names["args"], train_dataset=data, processing_class=judge)
        )

    unpacked = trained("none")
    assert trained("pack") == pytest.approx(unpacked, rel=1e-4)
    assert trained("pack", keeps_boundaries=False) != pytest.approx(unpacked, rel=1e-4)
    assert unpacked[-1] < unpacked[0]


def test_dpo_learns_from_our_ids_as_from_its_own(tmp_path, configured):
    import datasets
    import trl

    tokenizer, other = chat_tokenizer("pieces"), [{"role": "assistant", "content": "No."}]
    chats = [random_chat(random.Random(seed), 3, awkward=False) for seed in range(8)]
    pairs = [{"prompt": one[:-1], "chosen": one[-1:], "rejected": other} for one in chats]
    output = chat(tmp_path, pairs, trainer="trl", tokenizer=tokenizer)
    names = configured(output)

    def trainer(kind, data):
        models = tiny_model(output), tiny_model(output)
        return kind(
            *models, names["args"], train_dataset=data, processing_class=reference(tokenizer)
        )

    ours = trainer(names["IdsDPOTrainer"], names["data"]["train"])
    theirs = trainer(trl.DPOTrainer, datasets.Dataset.from_list(pairs))
    for name in ("prompt_ids", "chosen_ids", "rejected_ids"):
        assert list(ours.train_dataset[name]) == list(theirs.train_dataset[name])
    losses = losses_of(ours)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3) and losses[-1] < losses[0]


def test_dpo_leaves_a_tools_result_out_of_the_loss(tmp_path, configured):
    tokenizer = chat_tokenizer("pieces")
    pairs = [STEPS, {"prompt": "Why?", "chosen": "So.", "rejected": "No."}]
    output = chat(tmp_path, pairs, trainer="trl", tokenizer=tokenizer)
    names, judge = configured(output), reference(tokenizer)
    trainer = names["IdsDPOTrainer"](
        *(tiny_model(output), tiny_model(output), names["args"]),
        train_dataset=names["data"]["train"],
        processing_class=judge,
    )
    batch = next(iter(trainer.get_train_dataloader()))
    sides = zip(batch["input_ids"], batch["completion_mask"].bool(), strict=True)
    assert sorted(judge.decode(ids[mask]).replace(END, "|") for ids, mask in sides) == [
        '<call>add {"a": 1, "b": "é"}</call>|Done.|',
        *("No idea.|", "No.|", "So.|"),
    ]
    losses = losses_of(trainer)
    assert losses[-1] < losses[0]


def test_kto_learns_from_our_ids_as_from_its_own(tmp_path, configured):
    import datasets
    import trl

    tokenizer = chat_tokenizer("pieces")
    chats = [random_chat(random.Random(seed), 3, awkward=False) for seed in range(20)]
    records = [
        {"prompt": one[:-1], "completion": one[-1:], "label": bool(number % 3)}
        for number, one in enumerate(chats)
    ]
    output = chat(tmp_path, records, task="kto", trainer="trl", tokenizer=tokenizer)
    names = configured(output)

    def trainer(kind, data):
        models = tiny_model(output), tiny_model(output)
        return kind(
            *models, names["args"], train_dataset=data, processing_class=reference(tokenizer)
        )

    ours = trainer(names["IdsKTOTrainer"], names["data"]["train"])
    theirs = trainer(trl.KTOTrainer, datasets.Dataset.from_list(records))
    for name in ("prompt_ids", "completion_ids", "KL_completion_ids", "label"):
        assert list(ours.train_dataset[name]) == list(theirs.train_dataset[name])
    losses = losses_of(ours)
    assert losses == pytest.approx(losses_of(theirs), rel=1e-4)
    assert losses[0] == pytest.approx(0.5, abs=1e-3) and min(losses[1:]) < losses[0]


def test_grpo_gives_the_reward_each_prompts_answer_and_kept_fields(tmp_path, configured):
    import trl

    tokenizer = chat_tokenizer("pieces")
    records = [{"id": n, "question": f"{n} and {n}?", "answer": 2 * n} for n in range(8)]
    flags = {"task": "rl", "trainer": "trl", "keep": "id", "template_arguments": '{"note": "!"}'}
    output = chat(tmp_path, records, "noted", tokenizer=tokenizer, **flags)
    names, seen = configured(output), []

    def reward(prompts, completions, answer, id, prompt_length, **_):
        seen.extend(zip(prompts, answer, id, prompt_length, strict=True))
        return [float(len(one[0]["content"])) for one in completions]

    model = tiny_model(output)
    before = model.lm_head.weight.detach().clone()
    trainer = trl.GRPOTrainer(
        model, reward, names["args"], names["data"]["train"], processing_class=names["tokenizer"]
    )
    trainer.train()
    assert len(seen) == 4 * 16 and not before.equal(model.lm_head.weight)
    for prompt, answer, n, length in seen:
        assert (prompt, answer) == (said(f"{n} and {n}?"), f"{2 * n}")
        rendered = names["tokenizer"].apply_chat_template(
            prompt, add_generation_prompt=True, **names["args"].chat_template_kwargs
        )
        assert length == len(rendered["input_ids"])
