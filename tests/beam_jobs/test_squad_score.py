import json
import os

import numpy as np
import pytest

import trainshards
from tests.support import squad_reference
from tests.support.inputs import write_jsonl
from tests.support.jobs import command, run
from tests.support.questions import paragraphs, write_squad
from tests.support.tokenizers import BERT
from trainshards.errors import JobError
from trainshards.tasks.squad.scoring import squad_metrics

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilbert-base-cased-distilled-squad"


def model_logits(dataset):
    import torch
    from transformers import AutoModelForQuestionAnswering

    model = AutoModelForQuestionAnswering.from_pretrained(MODEL).eval()
    batch = dataset[:]
    logits = np.full((2, *batch["input_ids"].shape), -100, np.float32)
    with torch.inference_mode():
        for row, length in enumerate(batch["attention_mask"].sum(axis=1)):
            output = model(torch.from_numpy(batch["input_ids"][[row], :length]))
            logits[:, row, :length] = output.start_logits[0], output.end_logits[0]
    return logits


def both_scores(path, output, length, has_negatives):
    limits = {"max_seq_length": length, "doc_stride": length // 3, "max_query_length": length // 6}
    run("squad", input=path, output=output, tokenizer=MODEL, mode="dev", **limits)
    dataset = trainshards.open(output, "dev")
    logits = model_logits(dataset)
    by_ids = {
        tuple(ids): logits[:, n].tolist() for n, ids in enumerate(dataset[:]["input_ids"].tolist())
    }
    case = (path, MODEL, "dev", *limits.values())
    ours = trainshards.score_squad(dataset, *logits, version_2_with_negative=has_negatives)
    return ours, *squad_reference.call(squad_reference.answers, case, by_ids, has_negatives)


def test_a_model_scores_as_through_transformers_4(tmp_path):
    english = paragraphs()[0]
    english["context"] = english["context"].partition(", dreaming")[0]
    english["qas"].pop(-2)
    path = write_squad(tmp_path / "dev.json", [english])
    ours, predictions, metrics = both_scores(path, tmp_path / "out", 72, has_negatives=True)
    assert {id: text.split() for id, text in ours.predictions.items()} == {
        id: text.split() for id, text in predictions.items()
    }
    assert ours.predictions["0-0"] == "Halcyon"
    assert ours.metrics == pytest.approx({name: metrics[name] for name in ours.metrics})


@pytest.mark.skipif(not os.environ.get("BEAM_JOBS_TEST_LONG"), reason="runs a model for minutes")
def test_a_model_scores_as_through_transformers_4_on_xquad(real_data, tmp_path):
    ours, _, metrics = both_scores(
        real_data / "squad/xquad.en.json", tmp_path, 384, has_negatives=False
    )
    print(ours.metrics, metrics)
    assert abs(ours.metrics["f1"] - metrics["f1"]) < 0.5


@pytest.fixture(scope="module")
def perfect(tmp_path_factory):
    """Shuffled features, and logits that point at the labels."""
    folder = tmp_path_factory.mktemp("perfect")
    flags = {
        "input": write_squad(folder / "in.json"),
        "tokenizer": BERT,
        "max_unknown_fraction": 1,
        "shuffle": True,
    }
    flags |= {"max_seq_length": 48, "doc_stride": 8, "max_query_length": 8}
    run("squad", **flags, output=folder / "train")
    run("squad", **flags, output=folder / "dev", mode="dev", version_2_with_negative=True)
    labels = trainshards.open(folder / "train")[:]
    return folder / "dev", [
        9 * np.eye(48)[labels[name]] for name in ("start_positions", "end_positions")
    ]


def test_answers_are_cut_from_the_context(perfect):
    score = trainshards.score_squad(perfect[0], *perfect[1])
    assert [score.predictions[id] for id in ("0-2", "0-6", "1-1", "3-0", "0-none")] == [
        "Dr. Núñez",
        "🦑",
        "王小明",
        "Ame\u0301lie",
        "",
    ]
    assert (score.metrics["total"], score.metrics["NoAns_exact"]) == (18, 100)
    listed = score.n_best["0-2"]
    assert listed[0]["text"] == "Dr. Núñez"
    assert sum(entry["probability"] for entry in listed) == pytest.approx(1)


def test_the_options(perfect):
    def score(**options):
        return trainshards.score_squad(perfect[0], *perfect[1], **options)

    assert score(max_answer_length=1).predictions["0-2"] != "Dr. Núñez"
    assert [one["text"] for one in score(n_best_size=1).n_best["0-2"]] == ["Dr. Núñez", ""]
    assert set(score(null_score_diff_threshold=-99).predictions.values()) == {""}
    assert "" not in score(version_2_with_negative=False).predictions.values()


def test_the_command_takes_logits_in_any_order(perfect, tmp_path):
    features, (starts, ends) = perfect
    np.savez(tmp_path / "logits.npz", start_logits=starts, end_logits=ends)
    lines = [
        {"unique_id": 10**9 + n, "start_logits": starts[n].tolist(), "end_logits": ends[n].tolist()}
        for n in reversed(range(len(starts)))
    ]
    for path in (tmp_path / "logits.npz", write_jsonl(tmp_path / "logits.jsonl", lines)):
        ended = command("squad_score", features=features, logits=path, output=tmp_path / "answers")
        assert json.loads(ended.stdout) == trainshards.score_squad(features, starts, ends).metrics
    assert json.loads((tmp_path / "answers/predictions.json").read_text())["1-1"] == "王小明"


def test_logits_that_do_not_fit_are_refused(perfect):
    features, (starts, ends) = perfect
    with pytest.raises(JobError, match="shapes"):
        trainshards.score_squad(features, starts[1:], ends[1:])
    with pytest.raises(JobError, match="no logits for unique_id 1000000000"):
        trainshards.score_squad(features, starts, ends, unique_ids=range(len(starts)))
    with pytest.raises(JobError, match="--mode dev"):
        trainshards.score_squad(features.parent / "train", starts, ends, split="train")


def test_the_metrics():
    metrics = squad_metrics([("The red, red fox", ["a dog", "red fox"]), ("", []), ("x", [])])
    assert (metrics["HasAns_f1"], metrics["HasAns_exact"], metrics["NoAns_f1"]) == (80, 0, 50)


def test_joined_outputs_keep_their_questions_apart(tmp_path):
    for name in "ab":
        asked = {"id": name, "question": "x", "context": name, "answers": [{"text": name}]}
        run(
            "squad",
            input=write_jsonl(tmp_path / f"{name}.json", [asked]),
            output=tmp_path / name,
            mode="dev",
            tokenizer=BERT,
        )
    run(
        "convert",
        input=[tmp_path / "a", tmp_path / "b"],
        output=tmp_path / "both",
        format="parquet",
    )
    assert trainshards.score_squad(tmp_path / "both", *np.zeros((2, 2, 128))).predictions == {
        "a": "a",
        "b": "b",
    }


def test_questions_that_share_an_id_keep_their_answers(tmp_path):
    towns = {"Leiden": "a", "Utrecht": "a", "Zwolle": "a#2", "Gouda": "a"}
    records = [
        {"id": id, "question": "Where?", "context": f"It stops at {town} today."}
        | {"answers": [{"text": town, "answer_start": 12}]}
        for town, id in towns.items()
    ]
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", records), "tokenizer": BERT}
    labels = trainshards.open(run("squad", **flags, output=tmp_path / "train").output)[:]
    run("squad", **flags, output=tmp_path / "dev", mode="dev")
    starts, ends = (np.eye(128)[labels[name]] for name in ("start_positions", "end_positions"))
    np.savez(logits := tmp_path / "logits.npz", start_logits=starts, end_logits=ends)
    ended = command("squad_score", features=tmp_path / "dev", logits=logits, output=tmp_path / "a")
    assert "repeat the id of an earlier one: 2." in ended.stderr
    metrics = json.loads(ended.stdout)
    assert (metrics["exact"], metrics["total"], metrics["repeated_ids"]) == (100, 4, 2)
    answers = json.loads((tmp_path / "a/predictions.json").read_text())
    assert answers == dict(zip(["a", "a#3", "a#2", "a#4"], towns, strict=True))
