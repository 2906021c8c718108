"""All the cleaning steps in one job, with the other flags, and stopped at any time."""

import random
import shutil

import pytest

from tests.beam_jobs.test_combinations import run_with_kills
from tests.support.chats import chat_tokenizer, said
from tests.support.duplicates import compare_in_many_tasks, dropped_in, judge, twins_in
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.large_jobs import WAYS, treat_as_large
from tests.support.outputs import assert_manifest_describes, contents_of, manifest_of, rejects_of
from tests.support.tokenizers import GPT2

QUESTION = "A baker packs forty rolls into bags of eight and sells three bags. How many are left?"
JOBS = {
    "clean": {},
    "lm_corpus": {"tokenizer": GPT2, "seq_length": 64},
    "chat": {"max_length": 2048, "fit": "pack"},
}


def page(chance):
    def word():
        return "".join(chance.choices("bcdfglmnprst", k=2)) + chance.choice(["ing", "ed", "er"])

    return " ".join(f"The {word()} {word()} of {word()} and {word()} {word()}." for _ in range(9))


def drawn(chance):
    """Gives the texts, their scores, and the step that must drop each for what it is."""
    made = []
    for _ in range(80):
        text, score, step = page(chance), 4, chance.choice([None] * 6 + ["where", "quality", "d"])
        if made and chance.random() < 0.3:  # whose original may well be dropped
            text = chance.choice(made)[0] + chance.choice(["", " Again."])
        elif step == "quality":
            text = "Buy the best of the cheap watches today. " * 20
        elif step == "d":
            text = f"{text} {QUESTION}"
        score = 1 if step == "where" else score
        found = {"where": score < 3, "quality": "watches" in text, "decontaminate": "baker" in text}
        made.append((text, score, next((name for name in found if found[name]), None)))
    return made


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "job"), list(enumerate(JOBS)))
def test_each_record_is_accounted_for_and_a_stop_changes_no_byte(tmp_path, monkeypatch, seed, job):
    chance = random.Random(seed)
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 8000)
    compare_in_many_tasks(monkeypatch, in_stages=seed == 1)
    if seed == 2:
        treat_as_large(monkeypatch, chance.choice(WAYS))
    made = drawn(chance)
    records = [
        {"score": score}
        | (
            {"messages": said(f"Tell me of {text[4:9]}.", text)}
            if job == "chat"
            else {"text": text}
        )
        for text, score, _ in made
    ]
    path = write_jsonl(tmp_path / "in.jsonl", [*records, {"score": 5}])
    flags = JOBS[job] | ({"tokenizer": chat_tokenizer()} if job == "chat" else {})
    flags |= {"input": path, "where": "score >= 3", "quality": "gopher", "dedup": "near"}
    flags["decontaminate"] = write_jsonl(tmp_path / "quiz.jsonl", [{"question": QUESTION}])
    flags |= {"shuffle": True, "validation_fraction": 0.3, "max_reject_fraction": 0.1}

    killed = run_with_kills(job, flags, out := tmp_path / "out", chance)
    assert_manifest_describes(out)
    steps = {entry["position"] - 1: entry["step"] for entry in dropped_in(out)}
    expected = {number: step for number, (_, _, step) in enumerate(made) if step}
    assert {n: step for n, step in steps.items() if step != "dedup"} == expected
    assert set(steps.values()) == {"where", "quality", "decontaminate", "dedup"}
    twins = twins_in(out, [path])
    assert expected.keys().isdisjoint(twins.values())
    of_dropped, of_kept = judge([text * (not step) for text, _, step in made], twins)
    assert min(of_dropped) > 0.8 > max(of_kept)
    (funnel,) = manifest_of(out)["funnel"].values()
    assert (funnel["read"], funnel["kept"], len(rejects_of(out))) == (81, 80 - len(steps), 1)

    for stopped in killed.values():
        run(job, **flags, output=stopped)
        assert contents_of(stopped) == contents_of(out), stopped.name
    shutil.rmtree(tmp_path)
