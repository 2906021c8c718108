"""Each framework is stopped and resumed, and must see the rows of a training that never stopped."""

import copy
import itertools
import json
import threading
import time

import pytest

import trainshards
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.mindspore_batches import batches
from tests.support.numbered import flat, order
from trainshards import EvalSampler, JobError, TrainSampler, mix

pytestmark = pytest.mark.slow


def loader_of(path, batch_size, *, workers=0, stateful=False, kind=TrainSampler, **options):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from trainshards.loaders.pytorch import ShardDataset

    rows = ShardDataset(path)
    sampler = kind(rows, batch_size, **options)
    loader = StatefulDataLoader if stateful else DataLoader
    return loader(rows, batch_sampler=sampler, num_workers=workers), sampler


def numbers(batch):
    return [int(row[0]) for row in batch["input_ids"]]


def take(loader, steps):
    loops = itertools.chain.from_iterable(itertools.repeat(loader))
    return flat(map(numbers, itertools.islice(loops, steps)))


def test_batches_that_workers_read_ahead_do_not_count(forty):
    loader, sampler = loader_of(forty, 4, workers=1)
    for steps in (3, 9):
        sampler.load_state_dict(TrainSampler(40, 4).state_dict())
        take(loader, steps)
        assert sampler.state_dict()["consumed"] == 4 * steps


@pytest.mark.parametrize("kind", ["plain", "persistent", "stateful", "accelerate", "fabric"])
@pytest.mark.parametrize("workers", [0, 1])
def test_looks_and_short_loops_lose_no_row(forty, workers, kind):
    from accelerate.data_loader import prepare_data_loader
    from lightning import Fabric

    loader, _ = loader_of(forty, 4, workers=workers, stateful=kind == "stateful")
    vars(loader)["persistent_workers"] = kind == "persistent"
    if kind == "accelerate":
        loader = prepare_data_loader(loader)
    if kind == "fabric":
        loader = Fabric(accelerator="cpu").setup_dataloaders(loader)
    next(iter(loader))
    assert take(loader, 3) + take(loader, 12) + take(loader, 2) == order(40, 68)


@pytest.mark.parametrize("workers", [0, 1])
def test_stateful_dataloader(forty, workers):
    loader, _ = loader_of(forty, 6, workers=workers, stateful=True)
    seen, states = [], []
    for _ in range(2):
        for batch in loader:
            seen += numbers(batch)
            states.append((len(seen), copy.deepcopy(loader.state_dict())))
    states.append((len(seen), loader.state_dict()))
    # In an epoch, at its last batch, and after its loop has ended.
    for (count, state), rest in zip([states[9], *states[-2:]], (24, 0, 42), strict=True):
        loader, _ = loader_of(forty, 6, workers=workers, stateful=True)
        loader.load_state_dict(state)
        first = flat(map(numbers, loader))
        assert len(first) == rest
        assert seen[:count] + first + take(loader, 2) == order(40, count + rest + 12)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(("workers", "steps"), [(0, 23), (0, 20), (1, 13)])
def test_accelerate(forty, tmp_path, workers, steps, stateful):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared():
        config = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader, sampler = loader_of(forty, 4, workers=workers)
        if not stateful:
            accelerator.register_for_checkpointing(sampler)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepared()
    seen = take(loader, steps)
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    assert seen + take(loader, 20) == order(40, 4 * (steps + 20))


@pytest.mark.parametrize("ranks_are_given", [False, True])
def test_accelerate_shards_the_rows_once(forty, ranks_are_given):
    from accelerate.data_loader import prepare_data_loader

    def train(world_size, steps, state):
        found = []
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size} if ranks_are_given else {}
            loader, sampler = loader_of(forty, 4, **options)
            sampler.load_state_dict(state)
            loader = prepare_data_loader(loader, num_processes=world_size, process_index=rank)
            assert len(loader) == -(-10 // world_size)
            found.append(take(loader, steps))
        rows = flat(own[n : n + 4] for n in range(0, 4 * steps, 4) for own in found)
        return rows, sampler.state_dict()

    first, state = train(3, 6, TrainSampler(40, 4).state_dict())
    assert first + train(2, 12, state)[0] == order(40, 72 + 96)


def test_what_accelerate_would_get_wrong_is_refused(forty):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    def prepared(options, **settings):
        loader, _ = loader_of(forty, 4, **options)
        return prepare_data_loader(loader, num_processes=2, process_index=0, **settings)

    with pytest.raises(JobError, match="without rank"):
        list(prepared({"world_size": 2}, split_batches=True))
    with pytest.raises(JobError, match="without rank"):
        list(prepared({"world_size": 2, "kind": EvalSampler}))
    with pytest.raises(JobError, match="register_for_checkpointing"):
        list(prepared({}, use_stateful_dataloader=True))
    with pytest.raises(JobError, match="skip_first_batches"):
        list(skip_first_batches(prepared({"consumed": 8}), 1))


def fit(loader, folder, *, resume=None, every=None, tune=False, estimate=False, **limits):
    """Trains with Lightning. Gives the rows of each epoch, and leaves checkpoints in the folder."""
    import lightning
    import torch

    epochs = {}

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            epochs.setdefault(self.current_epoch, []).extend(numbers(batch))
            return self.weight.sum()

        def validation_step(self, batch):
            pass

        def val_dataloader(self):
            return torch.utils.data.DataLoader([0]) if "val_check_interval" in limits else []

        def configure_optimizers(self):
            assert not estimate or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saving, default_root_dir=folder, **quiet, **limits
    )
    model = Recorder()
    if tune:
        tuner = lightning.pytorch.tuner.Tuner(trainer)
        tuner.lr_find(model, loader, num_training=12, update_attr=False)
        epochs.clear()
    trainer.fit(model, loader, ckpt_path=resume and folder / f"step={resume}.ckpt")
    trainer.save_checkpoint(folder / "step=last.ckpt")
    loader._iterator = None  # saving starts workers, which the garbage collector is slow to stop
    return list(epochs.values())


def test_lightning_gives_whole_epochs_after_consumed(forty, tmp_path):
    epochs = fit(loader_of(forty, 4, consumed=92)[0], tmp_path, max_epochs=3)
    assert list(map(len, epochs)) == [28, 40, 40]
    assert flat(epochs) == order(40, 200)[92:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("step", "every", "batch_size"), [(13, 13, 4), (13, 13, 7), (10, 10, 4), (10, None, 7)]
)
def test_lightning(forty, tmp_path, step, every, batch_size, workers):
    options = {"workers": workers, "stateful": True}
    fit(loader_of(forty, 4, **options)[0], tmp_path, every=every, max_steps=14)
    epochs = fit(loader_of(forty, batch_size, **options)[0], tmp_path, resume=step, max_epochs=3)
    assert flat(epochs) == order(40, 200)[4 * step :][: len(flat(epochs))]
    assert len(epochs) == 2 and len(epochs[1]) == 40 + -40 % batch_size


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("first", "step", "both"),
    [
        ({"max_steps": 5, "every": 4}, 4, {"estimate": True}),
        ({"max_steps": 5}, "last", {}),
        ({"max_steps": 1}, "last", {}),
        ({"max_steps": 12}, 10, {"val_check_interval": 5}),
        ({"max_steps": 8, "every": 7}, 7, {"limit_train_batches": 3}),
    ],
)
def test_lightning_goes_on_after_the_batches_it_counted(
    forty, tmp_path, first, step, both, workers
):
    options = {"workers": workers, "stateful": True}
    seen = flat(fit(loader_of(forty, 4, **options)[0], tmp_path, **first, **both))
    assert seen == order(40, 4 * first["max_steps"])
    rest = fit(loader_of(forty, 4, **options)[0], tmp_path, resume=step, max_steps=13, **both)
    assert flat(rest) == order(40, 52)[len(seen) if step == "last" else 4 * step :]


def test_lightnings_tuner_takes_no_rows_from_the_training(forty, tmp_path):
    assert fit(loader_of(forty, 4)[0], tmp_path, tune=True, max_epochs=1) == [order(40, 40)]


def test_a_step_that_takes_two_batches_repeats_no_rows(forty, tmp_path):
    import lightning
    import torch

    seen = []

    class Greedy(lightning.LightningModule):
        def training_step(self, dataloader_iter):
            for batch, _, _ in itertools.islice(dataloader_iter, 2):
                seen.extend(numbers(batch))

        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu", default_root_dir=tmp_path, barebones=True, max_epochs=2
    )
    trainer.fit(Greedy(), loader_of(forty, 4)[0])
    assert seen == order(40, 80)


def test_lightning_refuses_workers_that_began_before_the_checkpoint_was_opened(forty, tmp_path):
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Late(SingleDeviceStrategy):
        restore_checkpoint_after_setup = True  # as with DeepSpeed

    fit(loader_of(forty, 4, workers=1, stateful=True)[0], tmp_path, every=4, max_steps=4)
    loader, _ = loader_of(forty, 4, workers=1, stateful=True)
    with pytest.raises(JobError, match="estimated_stepping_batches"):
        fit(loader, tmp_path, resume=4, max_epochs=1, estimate=True, strategy=Late())


def test_lightning_does_not_resume_a_loader_that_has_lost_its_place(forty, tmp_path):
    fit(loader_of(forty, 4)[0], tmp_path, every=13, max_steps=13)
    with pytest.raises(JobError, match="StatefulDataLoader"):
        fit(loader_of(forty, 4)[0], tmp_path, resume=13, max_epochs=3)
    with pytest.raises(JobError, match="StatefulDataLoader"):
        fit(loader_of(forty, 4, workers=1)[0], tmp_path, resume=13, max_epochs=3, estimate=True)
    epochs = fit(loader_of(forty, 4, consumed=52)[0], tmp_path, resume=13, max_epochs=3)
    assert flat(epochs) == order(40, 120)[52:]


def test_lightning_resumes_a_plain_loader_at_the_end_of_an_epoch(forty, tmp_path):
    first = fit(loader_of(forty, 6)[0], tmp_path, max_epochs=2)
    rest = fit(loader_of(forty, 6, workers=1)[0], tmp_path, resume=14, max_epochs=4)
    assert flat(first + rest) == order(40, 168)
    with pytest.raises(JobError, match="StatefulDataLoader"):
        fit(loader_of(forty, 4)[0], tmp_path, resume=14, max_epochs=4)


def test_lightning_checks_the_data_at_the_end_of_an_epoch(forty, other, tmp_path):
    fit(loader_of(forty, 4, stateful=True)[0], tmp_path, max_epochs=1)
    with pytest.raises(JobError, match="other data"):
        fit(loader_of(other, 4, stateful=True)[0], tmp_path, resume=10, max_epochs=2)


def train(rows, folder, batch_size, *, resume=None, kind=None, wrap=lambda rows: rows, **settings):
    """Trains with transformers' Trainer, and gives the rows that reached the model."""
    import torch
    import transformers

    from trainshards.loaders.pytorch import ShardDataset

    seen = []

    class Recorder(torch.nn.Linear):
        def forward(self, input_ids):
            seen.extend(input_ids[:, 0].tolist())
            return {"loss": self.weight.sum()}

    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch_size, save_steps=7, seed=0, **quiet, **settings
    )
    trainer = (kind or transformers.Trainer)(
        Recorder(1, 1), arguments, train_dataset=wrap(ShardDataset(rows))
    )
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return seen


def test_trainer_keeps_a_mixtures_schedule_when_its_batch_changes(forty, other, tmp_path):
    rows = mix({forty: 0.2, other: 0.8}, rows=200, schedule={50: {forty: 0.7, other: 0.3}})
    first = train(rows, tmp_path, 4, max_steps=7, gradient_accumulation_steps=2)
    assert first + train(rows, tmp_path, 3, resume=7, max_steps=20) == numbers(rows[: 56 + 39])
    with pytest.raises(JobError, match="max_steps"):
        train(rows, tmp_path, 3, resume=7, num_train_epochs=1)
    with pytest.raises(JobError, match="shuffle the mixture"):
        train(rows, tmp_path, 3, train_sampling_strategy="group_by_length")


def test_trainer_resumes_in_a_later_epoch_and_checks_the_data(forty, grown, other, tmp_path):
    settings = {"num_train_epochs": 4, "gradient_accumulation_steps": 2}
    assert train(forty, tmp_path, 6, **settings) == order(40, 168)
    assert train(forty, tmp_path, 6, resume=7, **settings) == order(40, 168)[78:]
    after = train(grown, tmp_path, 6, resume=7, max_steps=14)
    assert after == order(40, 80)[78:] + order(50, 140)[100:]
    with pytest.raises(JobError, match="other data"):
        train(other, tmp_path, 6, resume=7, **settings)
    anew = train(other, tmp_path, 6, resume=7, max_steps=8, ignore_data_skip=True)
    assert anew == [100 + row for row in order(40, 6)]


def test_trainers_own_sampler_is_resumed_only_as_it_was(forty, tmp_path):
    settings = {"train_sampling_strategy": "sequential", "max_steps": 9}
    assert train(forty, tmp_path, 4, **settings) == list(range(36))
    assert train(forty, tmp_path, 4, resume=7, **settings) == list(range(28, 36))
    with pytest.raises(JobError, match="miscount"):
        train(forty, tmp_path, 2, resume=7, **settings)
    with pytest.raises(JobError, match="another order"):
        train(forty, tmp_path, 4, resume=7, max_steps=9)


def test_a_subclass_of_trainer_does_not_shuffle_a_mixture(forty, tmp_path):
    import transformers

    class Own(transformers.Trainer):
        def _get_train_sampler(self, rows=None):
            return super()._get_train_sampler(rows)

    with pytest.raises(JobError, match="shuffle the mixture"):
        train(mix({forty: 1}), tmp_path, 4, kind=Own)


@pytest.mark.parametrize("workers", [0, 1])
def test_trainer_does_not_shuffle_a_subset_of_a_mixture(forty, tmp_path, workers):
    from torch.utils.data import Subset

    rows = mix({forty: 1})
    settings = {"wrap": lambda one: Subset(one, range(8)), "dataloader_num_workers": workers}
    with pytest.raises(Exception, match="shuffle the mixture"):
        train(rows, tmp_path, 4, max_steps=2, **settings)
    seen = train(rows, tmp_path, 4, max_steps=2, train_sampling_strategy="sequential", **settings)
    assert seen == numbers(rows[:8])


@pytest.mark.parametrize(("workers", "accumulation"), [(0, 1), (1, 1), (0, 2)])
def test_trainer_resumes_a_wrapper_only_at_its_place(forty, tmp_path, workers, accumulation):
    from torch.utils.data import ConcatDataset, Subset

    settings = {
        "wrap": lambda one: ConcatDataset([Subset(one, range(35))]),
        "dataloader_num_workers": workers,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 20,
    }
    whole = train(forty, tmp_path, 4, **settings)
    trained = {1: 28, 2: 35 + 16}[accumulation]
    assert train(forty, tmp_path, 4, resume=7, **settings) == whole[trained:]
    with pytest.raises(Exception, match="repeats or skips rows"):
        train(forty, tmp_path, 2, resume=7, **settings)
    assert train(forty, tmp_path, 2, resume=7, ignore_data_skip=True, **settings)


def test_a_data_set_that_is_assigned_later_is_resumed_only_as_it_was(forty, tmp_path):
    import transformers

    def late(model, arguments, train_dataset):
        trainer = transformers.Trainer(model, arguments)
        trainer.train_dataset = train_dataset
        return trainer

    whole = train(forty, tmp_path, 4, kind=late, max_steps=9)
    assert train(forty, tmp_path, 4, kind=late, resume=7, max_steps=9) == whole[28:]
    with pytest.raises(JobError, match="miscount"):
        train(forty, tmp_path, 2, kind=late, resume=7, max_steps=9)


def test_a_state_knows_the_data_within_a_subset(forty, other):
    from torch.utils.data import Subset

    from trainshards.loaders.pytorch import ShardDataset

    def sampler(path, first):
        return TrainSampler(Subset(ShardDataset(path), range(first, first + 20)), 4)

    state = sampler(forty, 0).state_dict(8)
    sampler(forty, 0).load_state_dict(state)
    for changed in (sampler(other, 0), sampler(forty, 1)):
        with pytest.raises(JobError, match="other data"):
            changed.load_state_dict(state)


def state_after(path, consumed):
    return json.loads(json.dumps(TrainSampler(trainshards.open(path), 4).state_dict(consumed)))


def test_keras(forty, grown):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    def fit(dataset, epochs):
        seen, count = tf.Variable([0] * 200, dtype=tf.int64), tf.Variable(0)

        class Recorder(keras.Model):
            def train_step(self, rows):
                seen.scatter_nd_update((count + tf.range(4))[:, None], rows)
                return {"loss": tf.cast(count.assign_add(4), tf.float32)}

        model = Recorder()
        model.compile()
        rows = dataset.map(lambda batch: tf.cast(batch["input_ids"][:, 0], tf.int64))
        model.fit(rows.prefetch(2), epochs=epochs, shuffle=False, verbose=0)
        return seen.numpy()[: count.numpy()].tolist()

    first = fit(load(forty, 4).take(3), 1)
    assert first + fit(load(forty, 4, consumed=12), 3) == order(40, 120)
    after = fit(load(grown, 4, state=state_after(forty, 92)), 2)
    assert after == order(40, 120)[92:] + order(50, 202)[150:]


def test_keras_loses_no_epoch_by_looking_at_a_batch(forty):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    dataset = load(forty, 4, consumed=12)
    pairs = dataset.map(lambda batch: (tf.cast(batch["input_ids"], tf.float32),) * 2)
    model.fit(pairs, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 7
    assert numbers(next(iter(dataset))) == order(40, 44)[40:]
    assert flat(map(numbers, dataset)) == order(40, 80)[40:]


def _first_ids(batch):
    return batch["input_ids"][:, 0]


READING_AHEAD = {
    "prefetch": lambda data: data.prefetch(8).map(_first_ids),
    "parallel map": lambda data: data.map(_first_ids, 4).prefetch(-1),
    "repeat": lambda data: data.repeat().map(_first_ids, num_parallel_calls=-1).prefetch(20),
    "take": lambda data: (
        data.take(6)
        .map(lambda batch: (batch, 0))
        .prefetch(8)
        .map(lambda batch, _: _first_ids(batch))
    ),
    "other batches": lambda data: data.map(_first_ids).unbatch().batch(4, True, 4).prefetch(8),
}


@pytest.mark.parametrize("way", READING_AHEAD)
def test_tensorflow_goes_on_with_the_batches_that_it_had_read_ahead(forty, way):
    from trainshards.loaders.tensorflow import load

    dataset, seen = READING_AHEAD[way](load(forty, 4, consumed=4)), []
    for steps in (3, 1, 4, 2, 5):
        batches = iter(dataset)
        taken = [next(batches).numpy().tolist() for _ in range(steps)]
        seen += taken if steps > 1 else []  # a look moves nothing
        time.sleep(0.02)  # for its threads to read ahead
    assert flat(seen) == order(40, 60)[4:]


def test_tensorflow_still_reads_ahead_and_takes_no_shuffle_buffer(forty):
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    read = threading.Semaphore(0)

    def noted(batch):
        tf.numpy_function(read.release, [], [])
        return batch

    batches = iter(load(forty, 4).repeat().map(noted).prefetch(2))
    next(batches)
    assert all(read.acquire(timeout=10) for _ in range(3))
    with pytest.raises(JobError, match="shuffled already"):
        load(forty, 4).shuffle(3)


def test_tensorflow_gives_what_reads_ahead_unseen_one_endless_pass(forty):
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    def zipped(dataset):
        return tf.data.Dataset.zip(dataset, tf.data.Dataset.range(99)).prefetch(20)

    rows = load(forty, 4, consumed=32).map(_first_ids)
    with pytest.raises(tf.errors.OpError, match=r"Call `repeat\(\)`"):
        next(iter(zipped(rows)))
    endless = zipped(rows.repeat())
    assert flat(one.numpy().tolist() for one, _ in endless.take(5)) == order(40, 52)[32:]
    with pytest.raises(tf.errors.OpError, match="again with `consumed`"):
        next(iter(endless))
    with pytest.raises(JobError, match="again with `consumed`"):
        iter(rows)


def test_a_look_of_keras_leaves_an_open_pass_and_the_passes_of_other_data_alone(forty):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    def taken(iterator, steps):
        return flat(next(iterator).numpy().tolist() for _ in range(steps))

    def zipped(dataset):
        return tf.data.Dataset.zip(dataset, dataset.map(tf.zeros_like)).map(lambda rows, _: rows)

    model, rows = keras.Sequential([keras.layers.Identity()]), load(forty, 4).map(_first_ids)
    training = iter(rows.repeat())
    seen = taken(training, 10)
    model.predict(zipped(rows).take(2), verbose=0)
    assert seen + taken(training, 30) == order(40, 160)

    class Meanwhile(keras.callbacks.Callback):
        def on_predict_end(self, logs=None):
            other = load(forty, 4).map(_first_ids).repeat()
            seen[:] = taken(iter(other.apply(lambda one: tf.data.Dataset.zip(one))), 30)

    model.predict(tf.data.Dataset.range(4).batch(4), verbose=0, callbacks=[Meanwhile()])
    assert seen == order(40, 120)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_keras_predicts_on_the_next_batches_and_leaves_them_to_the_training(forty, is_wrapped):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    model = keras.Sequential([keras.layers.Identity()])
    rows = load(forty, 4, consumed=32).map(_first_ids).repeat()
    training = iter(rows)
    assert flat(next(training).numpy().tolist() for _ in range(4)) == order(40, 48)[32:]
    given = tf.data.Dataset.zip(rows) if is_wrapped else rows
    assert model.predict(given, steps=25, verbose=0).tolist() == order(40, 148)[48:]
    assert flat(next(training).numpy().tolist() for _ in range(20)) == order(40, 128)[48:]


@pytest.fixture
def recorder():
    """A Keras model whose `train(dataset, ...)` calls `fit`, and gives the rows of its steps."""
    import keras

    seen = []

    class Recorder(keras.Model):
        def train_step(self, rows):
            seen.extend(rows.numpy().tolist())
            return {}

        def test_step(self, rows):
            return {}

        def train(self, dataset, **options):
            seen.clear()
            self.fit(dataset, shuffle=False, verbose=0, **options)
            return list(seen)

    model = Recorder()
    model.compile(run_eagerly=True, jit_compile=False)
    return model


def test_keras_trains_on_the_next_batch_in_each_pass_of_one(forty, recorder):
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    rows = load(forty, 4, consumed=32).map(_first_ids).prefetch(3)
    one = rows.take(1)
    seen = recorder.train(one, epochs=22)  # more than the looks that a sampler allows
    seen += flat(recorder.train(rows, steps_per_epoch=1) for _ in range(2))
    seen += recorder.train(one, epochs=2, validation_data=one)
    endless = one.repeat()
    seen += recorder.train(endless, steps_per_epoch=3)
    seen += recorder.train(tf.data.Dataset.zip(endless), steps_per_epoch=3)
    assert seen == order(40, 160)[32:]


def test_a_callback_of_keras_still_only_looks(forty, recorder):
    import tensorflow as tf
    from keras.callbacks import LambdaCallback

    from trainshards.loaders.tensorflow import load

    def looking_at(dataset):
        return [LambdaCallback(on_epoch_end=lambda *_: looks.extend(next(iter(dataset)).numpy()))]

    rows, looks = load(forty, 4).map(_first_ids), []
    one = rows.take(1)
    seen = recorder.train(one, epochs=2, callbacks=looking_at(rows))
    seen += recorder.train(one.repeat(), epochs=2, steps_per_epoch=1, callbacks=looking_at(rows))
    assert (seen, looks) == (order(40, 16), order(40, 20)[4:])
    with pytest.raises(tf.errors.OpError, match=r"Call `repeat\(\)`"):
        recorder.train(one, callbacks=looking_at(tf.data.Dataset.zip(rows)))


def test_keras_trains_on_passes_of_one_batch_while_another_thread_predicts(forty, recorder):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    both = threading.Barrier(2, timeout=30)
    pause = keras.callbacks.LambdaCallback()
    pause.on_predict_end = lambda _: (both.wait(), both.wait())
    other, data = keras.Sequential([keras.layers.Identity()]), tf.data.Dataset.range(4).batch(4)
    thread = threading.Thread(target=lambda: other.predict(data, verbose=0, callbacks=[pause]))
    thread.start()
    both.wait()
    seen = recorder.train(load(forty, 4).map(_first_ids).take(1), epochs=3)
    both.wait()
    thread.join()
    assert seen == order(40, 12)


def test_a_rank_with_fewer_batches_repeats_no_row_behind_workers():
    from torch.utils.data import DataLoader

    def sampler():
        return EvalSampler(13, 2, rank=1, world_size=3)

    old, new = sampler(), sampler()
    for _ in DataLoader(range(13), batch_sampler=old, num_workers=1):
        state = old.state_dict()
    new.load_state_dict(state)  # rank 0 has a batch to go
    assert list(new) == []
    with pytest.raises(JobError, match="state of rank 0"):
        new.load_state_dict(old.state_dict())


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_tensorflow_gives_each_host_a_run_of_rows_to_evaluate(tmp_path, format):
    from trainshards.loaders.tensorflow import load

    path = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [n, n]} for n in range(7)])
    run("convert", input=path, output=tmp_path / "out", format=format)
    options = {"shuffle": False, "world_size": 2, "hosts": 2}
    ranks = (load(tmp_path / "out", 3, rank=rank, **options).map(_first_ids) for rank in range(2))
    assert [flat(one.numpy().tolist() for one in own) for own in ranks] == [[0, 1, 2, 3], [4, 5, 6]]


def test_keras_under_a_strategy_skips_no_batch_or_stops(forty):
    import keras
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    halves = [], []

    class Recorder(keras.Model):
        def call(self, rows):
            return rows

        def train_step(self, rows):
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            tf.numpy_function(lambda n, own: halves[n].append(own.tolist()), [replica, rows], [])
            return {}

        def test_step(self, rows):
            return {}

    def fit(dataset, **options):
        for half in halves:
            half.clear()
        model.fit(dataset, shuffle=False, verbose=0, **options)
        return flat(first + second for first, second in zip(*halves, strict=True))

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = Recorder()
        model.compile(jit_compile=False)
    # Keras's look to build the model reads ahead beyond the one batch that this epoch has left.
    endless = load(forty, 4, consumed=36).map(_first_ids).repeat()
    assert fit(endless, epochs=2, steps_per_epoch=3) == order(40, 60)[36:]
    rows = load(forty, 4, consumed=28).map(_first_ids)
    assert fit(rows, epochs=2, validation_data=rows, validation_steps=2) == order(40, 80)[28:]
    assert fit(rows.take(1), epochs=3) == order(40, 92)[80:]
    assert fit(rows, steps_per_epoch=9) == order(40, 128)[92:]
    with pytest.raises(tf.errors.OpError, match="again with `consumed`"):
        fit(rows)


def test_mindspore(mindspore, forty, grown):
    found = mindspore.call(batches, grown, 4, state=state_after(forty, 92), epochs=2)
    assert flat(map(numbers, found)) == order(40, 120)[92:] + order(50, 202)[150:]
