"""The loaders that read files by themselves never give an overwritten output's new rows."""

import pickle

import pytest

from tests.support.mindspore_batches import error_after_replacing
from tests.trainshards.catalog.test_overwritten import NEW, OLD, replace_files, write
from trainshards.errors import DamagedFileError
from trainshards.loaders.corpus import Corpus


def versions(folder, format):
    return write(OLD, folder / "old", format=format), write(NEW, folder / "new", format=format)


def test_a_pickled_corpus(tmp_path):
    old, new = versions(tmp_path, "megatron")
    pickled = pickle.dumps(Corpus(old))
    assert pickle.loads(pickled).tokens.reshape(-1, 4).tolist() == OLD
    replace_files(old, new)
    with pytest.raises(DamagedFileError, match="changed while"):
        pickle.loads(pickled)


@pytest.mark.slow
def test_mindspore(mindspore, tmp_path):
    assert "changed while" in mindspore.call(
        error_after_replacing, *versions(tmp_path, "mindrecord")
    )


@pytest.mark.slow
def test_tensorflow(tmp_path):
    import tensorflow as tf

    from trainshards.loaders.tensorflow import load

    old, new = versions(tmp_path, "tfrecord")
    batches = load(old, 20, shuffle=False)
    assert next(iter(batches))["input_ids"].numpy().tolist() == OLD
    replace_files(old, new)
    with pytest.raises(tf.errors.OpError, match="changed while"):
        next(iter(batches))
