"""MindFormers, with the printed settings pasted into the examples that its wheel ships."""

import itertools

import numpy as np
import pytest

from tests.support.chats import chat, said
from tests.support.inputs import codegeex_lmdb
from tests.support.jobs import run
from tests.support.outputs import rows_of
from tests.trainers.running import printed_settings, run_script

LENGTH, EOD = 96, 999
WORDS = 50_400  # enough for the chats' tokenizer
CHATS = [said("Say a word. " * (1 + n % 3), f"word {n} " * (1 + n % 4)) for n in range(10)]
CHATS += [said("One?", "1", "Two?", "2"), said("Three?", "3", "Four?", "4")]
# No id but the EOD comes twice, so each tells which must follow it.
DOCUMENTS = [[*range(30 * n + 1, 30 * n + 6 + n * 7 % 24), EOD] for n in range(32)]
NEXT = {one: after for row in DOCUMENTS for one, after in itertools.pairwise(row)}

FINETUNE, PRETRAIN = "qwen3/finetune_qwen3.yaml", "qwen3/pretrain_qwen3_32b_4k.yaml"
TEMPLATE = "general/llm_finetune_dense_template.yaml"  # its strategy has five entries
MODE_1, GLM = "deepseek3/pretrain_deepseek3_1b_8p_pynative.yaml", "glm4/finetune_glm4_9b.yaml"
TINY = {
    "num_layers": 1,
    "hidden_size": 16,
    "offset": 0,
    "compute_dtype": "float32",
    "use_flash_attention": False,
}
TINY_GLM = TINY | {"ffn_hidden_size": 32, "kv_channels": 8}
TINY_GLM |= {"num_attention_heads": 2}
# The wheel has no example for Llama, so GLM's gets another model.
TINY_LLAMA = TINY | {"type": "LlamaConfig", "num_heads": 2, "multiple_of": 8}
TINY_LLAMA |= {"softmax_compute_type": "float32", "qkv_concat": False}


def tiny(model, words):
    if model == "glm":
        return {"model_config": TINY_GLM | {"padded_vocab_size": words}}
    return {
        "model_config": TINY_LLAMA | {"vocab_size": words},
        "arch": {"type": "LlamaForCausalLM"},
    }


def lesson(inputs, targets):
    """The tokens that a sequence shows, up to its last target, and those targets."""
    end = max(place for place, target in enumerate(targets) if target != -100) + 1
    return inputs[:end], targets[:end]


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    rows = rows_of(chat(tmp_path_factory.mktemp("plain"), CHATS))
    assert len(rows) == len(CHATS)
    return sorted(lesson(list(row["input_ids"][:-1]), list(row["labels"][1:])) for row in rows)


@pytest.fixture(scope="module")
def results(tmp_path_factory, lessons):
    """All cases run in one process, since MindFormers is slow to import."""
    folder = tmp_path_factory.mktemp("mindformers")
    codegeex_lmdb(folder / "db", DOCUMENTS)

    def chats(trainer, fit="pad"):
        output = folder / f"{trainer}-{fit}"
        chat(folder, CHATS, trainer=trainer, fit=fit, max_length=LENGTH, output=output)
        return printed_settings(trainer, output)

    def text(trainer, reader=None, **flags):
        output = folder / "-".join([trainer, *map(str, [reader, *flags.values()])])
        flags |= {"seq_length": 32, "eod_id": EOD, "num_shards": 2}
        run("codegeex", input=folder / "db", output=output, trainer=trainer, **flags)
        return printed_settings(reader or trainer, output)

    def case(way, example, settings, before, lessons=()):
        pasted = {"example": example, "before": before, "settings": settings}
        return pasted | {"way": way, "lessons": lessons}

    def current(example, settings):
        steps = {"batch_size": 2, "gradient_accumulation_steps": 1}
        return case("current", example, settings, {"runner_config": steps})

    def mode_1(settings):
        before = {"training": {"local_batch_size": 2, "global_batch_size": 2}}
        return case(
            "mode_1", MODE_1, settings, before | {"train_dataset": {"drop_remainder": False}}
        )

    def legacy(model, settings, lessons=(), words=EOD + 1):
        before = {"model": tiny(model, words), "runner_config": {"batch_size": 2}}
        return case("legacy", GLM, settings, before, lessons)

    padded, legacy_chats = chats("mindformers"), chats("mindformers_legacy")
    legacy_text = text("mindformers_legacy", fit="pad")
    documents = [lesson(row[:-1], row[1:]) for row in DOCUMENTS]
    cases = {
        "text": current(PRETRAIN, text("mindformers", eod_reset=0)),
        "text apart": current(PRETRAIN, text("mindformers", eod_reset=1)),
        "padded": current(FINETUNE, padded),
        "padded in the template": current(TEMPLATE, padded),
        "packed": current(FINETUNE, chats("mindformers", "pack")),
        "mode 1 text": mode_1(text("mindformers_pynative", eod_reset=0)),
        "mode 1 text apart": mode_1(text("mindformers_pynative", eod_reset=1)),
        "mode 1 padded": mode_1(chats("mindformers_pynative")),
        "mode 1 packed": mode_1(chats("mindformers_pynative", "pack")),
        "llama chats": legacy("llama", legacy_chats, lessons, WORDS),
        "llama rows": legacy("llama", legacy_text, documents),
        "llama text": legacy("llama", text("mindformers", "mindformers_legacy", eod_reset=0)),
        "glm chats": legacy("glm", chats("mindformers_glm"), lessons, WORDS),
        "glm text": legacy("glm", text("mindformers_glm", eod_reset=0)),
        "glm text apart": legacy("glm", text("mindformers_glm", eod_reset=1)),
        "glm on llama's chats": legacy("glm", legacy_chats, words=WORDS),
        "glm on llama's rows": legacy("glm", legacy_text),
    }
    return run_script("mindformers", "run_mindformers.py", cases, folder)


def flat(batch, name):
    return np.ravel(batch[name]).tolist()


def targets_in(batch):
    return np.where(flat(batch, "loss_mask"), flat(batch, "labels"), -100).tolist()


def lessons_in(batches):
    """A batch is one run of tokens, which `actual_seq_len` divides, or else its rows do."""
    found = []
    for batch in batches:
        ids, targets, width = flat(batch, "input_ids"), targets_in(batch), len(batch["labels"][0])
        ends = range(width, len(ids) + 1, width)
        if "actual_seq_len" in batch:
            ends = flat(batch, "actual_seq_len")
            assert ends == sorted(ends) and ends[-1] == len(ids)
        for start, end in itertools.pairwise([0, *ends]):
            if set(targets[start:end]) - {-100}:
                found.append(lesson(ids[start:end], targets[start:end]))
                if "position_ids" in batch:
                    positions = flat(batch, "position_ids")[start:][: len(found[-1][0])]
                    assert positions == list(range(len(positions)))
    return sorted(found)


@pytest.mark.parametrize(
    "name", ["padded", "padded in the template", "packed", "mode 1 padded", "mode 1 packed"]
)
def test_each_conversation_reaches_a_current_model_alone(results, lessons, name):
    result = results[name]
    assert lessons_in(result["batches"]) == lessons
    assert result["seq_length"] == len(result["batches"][0]["input_ids"][0]) == LENGTH
    assert result["reads_ends"] == ("packed" in name)
    rows = sum(len(batch["input_ids"]) for batch in result["batches"])
    assert (2 < rows < len(CHATS)) == ("packed" in name)


@pytest.mark.parametrize(
    "name",
    [f"{way}text{how}" for way in ("", "mode 1 ", "glm ") for how in ("", " apart")]
    + ["llama text"],
)
def test_each_token_of_a_text_is_trained_to_predict_the_next(results, name):
    seen = set()
    for batch in results[name]["batches"]:
        assert len(batch["input_ids"][0]) == 32
        for id, target in zip(flat(batch, "input_ids"), targets_in(batch), strict=True):
            assert id == EOD or target == NEXT[id]
            seen.add(id)
    assert len(seen) > 0.75 * len(NEXT)  # each shard's end, and a last odd sample, are left over


@pytest.mark.parametrize("name", ["text apart", "mode 1 text apart", "glm text apart"])
def test_documents_are_kept_apart(results, name):
    for batch in results[name]["batches"]:
        for ids, (is_hidden,) in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            document = np.cumsum([0, *np.equal(ids[:-1], EOD)])
            is_seen = np.tril(document[:, np.newaxis] == document)
            assert np.array_equal(is_hidden, ~is_seen)


@pytest.mark.parametrize("name", ["llama chats", "glm chats", "llama rows"])
def test_a_legacy_model_has_the_loss_of_each_sequence_alone(results, lessons, name):
    result = results[name]
    documents = [lesson(row[:-1], row[1:]) for row in DOCUMENTS]
    assert lessons_in(result["batches"]) == (lessons if "chats" in name else documents)
    counts = [sum(flat(batch, "loss_mask")) for batch in result["batches"]]
    assert np.dot(result["losses"], counts) == pytest.approx(sum(result["alone"]), rel=1e-4)


@pytest.mark.parametrize("name", ["glm on llama's chats", "glm on llama's rows"])
def test_glm_stops_on_the_other_legacy_models_settings(results, name):
    assert "shape" in results[name]["error"]
