"""`trace --step` names the rows that samplers gave, and that reached a Trainer's model."""

import itertools
import json
import random
import shutil

import pytest

import trainshards
from tests.support.jobs import run
from tests.support.numbered import flat, numbered
from tests.support.tracing import traced
from trainshards import JobError, TrainSampler


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered") / "forty"
    return numbered(folder, range(40), format="parquet,arrow")


@pytest.fixture(scope="module")
def grown(forty):
    copy = shutil.copytree(forty, forty.with_name("grown"))
    return numbered(copy, range(40, 50), format="parquet,arrow", append=True)


def rows_in(output, rank=None, **flags):
    rows = traced(output, **flags)["rows"]
    return [row["row"] for row in rows if rank in (None, row["rank"])]


def steps_of(sampler, count, accumulation=1):
    """A training loop, which updates the weights at the end of each epoch too."""

    def steps():
        while True:
            batches = iter(sampler)
            while step := flat(itertools.islice(batches, accumulation)):
                yield step

    return list(itertools.islice(steps(), count))


def saved(sampler, path):
    path.write_text(json.dumps(sampler.state_dict()), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize("seed", range(8))
def test_a_step_has_the_batches_of_every_rank(forty, tmp_path, seed):
    choose = random.Random(seed).choice
    size, ranks, accumulation = choose([1, 3, 4]), choose([1, 2, 3]), choose([1, 2, 3])
    order = {"seed": seed} | [{}, {"block_size": 2}, {"block_size": 2, "hosts": 2}][seed % 3]
    batching = {"batch_size": size, "world_size": ranks}
    rows = trainshards.open(forty, format=choose(["parquet", "arrow"]))
    for rank in range(ranks):
        sampler = TrainSampler(rows, rank=rank, **batching, **order)
        steps = steps_of(sampler, 45, accumulation)
        for known in (order, {"state": saved(sampler, tmp_path / "state.json")}):
            flags = batching | known | {"global_batch_size": size * ranks * accumulation}
            for step in (1, -(-len(sampler) // accumulation), choose(range(2, 45)), 45):
                assert rows_in(forty, rank, step=step, **flags) == steps[step - 1]


def test_a_state_tells_which_epochs_had_the_appended_rows(forty, grown, tmp_path):
    first = TrainSampler(trainshards.open(forty), 4, seed=3)
    steps = steps_of(first, 13)
    before = saved(first, tmp_path / "before.json")
    second = TrainSampler(trainshards.open(grown), 4, seed=3)
    second.load_state_dict(first.state_dict())
    steps += steps_of(second, 20)
    after = saved(second, tmp_path / "after.json")
    for step, rows in enumerate(steps, 1):
        known, unknown = (before, after) if step <= 20 else (after, before)
        if step <= 20:
            assert rows_in(grown, step=step, batch_size=4, state=known) == rows
        with pytest.raises(JobError, match="saved in that epoch"):
            traced(grown, step=step, batch_size=4, state=unknown)
    later = steps_of(second, 20)
    assert rows_in(grown, step=53, batch_size=4, state=after) == later[-1]


def test_a_mixture_with_a_schedule_keeps_its_order_if_the_sampler_saw_it(forty, grown, tmp_path):
    output, shares = tmp_path / "mixed", {"weights": [1, 1], "schedule": "8rows=1:3", "rows": 20}
    run("mix", input=[forty, grown], output=output, **shares)
    assert rows_in(output, step=2, batch_size=4) == [4, 5, 6, 7]
    for data in (trainshards.open(output), 20):
        sampler = TrainSampler(data, 4)
        steps, state = steps_of(sampler, 7), saved(sampler, tmp_path / "state.json")
        assert [rows_in(output, step=n, batch_size=4, state=state) for n in range(1, 8)] == steps


def test_a_changed_batch_size_needs_the_count_of_rows(forty, tmp_path):
    first, second = (TrainSampler(trainshards.open(forty), size) for size in (3, 4))
    steps_of(first, 5)
    second.load_state_dict(first.state_dict())
    last = steps_of(second, 2)[-1]
    flags = {"step": 7, "batch_size": 4, "state": saved(second, tmp_path / "state.json")}
    assert rows_in(forty, consumed=23, **flags) == last
    with pytest.raises(JobError, match="give --consumed"):
        traced(forty, **flags)


def test_a_state_for_other_data_and_idle_flags_are_refused(forty, tmp_path):
    other = numbered(tmp_path / "other", range(100, 140), format="megatron")
    state = saved(TrainSampler(trainshards.open(other), 4), tmp_path / "state.json")
    step = {"step": 1, "batch_size": 4}
    for output, flags, problem in [
        (forty, step | {"state": state}, "other data"),
        (forty, step | {"state": forty / "manifest.json"}, "neither"),
        (forty, step | {"state": state, "seed": 0}, "--seed has no effect"),
        (forty, step | {"global_batch_size": 6}, "multiple"),
        (forty, step | {"consumed": 3}, "less than one step"),
        (forty, {"step": 1}, "needs --batch_size"),
        (forty, {"step": 0}, "at least 1"),
        (forty, {"row": 1, "batch_size": 4}, "no effect"),
        (forty, {"row": 40}, "no row 40"),
        (other, step, "--order"),
        (other, {"step": 1, "global_batch_size": 4, "order": "megatron"}, "has no indexes"),
        (tmp_path, {"row": 0}, "no manifest"),
    ]:
        with pytest.raises(JobError, match=problem):
            traced(output, **flags)


def train(output, folder, batch_size, resume=None, **settings):
    """Gives the rows that reached the model, by the step under which Trainer logged their loss."""
    import torch
    import transformers

    from trainshards.loaders.pytorch import ShardDataset

    seen, steps = [], {}

    class Recorder(torch.nn.Linear):
        def forward(self, input_ids):
            seen.extend(input_ids[:, 0].tolist())
            return {"loss": self.weight.sum()}

    class Log(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **objects):
            if "loss" in logs:
                steps[state.log_history[-1]["step"]] = seen.copy()
                seen.clear()

    settings |= {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch_size, save_steps=7, **settings
    )
    data = {"train_dataset": ShardDataset(output), "callbacks": [Log()]}
    trainer = transformers.Trainer(Recorder(1, 1), arguments, **data)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return steps


@pytest.mark.slow
def test_a_checkpoint_tells_every_step_through_resumings_with_other_settings(
    forty, grown, tmp_path
):
    steps = train(forty, tmp_path, 6, max_steps=14, gradient_accumulation_steps=2)
    for step, rows in steps.items():
        assert rows_in(forty, step=step, state=tmp_path / "checkpoint-7") == rows
    steps |= train(grown, tmp_path, 3, 7, max_steps=21, gradient_accumulation_steps=4)
    steps |= train(grown, tmp_path, 7, 21, max_steps=35, dataloader_drop_last=True)
    state = tmp_path / "checkpoint-35/trainer_state.json"
    assert [rows_in(grown, step=n, state=state) for n in range(1, 36)] == list(steps.values())
    with pytest.raises(JobError, match="other data"):
        traced(forty, step=30, state=state)

    anew = train(forty, tmp_path, 6, 7, max_steps=14, ignore_data_skip=True)
    assert {n: rows_in(forty, step=n, state=tmp_path / "checkpoint-14") for n in anew} == anew
    with pytest.raises(JobError, match="earlier checkpoint"):
        traced(forty, step=7, state=tmp_path / "checkpoint-14")
    train(forty, tmp_path, 4, max_steps=7, train_sampling_strategy="sequential")
    with pytest.raises(JobError, match="its own order"):
        traced(forty, step=1, state=tmp_path / "checkpoint-7")
