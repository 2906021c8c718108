"""OLMo-core's Trainer runs an epoch on the printed settings, and we look at what its model gets."""

import itertools
import random

import pytest

from tests.support.chats import chat, random_chat
from tests.support.corpora import write_texts
from tests.support.jobs import run
from tests.support.outputs import contents_of, ids_of, manifest_of, rows_of, shard_files
from tests.support.tokenizers import GPT2
from tests.trainers.running import printed_settings, run_script
from trainshards.formats import FORMATS

CHATS = [random_chat(random.Random(seed), 3) for seed in range(8)]
TEXTS = [f"Text {n} says" + " more" * (n % 17) for n in range(30)]
LENGTH = 48


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's [odd]")
    text = {"input": write_texts(folder / "texts.jsonl", TEXTS), "seq_length": LENGTH}
    text |= {"trainer": "olmo", "num_shards": 2, "validation_fraction": 0.2}
    run("lm_corpus", output=folder / "text", tokenizer=GPT2, **text)
    chats = {"trainer": "olmo", "max_length": 200, "num_shards": 2}
    return {
        "text": folder / "text",
        # This template ends each answer with the EOS, by which the trainer would part them.
        "chats": chat(folder, CHATS, "inline", output=folder / "chats", **chats),
    }


@pytest.fixture(scope="module")
def results(outputs, tmp_path_factory):
    before = {name: contents_of(output) for name, output in outputs.items()}
    alone = [(row["input_ids"], row["labels"]) for row in rows_of(outputs["chats"])]
    settings = printed_settings("olmo", outputs["chats"])
    request = {
        "text": {"settings": printed_settings("olmo", outputs["text"]), "alone": []},
        "chats": {"settings": settings, "alone": alone},
        "by_eos": {"settings": settings.replace("use_array_if_local=False,", ""), "alone": []},
    }
    found = run_script("olmo", "olmo_training.py", request, tmp_path_factory.mktemp("run"))
    assert {name: contents_of(output) for name, output in outputs.items()} == before
    return found


def documents_in(samples):
    """The ids and the targets between the model's boundaries, without those of padding."""
    for sample in samples:
        for start, end in itertools.pairwise([0, *itertools.accumulate(sample["lengths"])]):
            if set(targets := sample["targets"][start:end]) != {-100}:
                yield sample["ids"][start:end], targets


def test_conversations_reach_the_model_whole_and_apart(outputs, results, tmp_path):
    rows, samples = rows_of(chat(tmp_path, CHATS, "inline")), results["chats"]["train"]
    eos = manifest_of(outputs["chats"])["tokenizer"]["ids"]["eos"]
    assert any(row["input_ids"].count(eos) > 1 for row in rows)
    assert len(samples) < len(rows)
    expected = sorted((row["input_ids"], [*row["labels"][1:], -100]) for row in rows)
    assert sorted(documents_in(samples)) == expected
    assert sorted(documents_in(results["by_eos"]["train"])) != expected


def test_the_packed_loss_is_the_unpacked(results):
    packed, by_eos = (sum(s["loss"] for s in results[n]["train"]) for n in ("chats", "by_eos"))
    alone = pytest.approx(results["chats"]["loss_alone"], rel=1e-5)
    assert packed == alone
    assert by_eos != alone


def test_text_is_cut_into_samples_with_a_boundary_after_each_document(outputs, results):
    expected = []
    for files in shard_files(outputs["text"]):
        tables = FORMATS["olmo"].open(files).tables()
        rows = [ids for table in tables for ids in table["input_ids"].to_pylist()]
        stream, ends = list(itertools.chain(*rows)), list(itertools.accumulate(map(len, rows)))
        for start in range(0, len(stream) - LENGTH + 1, LENGTH):
            ids = stream[start : start + LENGTH]
            within = [end - start for end in ends if start < end < start + LENGTH]
            expected.append((ids, [*ids[1:], -100], [*within, LENGTH]))
    seen = [
        (sample["ids"], sample["targets"], list(itertools.accumulate(sample["lengths"])))
        for sample in results["text"]["train"]
    ]
    assert sorted(seen) == sorted(expected) != []


def test_the_evaluator_gets_each_document_of_the_validation_split(outputs, results):
    seen = {tuple(id for id in s["targets"] if id != -100) for s in results["text"]["validation"]}
    assert seen == {tuple(ids[1:]) for ids in ids_of(outputs["text"], split="validation")} != set()
